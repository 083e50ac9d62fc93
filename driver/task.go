package driver

import (
	"context"
	"io"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/gpu"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// TaskSpec is a task as Nomad hands it over.
type TaskSpec struct {
	// ID is Nomad's, new at each start. It holds slashes.
	ID        string `json:"id"`
	Name      string `json:"name"`
	AllocID   string `json:"alloc_id"`
	AllocDir  string `json:"alloc_dir"`
	JobID     string `json:"job_id"`
	Namespace string `json:"namespace"`
	NodeName  string `json:"node_name"`
	User      string `json:"user,omitempty"`
	// Env is all that Nomad sent. The node removes the credentials before it stores or uses it.
	Env map[string]string `json:"env,omitempty"`
	// CPUMHz is the task's weight. MemoryMB is its limit: memory_max if the job gives one.
	CPUMHz   int             `json:"cpu_mhz"`
	MemoryMB int             `json:"memory_mb"`
	Mounts   []sandbox.Mount `json:"mounts,omitempty"`
	Config   TaskConfig      `json:"config"`
	// Grant is what the device plugin gave. Its mounts are not among Mounts.
	Grant gpu.Grant `json:"grant,omitzero"`
}

// Task is a Nomad task on this node: a slot of a pool, or one command in a sandbox of its own.
type Task interface {
	// Wait blocks until the task has ended. It fails only when ctx is done.
	Wait(ctx context.Context) (Exit, error)
	// Signal sends a signal to the task's command.
	Signal(ctx context.Context, signal syscall.Signal) error
	// Stop sends signal, and ends the task by force after grace.
	Stop(ctx context.Context, signal syscall.Signal, grace time.Duration) error
	// Usage reads what the task's sandbox uses. A slot's counters start again with each sandbox.
	Usage() sandbox.Usage
	// Exec runs another program in the task's sandbox, for an operator.
	Exec(ctx context.Context, session Session) (Exit, error)
}

// Exit is how a task, or a program run in it, ended.
type Exit struct {
	Code      int  `json:"code"`
	Signal    int  `json:"signal,omitempty"`
	OOMKilled bool `json:"oom_killed,omitempty"`
	// Message explains an end that was not the command's own.
	Message string `json:"message,omitempty"`
}

// Session is a program that an operator runs in a task, with its streams.
type Session struct {
	Argv []string
	TTY  bool
	// Stdin may be nil. Exec does not wait for a read of it to return.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Resize may be nil.
	Resize <-chan guest.Size
}

// Event is something that Nomad should show in a task's history.
type Event struct {
	TaskID   string
	AllocID  string
	TaskName string
	At       time.Time
	Message  string
}

// Device is a device file that Nomad's device plugin grants to a task.
type Device = gpu.Device
