// Package sandbox declares what the driver needs from a runtime that isolates guests.
//
// A sandbox has no network device. Its PID 1 is the guest agent, and the byte stream to that agent
// is the only way in or out. Sandboxes outlive the process that made them.
package sandbox

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"time"
)

// ErrNotFound is returned for an id that names no sandbox.
var ErrNotFound = errors.New("no such sandbox")

// ErrTooManyChanges means that a guest has changed more than can be listed, which is its own doing.
var ErrTooManyChanges = errors.New("the guest has changed too many files")

// Runtime makes sandboxes. It is safe for concurrent use. A call that fails leaves nothing behind.
type Runtime interface {
	// Info identifies the runtime.
	Info() Info
	// Boot starts a new sandbox.
	Boot(ctx context.Context, spec Spec) (Sandbox, error)
	// Restore starts a copy of the snapshot in dir, which must have been taken with the same
	// Info.Build, Shape and Layers. The copy does not need dir once Restore has returned, but may
	// share its files: they can be removed, and must never be changed.
	Restore(ctx context.Context, spec Spec, dir string) (Sandbox, error)
	// List returns the ids of all sandboxes that have not been killed, dead and half-made ones too.
	List() ([]string, error)
	// Adopt takes over a sandbox that an earlier process made, and wakes it. One that has died since
	// is returned with Done closed. It returns ErrNotFound for an id that List does not give.
	// It leaves the sandbox at MaxWeight, since on a busy node one needs the CPU to answer, and even to die.
	Adopt(ctx context.Context, id string) (Sandbox, error)
}

// Sandbox is one running guest. It is safe for concurrent use.
type Sandbox interface {
	// Channel opens the byte stream to the agent. It may hold the remains of an earlier
	// conversation. Closing it unblocks its reads and writes and does not disturb the guest.
	Channel() (io.ReadWriteCloser, error)
	// Snapshot writes the guest's memory, processes and files into the empty directory dir.
	// The sandbox must be awake, and goes on running.
	Snapshot(ctx context.Context, dir string) error
	// Diff writes what the guest has changed in its root as an uncompressed OCI layer.
	Diff(ctx context.Context, w io.Writer) error
	// Changes lists where the guest's root differs from its layers, sorted by path. It leaves out the runtime's own
	// files, the volumes, and what lies too deep for a path to name. The guest runs meanwhile, and is woken if it
	// sleeps. It returns ErrTooManyChanges past 2,000,000 paths or 256 MiB of names.
	Changes(ctx context.Context) ([]Change, error)
	// Sleep makes sure that the guest uses no CPU. With busy false the caller promises that
	// only the agent runs, which may leave the runtime nothing to do. Sleeping twice is harmless.
	Sleep(busy bool) error
	// Wake undoes Sleep. It is harmless, and costs nothing, when the guest is awake.
	Wake() error
	// SetWeight changes the guest's share of a busy CPU; see Spec.Weight.
	SetWeight(weight int) error
	// Usage reads the host's counters. It is cheap enough to call around every command.
	Usage() (Usage, error)
	// Demand reads how much of the CPU the sandbox has asked for. It costs several times as much as Usage.
	Demand() (Demand, error)
	// Examine says whose doing it is that the agent has long been silent: CauseGuest on evidence that the
	// guest stopped or starved it, and otherwise CauseCrash. It watches for some seconds, and changes nothing.
	// It returns no cause for a guest that sleeps or has died. Once ctx has ended, its answer means nothing.
	Examine(ctx context.Context) Death
	// Done is closed once the guest has died or been killed.
	Done() <-chan struct{}
	// Death says why Done was closed.
	Death() Death
	// Kill ends the guest and removes every trace of it from the host. It is safe to repeat.
	Kill(ctx context.Context) error
	// Detach lets go of the sandbox, and leaves it for Adopt.
	Detach()
}

// Info identifies a runtime.
type Info struct {
	// Name is what a job's config calls it.
	Name string
	// Version is for people.
	Version string
	// Build changes whenever an older snapshot might not restore: it covers the runtime's binary,
	// the CPU's features and the agent.
	Build string
	// OwnKernel says that each guest runs a real kernel in a machine of its own.
	OwnKernel bool
	// Emulated says that guests' code is translated, which is slow and no security boundary.
	Emulated bool
}

