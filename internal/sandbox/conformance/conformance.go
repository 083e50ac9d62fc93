// Package conformance is the test suite that every sandbox.Runtime must pass.
//
// It runs real sandboxes on the base root, talks to them through guest.Client, and needs root. All that
// it assumes of a runtime is that a sandbox's host processes are in a cgroup named by the sandbox's id,
// under a parent that the state directory has to itself, as package cgroup arranges.
//
// Under emulation every check still runs, with smaller guests and less work.
package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Runtime is a runtime that can be closed, which detaches it from its sandboxes.
type Runtime interface {
	sandbox.Runtime
	io.Closer
}

// Open returns the runtime under test, with its state in dir. It may be called again after Close.
type Open[Test T] func(t Test, dir string) Runtime

// Parent is a test that has subtests. It stands for *testing.T, which this package must not import
// because `paddock doctor` links it.
type Parent[Test any] interface {
	T
	Run(name string, subtest func(Test)) bool
	Parallel()
}

// Case is one check.
type Case struct {
	Name string
	Run  func(*Host)
}

var checks = []Case{
	{"commands/daemon", daemonOutlivesCommand},
	{"commands/relay", childRelaysOutput},
	{"commands/kill", killSparesOtherCommands},
	{"commands/output", outputIsExact},
	{"commands/flood", floodIsBounded},
	{"commands/missing", missingProgram},
	{"commands/reopen", channelReopensMidCommand},
	{"commands/remove-root", removeRoot},
	{"commands/tamper", tamperWithAgent},

	{"root/environment", environment},
	{"root/layers", layers},
	{"root/empty", emptyRoot},
	{"root/links", linksStayInside},
	{"root/mounts", mounts},
	{"root/diff", diff},

	{"isolation/sandboxes", sandboxesAreIsolated},
	{"isolation/copies", copiesAreIsolated},
	{"isolation/network", noNetwork},
	{"isolation/private-view", privateView},

	{"limits/memory", memoryLimit},
	{"limits/memory-victims", memoryVictims},
	{"limits/cpu", cpuLimit},
	{"limits/processes", forkBomb},
	{"limits/disk", diskLimit},

	{"snapshots/processes", processesSurviveRestore},
	{"snapshots/chain", chainOfSnapshots},
	{"snapshots/mid-command", snapshotMidCommand},
	{"snapshots/calls-meanwhile", callsDuringSnapshot},
	{"snapshots/connect-meanwhile", connectDuringSnapshot},
	{"snapshots/unread-output", unreadOutputSurvivesSnapshot},
	{"snapshots/full-memory", snapshotOfFullMemory},
	{"snapshots/refused", badSnapshotsAreRefused},
	{"snapshots/traffic", snapshotDuringTraffic},

	{"linux/terminals", terminals},
	{"linux/proc", procFiles},
	{"linux/port-53", ownNameserver},
	{"linux/attributes", attributes},

	{"life/sleep", sleepAndWake},
	{"life/adopt", detachAndAdopt},
	{"life/kill", killInEveryState},
	{"life/bad-spec", badSpecsAreRefused},
	{"life/cancel", cancelledStart},

	{"death/guest", watchedOrNot(sandbox.CauseGuest, killInit)},
	{"death/oom", watchedOrNot(sandbox.CauseOOM, starveSandbox)},
	{"death/node-oom", watchedOrNot(sandbox.CauseNodeOOM, starveNode)},
	{"death/crash", watchedOrNot(sandbox.CauseCrash, killFromHost)},

	{"blame/host-kill", hostKillIsThePlatforms},
	{"blame/guest-kill", guestKillIsNotThePlatforms},
	{"blame/host-stop", hostStopIsThePlatforms},
	{"blame/silenced", silencedAgentIsTheGuests},
	{"blame/starved", starvedAgentIsTheGuests},
}

// Run runs every check, and any of the runtime's own.
func Run[Test Parent[Test]](t Test, open Open[Test], own ...Case) {
	RunCases(t, open, slices.Concat(checks, own)...)
}

