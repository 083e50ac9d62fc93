package qemu

import (
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

// The files in a sandbox's directory. A snapshot has the last three too.
const (
	deathFile     = "death.json"
	monitorSocket = "monitor"
	// diskErrorsFile has Usage.NodeDiskErrors as its size.
	diskErrorsFile = "disk-errors"
	// frozenMark is there while the guest may be frozen for a snapshot.
	frozenMark  = "frozen"
	diskFile    = "disk"
	memoryFile  = "memory"
	devicesFile = "devices"
)

// recordVersion covers every file in a sandbox's directory.
const recordVersion = 1

// record is the content of state.RecordFile.
type record struct {
	Version int             `json:"version"`
	Cgroup  *cgroup.Group   `json:"cgroup"`
	Mounts  []sandbox.Mount `json:"mounts,omitempty"`
	Machine machineSpec     `json:"mould"`
	// Base identifies the memory that the machine maps. One that was booted has none.
	Base string `json:"base,omitempty"`
	// QEMU and RAM, which is an address in it, are set once the sandbox has started.
	QEMU pidfd.Identity `json:"qemu,omitzero"`
	RAM  uint64         `json:"ram,omitempty"`
}
