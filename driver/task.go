package driver

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/gpu"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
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

func (s TaskSpec) validate() error {
	if s.Config.Pool != "" && len(s.Mounts) > 0 {
		return errors.New("volume_mount cannot go with pool: episodes would see each other's files; a lease asks for its own volumes")
	}
	if s.Config.Pool != "" && s.User != "" {
		return errors.New("user cannot go with pool: the template and each command choose the user")
	}
	if err := s.Config.Validate(); err != nil {
		return err
	}
	return runtimes.CheckShape(s.Config.Runtime, s.origin("").Shape)
}

// tenant is the one whose templates the task uses, and whose leases it takes.
func (s TaskSpec) tenant() string { return cmp.Or(s.Namespace, api.DefaultTenant) }

// origin is what the task's sandboxes of a template are made from.
func (s TaskSpec) origin(digest string) instance.Origin {
	c := s.Config
	return instance.Origin{
		Runtime: c.Runtime, Template: digest, Placeholders: strings.Join(c.Env(), " "), Granted: s.Grant.Encode(),
		Shape: sandbox.Shape{VCPUs: c.VCPUs, MemoryMB: s.MemoryMB, DiskMB: c.DiskMB, Processes: c.MaxProcs},
	}
}

// mounts are Nomad's shared and local directories, and the job's volumes. The secrets directory is
// left out because it holds Nomad's API socket. The logs are read-only because the driver writes them as root.
func (s TaskSpec) mounts() []sandbox.Mount {
	return append([]sandbox.Mount{
		{Source: filepath.Join(s.AllocDir, "alloc"), Target: "/alloc"},
		{Source: filepath.Join(s.AllocDir, "alloc", "logs"), Target: "/alloc/logs", ReadOnly: true},
		{Source: filepath.Join(s.AllocDir, s.Name, "local"), Target: "/local"},
	}, s.Mounts...)
}

// shortestToken keeps a variable with an empty or trivial value from matching everything.
const shortestToken = 8

func (s TaskSpec) vaultTokenFile() string {
	return filepath.Join(s.AllocDir, s.Name, "private", "vault_token")
}

// withoutCredentials drops the tokens that Nomad gives a task from its environment, under whatever
// name the job has copied them to, and the paths of the secrets directory, which no sandbox has.
func (s TaskSpec) withoutCredentials() (TaskSpec, error) {
	var tokens []string
	if token, err := os.ReadFile(s.vaultTokenFile()); err == nil {
		tokens = append(tokens, strings.TrimSpace(string(token)))
	}
	for name, value := range s.Env {
		if isToken(name) {
			tokens = append(tokens, value)
		}
	}
	leaks := func(text string) bool {
		return slices.ContainsFunc(tokens, func(token string) bool {
			return len(token) >= shortestToken && strings.Contains(text, token)
		})
	}
	if leaks(s.Config.Command) || leaks(s.Config.WorkDir) || slices.ContainsFunc(s.Config.Args, leaks) {
		return s, errors.New("command, args or work_dir holds one of the task's tokens, and no token may enter a sandbox")
	}
	s.Env = maps.Clone(s.Env)
	maps.DeleteFunc(s.Env, func(name, value string) bool {
		return isToken(name) || leaks(value) || name == "NOMAD_UNIX_ADDR" || name == "NOMAD_SECRETS_DIR"
	})
	return s, nil
}

func isToken(name string) bool {
	return hasPrefix(name, "VAULT_TOKEN", "NOMAD_TOKEN", "CONSUL_TOKEN", "CONSUL_HTTP_TOKEN")
}

// leaseEnv is the job's own env block. An episode must not be able to tell one slot from another.
func (s TaskSpec) leaseEnv() map[string]string {
	env := map[string]string{}
	for name, value := range s.Env {
		if !hasPrefix(name, "NOMAD_", "VAULT_", "CONSUL_") {
			env[name] = value
		}
	}
	return env
}

func hasPrefix(name string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// RuntimeStatus says whether the node can run sandboxes with one runtime.
type RuntimeStatus = runtimes.Status

// RuntimeQEMU is the name of the runtime for microVMs.
const RuntimeQEMU = runtimes.QEMU
