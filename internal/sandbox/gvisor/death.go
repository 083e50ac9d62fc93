package gvisor

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/procstat"
)

const (
	// oomGrace is how long a sandbox must outlive an OOM kill for a later death to have another cause.
	oomGrace = 2 * time.Second
	// goferGrace is how long a gofer gets to notice that its sentry has gone.
	goferGrace = 10 * time.Second
	// goferExitLine is the last line in the log of a gofer that outlived its sentry.
	goferExitLine = "All lisafs servers exited"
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
				b.reap()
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

// reap reaps the processes and closes Done. The sentry must have exited.
func (b *gvisorSandbox) reap() {
	// Not even Detach cuts this short: the end of the gofer's log is evidence.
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

	switch {
	// The loss of a stub may not be noticed until the sentry next needs it, however much later.
	case kills.Node > 0:
		return sandbox.Death{Cause: sandbox.CauseNodeOOM, Detail: "the node ran out of memory and killed part of the sandbox"}
	case hostKills(counters, kills.Own) > 0:
		return state.PlatformFault("the host killed one of gVisor's stubs")
	case counters.DiskErrors > 0:
		return state.PlatformFault("the sandbox died after the node's disk was full")
	case kills.Own > b.record.SurvivedOOMs, kills.Own > 0 && crash != "":
		return sandbox.Death{Cause: sandbox.CauseOOM, Detail: "the sandbox passed its memory limit"}
	case outOfTasks && (crash != "" || orderly):
		return state.GuestFault("the sandbox passed its limit on processes")
	case orderly && b.goferOutlived():
		return state.GuestFault("the guest's PID 1 exited or was killed" + b.agentStderr())
	case crash != "":
		return state.PlatformFault("gVisor crashed: " + crash)
	case orderly:
		return state.PlatformFault("gVisor's gofer crashed or was killed from the host")
	case b.diskIsFull():
		return state.PlatformFault("gVisor died, and the node's disk had no room for its last words")
	default:
		return state.PlatformFault("gVisor was killed from the host")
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
	return len(log) >= goferLogBytes || bytes.Contains(log, []byte(goferExitLine))
}

func (b *gvisorSandbox) agentStderr() string {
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

// examineLimit is how long a sentry gets to say what it sees.
const examineLimit = 5 * time.Second

// Examine goes from the surest evidence to the weakest.
func (b *gvisorSandbox) Examine(ctx context.Context) sandbox.Death {
	b.Still.Lock()
	defer b.Still.Unlock()
	if b.alive() != nil || b.Asleep.Load() {
		return sandbox.Death{}
	}
	threads := state.Observe(ctx, b.record.Cgroup)
	if slices.Contains(threads.Stopped, b.record.Sentry.PID) {
		return state.PlatformFault("the host has stopped gVisor's sentry")
	}
	agent, err := b.askSentry(ctx)
	_, refused := errors.AsType[refusal](err)
	answers := err == nil || refused
	usage, _ := b.Usage()
	switch {
	case usage.HostKills > 0:
		return state.PlatformFault("the host killed one of gVisor's stubs")
	case agent.Held:
		return state.PlatformFault("gVisor was left paused")
	case agent.Stopped:
		return state.GuestFault("the guest stopped its agent")
	case agent.Exiting:
		return state.GuestFault("the guest's PID 1 exited or was killed")
	// The sentry stops a stub for a moment to give it a worker, and one that is starved may be slow to go on.
	case len(threads.Stopped) > 0 && answers:
		return state.PlatformFault("the host has stopped one of gVisor's stubs")
	// Threads that wait for a lock look stuck while its holder waits for the CPU.
	case threads.Running > b.record.Shape.VCPUs:
		return state.GuestFault(starved)
	case threads.Stuck:
		return state.PlatformFault("gVisor is frozen, or stuck on the node's disk")
	case agent.BlockedIn != "":
		return state.GuestFault("the guest keeps its agent waiting in " + state.OneLine(agent.BlockedIn))
	case threads.Running > 0:
		return state.GuestFault(starved)
	case !answers:
		return state.PlatformFault("gVisor's sentry does not answer")
	case refused:
		// If this were the platform's fault, `kill -STOP 1` would spare a guest its score.
		return state.GuestFault("gVisor answers and nothing on the host holds it up, so the guest has stopped or blocked its agent")
	default:
		return state.PlatformFault("nothing shows that the guest stopped or starved it")
	}
}

const starved = "the guest starved its agent with its own use of CPU or memory"

// askSentry returns a refusal if the sentry is well but cannot tell, as runsc's and those of earlier releases cannot.
func (b *gvisorSandbox) askSentry(ctx context.Context) (agent protocol.Agent, err error) {
	ctx, cancel := context.WithTimeout(ctx, examineLimit)
	defer cancel()
	socket := b.Path(protocol.ControlSocket)
	if b.record.Gofer.PID != 0 {
		socket = runscSocket(b)
		_, err := os.Stat(b.Path(pausedMark))
		agent.Held = err == nil
	}
	err = exchange(ctx, socket, protocol.MethodExamine, "{}", nil, &agent)
	return agent, err
}

// counters returns the faults of the host that have reached the guest. For a sentry that does not count them,
// it returns the little that can be seen from outside.
func (b *gvisorSandbox) counters() (counters protocol.Counters) {
	var data [8]byte
	fd, err := unix.Open(b.Path(protocol.CountersFile), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return protocol.Counters{KilledStubs: b.zombies.killedStubs(b.record.Sentry.PID)}
	}
	defer func() { _ = unix.Close(fd) }()
	_, _ = unix.Read(fd, data[:]) // A sentry that died as it made the file has counted nothing.
	_, _ = binary.Decode(data[:], binary.NativeEndian, &counters)
	return counters
}

// hostKills leaves out the OOM killer's victims, which have counters of their own. The kernel counts such a kill
// before it sends the signal, so oomKills must have been read after counters.
func hostKills(counters protocol.Counters, oomKills int) int {
	return max(0, int(counters.KilledStubs)-oomKills)
}

// zombies finds killed stubs by their remains. A sentry reaps a stub that has died, and leaves the stub's
// workers as its zombies.
type zombies struct {
	mu sync.Mutex
	// reaped is the sentry's count of its reaped children's page faults, which was first seen at reapedAt.
	reaped   uint64
	reapedAt time.Time
	killed   uint32
}

// workerLag is how long a stub's workers may take to follow it in death.
const workerLag = 5 * time.Second

// killedStubs is at most 1, since nothing says which workers were of the same stub.
func (z *zombies) killedStubs(sentry int) uint32 {
	z.mu.Lock()
	defer z.mu.Unlock()
	stat, err := procstat.Read("/proc/" + strconv.Itoa(sentry))
	if err != nil || stat.ChildFaults == 0 || z.killed > 0 {
		return z.killed
	}
	if stat.ChildFaults != z.reaped {
		z.reaped, z.reapedAt = stat.ChildFaults, time.Now()
	}
	if time.Since(z.reapedAt) > workerLag {
		return 0
	}
	var killed uint32
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		child, err := procstat.Read("/proc/" + process.Name())
		if err != nil || child.Parent != sentry || child.State != 'Z' {
			continue
		}
		// A guest can crash a worker, which takes the others with it.
		if protocol.Crashed(child.Exit) {
			return 0
		}
		killed = 1
	}
	z.killed = killed
	return z.killed
}