// MaxWeight is the most that cgroup v2 has, in the units of Spec.Weight.
const MaxWeight = 100_000

// Spec describes a sandbox to make.
type Spec struct {
	// ID matches [a-z0-9]{1,32} and is never used twice.
	ID    string
	Shape Shape
	// Weight is the guest's share of a busy CPU, in Nomad's MHz. It is no cap.
	Weight int
	// Layers are the directories that form the read-only root, lowest first, with whiteouts as
	// overlayfs writes them. There may be none.
	Layers []string
	Mounts []Mount
	// GPUs has the N of each /dev/nvidiaN that the guest may use. A sandbox with any has no snapshots.
	GPUs []int
}

// Shape is the limits of a sandbox. A snapshot restores only into the shape that it was taken in.
type Shape struct {
	VCPUs     int `json:"vcpus"`
	MemoryMB  int `json:"memory_mb"`
	DiskMB    int `json:"disk_mb"`
	Processes int `json:"processes"`
}

// Mount shows a directory of the host to the guest.
type Mount struct {
	Source   string `json:"source"`
	Target   string `json:"target"`
	ReadOnly bool   `json:"read_only,omitempty"`
}

// Change is one path at which a guest's root differs from its layers, or may differ: a file that was opened for
// writing counts too, and so does each directory above a change.
type Change struct {
	// Path is absolute, and leads through no symbolic link.
	Path string
	// Deleted says that the layers have something at Path, and that the guest has nothing. Only Path is set with it.
	Deleted bool
	// Opaque says that a directory hides all that the layers have under Path, which may be nothing. It need not be
	// repeated for the directories under it.
	Opaque bool
	Mode   fs.FileMode
	Size   int64
	// Target is that of a symbolic link.
	Target string
	// Stamp differs between two listings of one sandbox if the file was written or replaced between them.
	// The guest cannot set it. It can miss a write through a shared mapping that is older than the first listing.
	// Under runsc it misses a change that was undone, time included.
	Stamp string
}

// Usage is what the host has counted for a sandbox since it began.
type Usage struct {
	CPUUser     time.Duration
	CPUSystem   time.Duration
	MemoryBytes int64
	// OOMKills counts processes killed at the sandbox's own limit.
	OOMKills int
	// NodeOOMKills counts processes killed because the node ran out of memory.
	NodeOOMKills int
	// HostKills counts the guest's processes that something else on the host killed.
	HostKills int
	// NodeDiskErrors counts the guest's writes that failed, or were long held up, because the node's disk, not its own, was full.
	NodeDiskErrors int
}

// CPU is user and system time together.
func (u Usage) CPU() time.Duration { return u.CPUUser + u.CPUSystem }

// Demand is how much of the CPU a sandbox's threads on the host have asked for. No time ever falls.
type Demand struct {
	// Ran and Waited are sums over the threads. They may have waited for each other, or for anything else.
	Ran, Waited time.Duration
	// Busiest adds up, from one reading to the next, the time of the one thread that ran most.
	Busiest time.Duration
	// Longest adds up, likewise, the time of the one thread that ran and waited most.
	Longest time.Duration
	// Runnable says that a thread was running or waiting at this reading.
	Runnable bool
}

// Cause is the kind of a sandbox's death. It decides who is blamed.
type Cause string

// The causes. The first two are the guest's doing.
const (
	// CauseOOM: the guest passed its own memory limit.
	CauseOOM Cause = "oom"
	// CauseGuest: the agent was killed, or the guest ran the runtime into another of its own limits.
	CauseGuest Cause = "guest"
	// CauseNodeOOM: the node ran out of memory.
	CauseNodeOOM Cause = "node_oom"
	// CauseCrash: the runtime crashed, or something on the host killed it.
	CauseCrash Cause = "crash"
	// CauseKilled: Kill was called.
	CauseKilled Cause = "killed"
)

// Death is why a sandbox is no longer running.
type Death struct {
	Cause Cause
	// Detail is one line for a person.
	Detail string
}
