package gvisor

import (
	"bytes"
	"context"
	"io"
	"os"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
)

const (
	// oomGrace is how long a sandbox must outlive an OOM kill for a later death to have another cause.
	oomGrace = 2 * time.Second
	// goferGrace is how long a gofer gets to notice that its sentry has gone.
	goferGrace = 10 * time.Second
	// goferFarewell is the last line in the log of a gofer that outlived its sentry.
	goferFarewell = "All lisafs servers exited"
)

// watch starts the goroutines that wait for the sentry's exit. They end then, or at Detach.
func (b *gvisorSandbox) watch() {
	b.watched = true
	exited := make(chan struct{})
	b.Watchers.Go(func() {
		if b.sentry.Wait(b.Attached) == nil {
			close(exited)
		}
	})
	b.Watchers.Go(func() {
		seen := b.record.SurvivedOOMs
		var grace <-chan time.Time
		for {
			select {
			case <-b.Attached.Done():
				return
			case <-exited:
				b.mourn()
				return
			case kills := <-b.oomKills:
				if kills > seen {
					seen, grace = kills, time.After(oomGrace)
				}
			case <-grace:
				b.survived(seen)
			}
		}
	})
}

func (b *gvisorSandbox) survived(kills int) {
	if b.sentry.Exited() {
		return
	}
	b.record.SurvivedOOMs = kills
	if err := state.WriteJSON(b.Path(state.RecordFile), b.record); err != nil {
		b.log.Warn("cannot update the sandbox's record", "error", err)
	}
}

// mourn reaps the processes and closes Done. The sentry must have exited.
func (b *gvisorSandbox) mourn() {
	// Not even Detach cuts this short: the gofer's last words are evidence.
	ctx, cancel := context.WithTimeout(context.Background(), goferGrace)
	defer cancel()
	if b.sentry != nil {
		_ = b.sentry.Wait(ctx)
	}
	if b.gofer != nil && b.gofer.Wait(ctx) != nil {
		b.log.Warn("the gofer outlives its sentry, and is left for Kill")
	}
	if b.killing.Load() {
		b.Settle(sandbox.Death{Cause: sandbox.CauseKilled, Detail: "the sandbox was killed on request"})
		return
	}
	death := b.judge()
	if death.Cause == sandbox.CauseCrash {
		b.log.Error("sandbox crashed", "detail", death.Detail, "trace", hclog.Quote(b.head(panicLog)))
	}
	b.Settle(death)
}

// judge uses only what stays on the host after a death, and no exit status. So its verdict is the same
// whether the sandbox was our child, was adopted, or died while nobody watched.
func (b *gvisorSandbox) judge() sandbox.Death {
	counters := b.counters()
	// After a reboot the cgroup is gone, and with no other evidence the verdict is a crash.
	kills, _ := b.record.Cgroup.OOMKills()
	outOfTasks, _ := b.record.Cgroup.HitTaskLimit()
	crash := state.OneLine(string(b.head(panicLog)))
	orderly := len(b.head(protocol.ExitMark)) > 0

	verdict := func(cause sandbox.Cause, detail string) sandbox.Death {
		return sandbox.Death{Cause: cause, Detail: detail}
	}
	switch {
	// The loss of a stub may not be noticed until the sentry next needs it, however much later.
	case kills.Node > 0:
		return verdict(sandbox.CauseNodeOOM, "the node ran out of memory and killed part of the sandbox")
	case hostKills(counters, kills.Own) > 0:
		return verdict(sandbox.CauseCrash, "the host killed one of gVisor's stubs")
	case counters.DiskErrors > 0:
		return verdict(sandbox.CauseCrash, "the sandbox died after the node's disk was full")
	case kills.Own > b.record.SurvivedOOMs, kills.Own > 0 && crash != "":
		return verdict(sandbox.CauseOOM, "the sandbox passed its memory limit")
	case outOfTasks && (crash != "" || orderly):
		return verdict(sandbox.CauseGuest, "the sandbox passed its limit on processes")
	case orderly && b.goferOutlived():
		return verdict(sandbox.CauseGuest, "the guest's PID 1 exited or was killed"+b.lastWords())
	case crash != "":
		return verdict(sandbox.CauseCrash, "gVisor crashed: "+crash)
	case orderly:
		return verdict(sandbox.CauseCrash, "gVisor's gofer crashed or was killed from the host")
	case b.diskIsFull():
		return verdict(sandbox.CauseCrash, "gVisor died, and the node's disk had no room for its last words")
	default:
		return verdict(sandbox.CauseCrash, "gVisor was killed from the host")
	}
}

func (b *gvisorSandbox) diskIsFull() bool {
	var disk unix.Statfs_t
	return unix.Statfs(b.Dir, &disk) == nil && disk.Bavail == 0
}

// goferOutlived is false if the gofer died first, since the sentry then ends the guest in good order too.
// Only the guest can fill the log, and it gains nothing by that.
func (b *gvisorSandbox) goferOutlived() bool {
	if b.record.Gofer.PID == 0 {
		return true
	}
	log, _ := os.ReadFile(b.Path(goferLog))
	return len(log) >= goferLogBytes || bytes.Contains(log, []byte(goferFarewell))
}

func (b *gvisorSandbox) lastWords() string {
	if words := state.OneLine(state.ReadStderr(b.stderr)); words != "" {
		return ": " + words
	}
	return ""
}

// head returns the start of one of the sandbox's files, or nothing.
func (b *gvisorSandbox) head(name string) []byte {
	f, err := os.Open(b.Path(name))
	if err != nil {
		return nil
	}
	defer func() { _ = f.Close() }()
	data, _ := io.ReadAll(io.LimitReader(f, 8<<10))
	return data
}