// RunCases runs each case as a parallel subtest with a runtime of its own. Every case ends by proving
// that nothing is left on the host.
func RunCases[Test Parent[Test]](t Test, open Open[Test], cases ...Case) {
	shared := &template{dir: t.TempDir()}
	for _, c := range cases {
		t.Run(c.Name, func(t Test) {
			t.Parallel()
			h := NewHost(t, open)
			h.template = shared
			c.Run(h)
		})
	}
}

// T is the part of *testing.T that checks use, so that they also run outside `go test`.
type T interface {
	Context() context.Context
	Cleanup(func())
	TempDir() string
	Helper()
	Errorf(format string, args ...any)
	Fatal(args ...any)
	Fatalf(format string, args ...any)
	FailNow()
}

// Names lists the checks, in order.
func Names() (names []string) {
	for _, check := range checks {
		names = append(names, check.Name)
	}
	return names
}

// Check runs one check with its files under dir, and returns what it found wrong. It removes its
// sandboxes and files, also when ctx ends first. open is called as Open is.
func Check(ctx context.Context, name, dir string, open func(dir string) (Runtime, error)) error {
	for _, check := range checks {
		if check.Name == name {
			return attempt(ctx, dir, func(t T) {
				check.Run(NewHost(t, func(t T, dir string) Runtime {
					r, err := open(dir)
					if err != nil {
						t.Fatal(err)
					}
					return r
				}))
			})
		}
	}
	return fmt.Errorf("there is no check %q", name)
}

// trial is a T for one check.
type trial struct {
	ctx context.Context
	dir string

	mu       sync.Mutex
	failures []error
	cleanups []func()
}

// attempt follows `go test`: the context ends, and then the clean-ups run, last first, whatever has failed.
func attempt(ctx context.Context, dir string, check func(T)) error {
	ctx, cancel := context.WithCancel(ctx)
	t := &trial{ctx: ctx, dir: dir}
	t.step(func() { check(t) })
	cancel()
	for {
		t.mu.Lock()
		last := len(t.cleanups) - 1
		if last < 0 {
			defer t.mu.Unlock()
			return errors.Join(t.failures...)
		}
		cleanup := t.cleanups[last]
		t.cleanups = t.cleanups[:last]
		t.mu.Unlock()
		t.step(cleanup)
	}
}

// step gives f a goroutine for FailNow to end. A panic must not leave sandboxes on a real node.
func (t *trial) step(f func()) {
	var running sync.WaitGroup
	running.Go(func() {
		defer func() {
			if cause := recover(); cause != nil {
				t.Errorf("panic: %v", cause)
			}
		}()
		f()
	})
	running.Wait()
}

func (t *trial) Context() context.Context { return t.ctx }

func (t *trial) Helper() {}

func (t *trial) Cleanup(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cleanups = append(t.cleanups, f)
}

func (t *trial) TempDir() string {
	dir, err := os.MkdirTemp(t.dir, "paddock-check-")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := os.RemoveAll(dir); err != nil {
			t.Fatal(err)
		}
	})
	// As `go test` does: the outer directory keeps other users out, and the inner one has the usual mode.
	inner := dir + "/dir"
	if err := os.Mkdir(inner, 0o777); err != nil {
		t.Fatal(err)
	}
	return inner
}

func (t *trial) Errorf(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.failures = append(t.failures, errors.New(strings.Trim(fmt.Sprintf(format, args...), "\n")))
}

func (t *trial) Fatal(args ...any) { t.Fatalf("%s", fmt.Sprint(args...)) }

func (t *trial) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	t.FailNow()
}

func (t *trial) FailNow() {
	t.mu.Lock()
	if len(t.failures) == 0 {
		t.failures = append(t.failures, errors.New("the check gave up without a reason"))
	}
	t.mu.Unlock()
	runtime.Goexit()
}
