// Package protocol is what the driver and paddock-sentry say to each other. It imports nothing of gVisor.
//
// A node keeps earlier copies of paddock-sentry for the snapshots that need them, and a newer driver starts
// and calls those too. So nothing here may change its meaning, and what is added must be optional.
package protocol

import "github.com/opencontainers/runtime-spec/specs-go"

// The subcommands that the driver runs.
const (
	// CommandRun becomes a sandbox. It must be PID 1 of new namespaces, with the sandbox's directory
	// as its working directory. It reports a failure on stderr.
	CommandRun = "run"
	// CommandFilter reads a Profile from stdin and prints its Filter. It must be PID 1 too, since a filter names the pid.
	CommandFilter = "filter"
	// CommandVersion prints VersionPrefix and the version of gVisor.
	CommandVersion = "version"

	VersionPrefix = "paddock-sentry with gVisor "
)

// The descriptors that CommandRun inherits.
const (
	// DriverFD is a socket. The driver sends a Config on it once the user namespace has its maps, and the
	// sentry answers with one byte when the guest runs.
	DriverFD = 3 + iota
	StdinFD
	StdoutFD
	StderrFD
)

// The files that a sentry makes in its working directory.
const (
	// ControlSocket takes gVisor's JSON calls, with the methods below.
	ControlSocket = "control.sock"
	// ExitMark stays empty until the guest's last process has ended. runsc writes its last metrics
	// under the same name at the same moment.
	ExitMark = "exit.metrics"
)

// The methods of ControlSocket. Each has an empty object as its argument.
const (
	// MethodPause and MethodResume stop and continue the guest. Both are safe to repeat.
	MethodPause  = "Control.Pause"
	MethodResume = "Control.Resume"
	// MethodCheckpoint comes with an empty file for each of SnapshotFiles. The guest goes on running.
	MethodCheckpoint = "Control.Checkpoint"
	// MethodExport comes with a file, to which it writes the writable layer as gVisor's tar.
	MethodExport = "Control.Export"
	// MethodChanges comes with a file, to which it lists the writable layer as package changes encodes it.
	MethodChanges = "Control.Changes"
)

// SnapshotFiles are the names of a checkpoint's files, which are those that runsc uses.
var SnapshotFiles = []string{"checkpoint.img", "pages_meta.img", "pages.img"}

// The ways in which gVisor can intercept the guest's system calls.
const (
	Systrap = "systrap"
	KVM     = "kvm"
)

// Profile is all that decides which system calls a sentry may make on the host.
type Profile struct {
	Platform string `json:"platform"`
	// Mounts says that the guest has a directory of the host besides its read-only root.
	Mounts bool `json:"mounts,omitempty"`
	GPUs   bool `json:"gpus,omitempty"`
}

// Filter is a compiled seccomp filter.
type Filter struct {
	// Key describes all that the filter was built from.
	Key     string `json:"key"`
	Program []byte `json:"program"`
}

// Config describes a sandbox.
type Config struct {
	ID      string      `json:"id"`
	Spec    *specs.Spec `json:"spec"`
	Profile Profile     `json:"profile"`
	Filter  Filter      `json:"filter"`

	VCPUs    int `json:"vcpus"`
	MemoryMB int `json:"memory_mb"`
	DiskMB   int `json:"disk_mb"`
	// Processes bounds the guest's processes. It does not count their threads.
	Processes int `json:"processes"`

	// LoadFile has one byte, which the driver keeps at 1 while the node has no core to spare, and else at 0.
	LoadFile string `json:"load_file"`

	// Snapshot is the directory of a checkpoint to restore. Without it the guest boots.
	Snapshot string `json:"snapshot,omitempty"`
}
