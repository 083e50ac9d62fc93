package gvisor

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"time"
)

// loadFile, in the state directory, is protocol.Config.LoadFile. Sentries keep it mapped across a restart
// of the driver, so it is only ever written in place.
const loadFile = "busy"

const loadEvery = 100 * time.Millisecond

// nodeLoad says whether the node is busy, from the share of its CPU time that is idle.
type nodeLoad struct {
	idle float64
	busy byte
}

// note takes one sample. Sandboxes use less CPU once they stop spinning, so it takes much more idle time
// to end a busy spell than to begin one.
func (l *nodeLoad) note(idle float64) {
	l.idle += (idle - l.idle) / 2
	switch {
	case l.idle < 0.1:
		l.busy = 1
	case l.idle > 0.3:
		l.busy = 0
	}
}

func openLoadFile(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err == nil {
		_, err = file.WriteAt([]byte{0}, 0)
	}
	return file, err
}

// publishLoad keeps file up to date until ctx ends, and then closes it. A failure leaves sandboxes spinning
// or not as they were, which changes only their speed.
func publishLoad(ctx context.Context, file *os.File) {
	defer func() { _ = file.Close() }()
	tick := time.NewTicker(loadEvery)
	defer tick.Stop()
	load := nodeLoad{idle: 1}
	var lastUp, lastIdle float64
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		// The file has the seconds since the boot, and those for which each CPU was idle, added up.
		var up, idle float64
		text, _ := os.ReadFile("/proc/uptime")
		if _, err := fmt.Sscan(string(text), &up, &idle); err != nil || up <= lastUp {
			continue
		}
		was := load.busy
		load.note((idle - lastIdle) / (up - lastUp) / float64(runtime.NumCPU()))
		lastUp, lastIdle = up, idle
		if load.busy != was {
			_, _ = file.WriteAt([]byte{load.busy}, 0)
		}
	}
}
