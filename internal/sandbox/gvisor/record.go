package gvisor

import (
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

// The files in every sandbox's directory. Each engine adds some of its own.
const (
	toGuest   = "stdin"
	fromGuest = "stdout"
	panicLog  = "panic.log"
)

const recordVersion = 1

// record is the content of state.RecordFile.
type record struct {
	Version int             `json:"version"`
	Shape   sandbox.Shape   `json:"shape"`
	Mounts  []sandbox.Mount `json:"mounts,omitempty"`
	GPUs    []int           `json:"gpus,omitempty"`
	Build   string          `json:"build"`
	Root    string          `json:"root"`
	Cgroup  *cgroup.Group   `json:"cgroup"`
	// Sentry and Gofer are set once the sandbox has started. Gofer stays zero under paddock-sentry.
	Sentry pidfd.Identity `json:"sentry,omitzero"`
	Gofer  pidfd.Identity `json:"gofer,omitzero"`
	// SurvivedOOMs counts kills at the sandbox's own limit that it is known to have outlived.
	SurvivedOOMs int `json:"survived_ooms,omitempty"`
}
