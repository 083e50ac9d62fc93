package protocol

import (
	"slices"

	"golang.org/x/sys/unix"
)

// CountersFile holds Counters in the host's byte order. A sentry makes it in its working directory, and
// keeps it current. Those of earlier releases have none.
const CountersFile = "counters"

// Counters counts the faults of the host that have reached the guest.
type Counters struct {
	// DiskErrors counts the calls and page faults that failed because a disk of the node was full.
	DiskErrors uint32
	// KilledStubs counts the stubs that died of a signal from outside, be it one of the OOM killer.
	KilledStubs uint32
}

// Crashed reports whether a stub's worker died of what it ran, and not of a signal from outside.
func Crashed(status unix.WaitStatus) bool {
	faults := []unix.Signal{unix.SIGSEGV, unix.SIGBUS, unix.SIGILL, unix.SIGFPE, unix.SIGTRAP, unix.SIGSYS}
	return status.Exited() || slices.Contains(faults, status.Signal())
}

// MethodExamine returns an Agent. Sentries of earlier releases refuse it.
const MethodExamine = "Control.Examine"

// Agent is what the sentry sees of the guest's PID 1.
type Agent struct {
	// Held says that the sentry holds the whole guest still, for a pause or a checkpoint.
	Held bool `json:"held,omitempty"`
	// Stopped says that a signal or a tracer in the guest has stopped the agent.
	Stopped bool `json:"stopped,omitempty"`
	Exiting bool `json:"exiting,omitempty"`
	// BlockedIn names a system call in which a thread waits for something else in the guest.
	BlockedIn string `json:"blocked_in,omitempty"`
}
