package state

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
)

const (
	lookEvery = 100 * time.Millisecond
	// Observe takes fewestLooks, and goes on to mostLooks while a thread seems to be held up.
	fewestLooks = 5
	mostLooks   = 30
)

// PlatformFault is the finding that a death, or a silent agent, is not the guest's doing.
func PlatformFault(detail string) sandbox.Death {
	return sandbox.Death{Cause: sandbox.CauseCrash, Detail: detail}
}

// GuestFault is the finding that the guest has caused its death, or silenced its agent.
func GuestFault(detail string) sandbox.Death {
	return sandbox.Death{Cause: sandbox.CauseGuest, Detail: detail}
}

// Threads is what the host's threads of a sandbox did while they were observed.
type Threads struct {
	// Stopped has the processes that a signal or a debugger kept stopped throughout.
	Stopped []int
	// Stuck says that a thread never came out of a wait in the kernel, as for a disk or in a frozen cgroup.
	Stuck bool
	// Running is the median number of threads that ran, were ready to, or waited for a disk or for memory.
	Running int
}

// thread is one look at a thread. Two are equal if it has not run in between.
type thread struct {
	process  int
	state    byte
	switches string
}

// Observe watches a sandbox's threads for half a second, or for up to three.
func Observe(ctx context.Context, group *cgroup.Group) (seen Threads) {
	tick := time.NewTicker(lookEvery)
	defer tick.Stop()
	held := look(group)
	maps.DeleteFunc(held, func(_ string, t thread) bool { return !strings.ContainsRune("TtD", rune(t.state)) })
	var running []int
	for len(running) < fewestLooks || len(held) > 0 && len(running) < mostLooks {
		select {
		case <-ctx.Done():
			return Threads{}
		case <-tick.C:
		}
		now := look(group)
		maps.DeleteFunc(held, func(dir string, t thread) bool { return now[dir] != t })
		maps.DeleteFunc(now, func(dir string, t thread) bool { return t.state != 'R' && t.state != 'D' || held[dir] == t })
		running = append(running, len(now))
	}
	for _, t := range held {
		if t.state == 'D' {
			seen.Stuck = true
		} else {
			seen.Stopped = append(seen.Stopped, t.process)
		}
	}
	slices.Sort(running)
	seen.Running = running[len(running)/2]
	return seen
}

// look returns a group's threads by their directories in /proc. It leaves out what it cannot read.
func look(group *cgroup.Group) map[string]thread {
	threads := map[string]thread{}
	pids, _ := group.PIDs()
	for _, pid := range pids {
		dirs, _ := filepath.Glob("/proc/" + strconv.Itoa(pid) + "/task/*")
		for _, dir := range dirs {
			status, _ := os.ReadFile(dir + "/status")
			_, state, ok := strings.Cut(string(status), "\nState:\t")
			if !ok || state == "" {
				continue
			}
			_, switches, _ := strings.Cut(state, "\nvoluntary_ctxt_switches:")
			threads[dir] = thread{process: pid, state: state[0], switches: switches}
		}
	}
	return threads
}
