package driver

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/cluster"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/driver/internal/workers"
	"github.com/paddock-rl/paddock/internal/ledger"
)

const (
	taskVersion = 1
	// orphanAfter is how long Nomad has to ask for a task of an earlier driver.
	orphanAfter = 5 * time.Minute
)

// ErrRetry marks an error of Start that may pass, so that Nomad should try again.
var ErrRetry = cluster.ErrRetry

// Start starts a task. The error wraps ErrRetry if another try may succeed.
func (n *Node) Start(ctx context.Context, spec TaskSpec) (Task, error) {
	spec.Config = spec.Config.withDefaults()
	if err := spec.validate(); err != nil {
		return nil, err
	}
	if err := n.taskHost.networks.permit(spec); err != nil {
		return nil, err
	}
	if err := n.checkGPUs(ctx, spec); err != nil {
		return nil, err
	}
	if err := n.storeCheck.Require(ctx); err != nil {
		return nil, err
	}
	if err := n.requireRuntime(ctx, spec.Config.Runtime); err != nil {
		return nil, err
	}
	spec, err := spec.withoutCredentials()
	if err != nil {
		return nil, err
	}
	var task ownTask
	switch {
	case spec.Config.Pool == "":
		task, err = n.taskHost.startJob(ctx, spec)
	case n.cfg.Listen == "":
		err = errors.New("pool: this node runs no pools, since its plugin's config has no listen address")
	default:
		task, err = n.taskHost.startSlot(ctx, spec)
	}
	if err != nil {
		return nil, err
	}
	n.tasks.add(taskEntry{task: task, spec: spec, owned: true})
	return task, nil
}

// checkGPUs refuses a task whose GPUs cannot be handed over, and a pool that has strayed onto a GPU node.
func (n *Node) checkGPUs(ctx context.Context, spec TaskSpec) error {
	if spec.Grant.IsZero() {
		if spec.Config.Pool != "" && n.cfg.NodeClass == api.ClassGPU && !spec.Config.SpareCores {
			return errors.New(`pool: this node has the class "gpu" and the slot has no GPU; ` +
				`give the job the constraint ${node.class} != gpu, or set spare_cores and a low priority`)
		}
		return nil
	}
	if spec.Config.Runtime != runtimes.GVisor {
		return fmt.Errorf("device: the runtime %q cannot give a sandbox a device; use %q", spec.Config.Runtime, runtimes.GVisor)
	}
	if err := spec.Grant.Validate(); err != nil {
		return fmt.Errorf("device: %w", err)
	}
	if _, err := n.gpus.Resolve(ctx, spec.Grant); err != nil {
		return fmt.Errorf("%w: device: %w", ErrRetry, err)
	}
	return nil
}

// requireRuntime refuses a task whose runtime the node lacks. No other runtime ever stands in for it.
func (n *Node) requireRuntime(ctx context.Context, name string) error {
	if _, err := n.runtimes.Get(name, ""); err == nil {
		return nil
	}
	n.Runtimes(ctx)
	_, err := n.runtimes.Get(name, "")
	if err != nil && !errors.Is(err, runtimes.ErrAbsent) {
		return fmt.Errorf("%w: %w", ErrRetry, err)
	}
	return err
}

// Task returns a task, also one that an earlier driver started. A task of an earlier driver that
// Nomad never asks for is destroyed.
func (n *Node) Task(id string) (Task, bool) { return n.tasks.own(id) }

// Events returns the events of all tasks. The channel is closed once ctx is done.
func (n *Node) Events(ctx context.Context) <-chan Event { return n.taskHost.events.listen(ctx) }

// Destroy ends a task at once, and forgets it. An unknown id is no error.
func (n *Node) Destroy(ctx context.Context, id string) error {
	task := n.tasks.get(id)
	if task == nil {
		return nil
	}
	if err := task.Stop(ctx, syscall.SIGKILL, 0); err != nil {
		return err
	}
	if !n.tasks.remove(id) {
		return nil
	}
	n.slots.Remove(id)
	task.Detach()
	return n.taskHost.records.remove(id)
}

