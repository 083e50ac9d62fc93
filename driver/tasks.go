package driver

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

const (
	taskVersion = 1
	// orphanAfter is how long Nomad has to ask for a task of an earlier driver.
	orphanAfter = 5 * time.Minute
	patrolEvery = time.Second
)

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

// ownTask is a slot or a job.
type ownTask interface {
	Task
	// Detach lets go of the task's files and sandbox.
	Detach()
}

type entry struct {
	task ownTask
	spec TaskSpec
	// owned says that Nomad has started or recovered the task under this driver.
	owned bool
}

// Start starts a task. The error wraps ErrRetry if another try may succeed.
func (n *Node) Start(ctx context.Context, spec TaskSpec) (Task, error) {
	spec.Config = spec.Config.withDefaults()
	if err := spec.validate(); err != nil {
		return nil, err
	}
	if err := n.permit(spec); err != nil {
		return nil, err
	}
	if err := n.admit(ctx, spec); err != nil {
		return nil, err
	}
	if err := n.requireStore(ctx); err != nil {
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
	if spec.Config.Pool != "" {
		task, err = n.startSlot(ctx, spec)
	} else {
		task, err = n.startJob(ctx, spec)
	}
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.tasks[spec.ID] = &entry{task: task, spec: spec, owned: true}
	return task, nil
}

// Task returns a task, also one that an earlier driver started. A task of an earlier driver that
// Nomad never asks for is destroyed.
func (n *Node) Task(id string) (Task, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	e, ok := n.tasks[id]
	if !ok {
		return nil, false
	}
	e.owned = true
	return e.task, true
}

// Destroy ends a task at once, and forgets it. An unknown id is no error.
func (n *Node) Destroy(ctx context.Context, id string) error {
	n.mu.Lock()
	e := n.tasks[id]
	n.mu.Unlock()
	if e == nil {
		return nil
	}
	if err := e.task.Stop(ctx, syscall.SIGKILL, 0); err != nil {
		return err
	}
	n.mu.Lock()
	_, first := n.tasks[id]
	delete(n.tasks, id)
	delete(n.slots, id)
	n.mu.Unlock()
	if !first {
		return nil
	}
	e.task.Detach()
	return n.forgetTask(id)
}

func (n *Node) taskFile(id string) string {
	sum := sha256.Sum256([]byte(id))
	return filepath.Join(n.dir("tasks"), hex.EncodeToString(sum[:12])+".json")
}

func (n *Node) saveTask(r taskRecord) error {
	if err := statefile.Write(n.taskFile(r.Spec.ID), taskVersion, r); err != nil {
		return fmt.Errorf("recording the task: %w", err)
	}
	return nil
}

func (n *Node) forgetTask(id string) error {
	if err := os.Remove(n.taskFile(id)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (n *Node) loadTask(name string) error {
	var r taskRecord
	if err := statefile.Read(filepath.Join(n.dir("tasks"), name), taskVersion, &r); err != nil {
		return err
	}
	if _, err := os.Stat(r.Spec.AllocDir); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the task's allocation has gone: %w", err)
	}
	var task ownTask
	var err error
	if r.Spec.Config.Pool != "" {
		task, err = n.loadSlot(r)
	} else {
		task = n.loadJob(r)
	}
	if err != nil {
		return fmt.Errorf("%w: %s: %w", errSetUp, r.Spec.ID, err)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.tasks[r.Spec.ID] = &entry{task: task, spec: r.Spec}
	return nil
}

// patrol looks for what nothing reports: shortages that reach leases, changes to the cache, and tasks that Nomad has lost.
func (n *Node) patrol() {
	tick := time.NewTicker(patrolEvery)
	defer tick.Stop()
	for round := 0; ; round++ {
		select {
		case <-n.ctx.Done():
			return
		case <-tick.C:
		}
		n.measureDisk()
		for _, l := range n.liveLeases() {
			l.Inspect()
			l.Measure()
		}
		n.listCache()
		n.lapseClosures()
		if round%30 == 0 {
			n.destroyOrphans()
		}
	}
}

func (n *Node) destroyOrphans() {
	n.mu.Lock()
	entries := make([]entry, 0, len(n.tasks))
	for _, e := range n.tasks {
		entries = append(entries, *e)
	}
	n.mu.Unlock()
	for _, e := range entries {
		_, err := os.Stat(e.spec.AllocDir)
		if errors.Is(err, fs.ErrNotExist) || !e.owned && time.Since(n.openedAt) > orphanAfter {
			n.log.Warn("destroying a task that no allocation owns", "task", e.spec.ID)
			if err := n.Destroy(n.ctx, e.spec.ID); err != nil {
				n.log.Error("a task could not be destroyed", "task", e.spec.ID, "error", err)
			}
		}
	}
}
