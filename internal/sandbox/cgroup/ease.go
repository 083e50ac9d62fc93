package cgroup

import (
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/opencontainers/cgroups"
)

// easeEvery is shorter than any RCU grace period.
const easeEvery = 4 * time.Millisecond

// ownProcs is the list of processes of a cgroup that this process is in, or "" if none can be found.
// It is looked up each time: writing to the list of a cgroup that it has left would move it back.
func ownProcs() string {
	own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	if err != nil {
		return ""
	}
	if cgroups.IsCgroup2UnifiedMode() {
		return filepath.Join(Mountpoint, own[""], "cgroup.procs")
	}
	g, err := Locate(".", ".")
	if err != nil {
		return ""
	}
	return filepath.Join(g.Controllers["pids"], "cgroup.procs")
}

var easing struct {
	sync.Mutex
	users int
	stop  func()
}

// EaseMoves makes moves between cgroups quick until done is called.
//
// The kernel lets the first move after a quiet spell wait for an RCU grace period, 10 to 20 ms, and a
// runtime makes two while it starts a sandbox. Moving this process to where it already is takes that
// wait off the runtime's path, and repeating the move keeps the spell from returning.
func EaseMoves() (done func()) {
	easing.Lock()
	defer easing.Unlock()
	if easing.users++; easing.users == 1 {
		quit := make(chan struct{})
		easing.stop = func() { close(quit) }
		go ease(quit)
	}
	return func() {
		easing.Lock()
		defer easing.Unlock()
		if easing.users--; easing.users == 0 {
			easing.stop()
		}
	}
}

// ease is not waited for, since that would bring back the wait that it is there to save.
func ease(quit <-chan struct{}) {
	procs, err := os.OpenFile(ownProcs(), os.O_WRONLY, 0)
	if err != nil {
		return // Sandboxes only start a little later.
	}
	defer func() { _ = procs.Close() }()
	for {
		if _, err := procs.WriteString(strconv.Itoa(os.Getpid())); err != nil {
			return
		}
		select {
		case <-quit:
			return
		case <-time.After(easeEvery):
		}
	}
}
