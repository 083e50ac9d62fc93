// Package conformance is the test suite that every sandbox.Runtime must pass.
//
// It runs real sandboxes on the base root, talks to them through guest.Client, and needs root. All that
// it assumes of a runtime is that a sandbox's host processes are in a cgroup named by the sandbox's id,
// under a parent that the state directory has to itself, as package cgroup arranges.
//
// Under emulation every check still runs, with smaller guests and less work.
package conformance

import (
	"io"
	"slices"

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