func (n *Node) destroyOrphans() {
	for _, e := range n.tasks.all() {
		_, err := os.Stat(e.spec.AllocDir)
		if errors.Is(err, fs.ErrNotExist) || !e.owned && time.Since(n.openedAt) > orphanAfter {
			n.log.Warn("destroying a task that no allocation owns", "task", e.spec.ID)
			if err := n.Destroy(n.workers.Ctx, e.spec.ID); err != nil {
				n.log.Error("a task could not be destroyed", "task", e.spec.ID, "error", err)
			}
		}
	}
}

// ownTask is a *slotTask or a *job.
type ownTask interface {
	Task
	// Detach lets go of the task's files and sandbox.
	Detach()
}

// taskHost is what the tasks of one node share.
type taskHost struct {
	nodeClass string
	records   taskRecords
	networks  networks
	events    events
	ledger    *ledger.Ledger
	presence  *cluster.Presence
	slots     *slots.Table
	spares    *spares.Pool
	workers   *workers.Group
	log       hclog.Logger
}

// taskTable lists the node's tasks by Nomad's id. It is safe for concurrent use.
type taskTable struct {
	mu      sync.Mutex
	entries map[string]taskEntry
}

type taskEntry struct {
	task ownTask
	spec TaskSpec
	// owned says that Nomad has started or recovered the task under this driver.
	owned bool
}

func (t *taskTable) add(e taskEntry) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries[e.spec.ID] = e
}

func (t *taskTable) get(id string) ownTask {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.entries[id].task
}

// own is get for Nomad, which thereby shows that it knows of the task.
func (t *taskTable) own(id string) (Task, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, found := t.entries[id]
	if found {
		e.owned = true
		t.entries[id] = e
	}
	return e.task, found
}

func (t *taskTable) remove(id string) (found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	_, found = t.entries[id]
	delete(t.entries, id)
	return found
}

func (t *taskTable) all() []taskEntry {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.entries))
}

// taskRecord is what the node keeps of a task.
type taskRecord struct {
	Spec TaskSpec `json:"spec"`
	// Sandbox, Origin and LogStart are a job's. LogStart is the size of its logs before it began.
	LogStart api.Offsets     `json:"log_start,omitzero"`
	Sandbox  string          `json:"sandbox,omitempty"`
	Origin   instance.Origin `json:"origin,omitzero"`
	Exit     *Exit           `json:"exit,omitempty"`
	// Grace is set for a slot that Nomad has asked to stop.
	Grace *time.Duration `json:"grace,omitempty"`
}

// taskRecords is the directory that has a file for each task.
type taskRecords string

func (dir taskRecords) path(id string) string {
	sum := sha256.Sum256([]byte(id))
	return filepath.Join(string(dir), hex.EncodeToString(sum[:12])+".json")
}

func (dir taskRecords) save(r taskRecord) error {
	if err := statefile.Write(dir.path(r.Spec.ID), taskVersion, r); err != nil {
		return fmt.Errorf("recording the task: %w", err)
	}
	return nil
}

func (dir taskRecords) remove(id string) error {
	if err := os.Remove(dir.path(id)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// eventBacklog is how many events a listener may fall behind before it misses some.
const eventBacklog = 256

// events passes what happens to tasks on to Nomad. The zero value is ready.
type events struct {
	mu        sync.Mutex
	listeners map[chan Event]struct{}
}

func (e *events) listen(ctx context.Context) <-chan Event {
	listener := make(chan Event, eventBacklog)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.listeners == nil {
		e.listeners = map[chan Event]struct{}{}
	}
	e.listeners[listener] = struct{}{}
	context.AfterFunc(ctx, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.listeners, listener)
		close(listener)
	})
	return listener
}

func (e *events) emit(task TaskSpec, format string, args ...any) {
	event := Event{TaskID: task.ID, AllocID: task.AllocID, TaskName: task.Name, At: time.Now(), Message: fmt.Sprintf(format, args...)}
	e.mu.Lock()
	defer e.mu.Unlock()
	for listener := range e.listeners {
		select {
		case listener <- event:
		default:
		}
	}
}
