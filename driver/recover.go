package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

// adoptAtOnce keeps one guest that is slow to answer from holding up the others' recovery.
const adoptAtOnce = 32

// errSetUp marks a task whose record is sound, whatever other file it was that could not be read.
var errSetUp = errors.New("a task cannot be taken over")

// identify returns the id under which Consul knows this node. Nomad's own id is not at hand before
// the first task, and would outlive a wiped state directory, which leases do not.
func identify(path string) (string, error) {
	id, err := statefile.ReadID(path)
	if err != nil && !statefile.Lost(err) { // a new id would disown every lease
		return "", err
	}
	if err != nil || id == "" {
		return statefile.WriteNewID(path)
	}
	return id, nil
}

// recover takes over the tasks and leases of an earlier driver, and kills every other sandbox.
func (n *Node) recover() error {
	ctx := n.workers.Ctx
	if n.cfg.Listen != "" {
		defer n.presence.KeepAlive(ctx)()
	}
	if err := n.loadEach("tasks", n.loadTask); err != nil {
		return err
	}
	var mu sync.Mutex
	var leases []*lease.Lease
	err := n.loadEach("leases", func(id string) error {
		l, err := lease.Load(ctx, n.leaseHost, id)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			leases = append(leases, l)
		}
		return err
	})
	n.holds.Restore(leases) // also after an error, so that Close lets go of them
	if err != nil {
		return err
	}

	keep := map[string]bool{}
	for _, l := range leases {
		if inst := l.Instance(); inst != nil {
			keep[inst.ID] = true
		}
	}
	for _, e := range n.tasks.all() {
		if j, ok := e.task.(*job); ok && j.instance != nil {
			keep[j.instance.ID] = true
		}
	}
	if err := n.spares.Sweep(ctx, keep); err != nil {
		n.log.Error("sandboxes of an earlier driver could not be removed", "error", err)
	}
	n.slots.SetActive(true)
	for _, e := range n.tasks.all() {
		if slot, ok := e.task.(*slotTask); ok {
			n.workers.Go(slot.run)
		}
	}
	return nil
}

func (n *Node) loadTask(name string) (err error) {
	var r taskRecord
	if err := statefile.Read(filepath.Join(n.dir("tasks"), name), taskVersion, &r); err != nil {
		return err
	}
	if _, err := os.Stat(r.Spec.AllocDir); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the task's allocation has gone: %w", err)
	}
	var task ownTask
	if r.Spec.Config.Pool == "" {
		task = n.taskHost.loadJob(r)
	} else if task, err = n.taskHost.loadSlot(r); err != nil {
		return fmt.Errorf("%w: %s: %w", errSetUp, r.Spec.ID, err)
	}
	n.tasks.add(taskEntry{task: task, spec: r.Spec})
	return nil
}

// loadEach calls load for each entry of a state directory, and removes those that a crash has left
// damaged or half made. Any other error stops the driver and loses nothing: sandboxes run on, and the
// plugin soon opens the node again.
func (n *Node) loadEach(dir string, load func(name string) error) error {
	entries, err := os.ReadDir(n.dir(dir))
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(adoptAtOnce)
	for _, entry := range entries {
		group.Go(func() error {
			path := filepath.Join(n.dir(dir), entry.Name())
			if strings.HasSuffix(path, ".tmp") {
				return os.RemoveAll(path)
			}
			switch err := load(entry.Name()); {
			case err == nil:
				return nil
			case errors.Is(err, statefile.ErrNewer):
				return fmt.Errorf("%w; run that release, or drain the node and empty state_dir", err)
			case statefile.Lost(err) && !errors.Is(err, errSetUp):
				n.log.Warn("dropping a record that is of no more use", "name", entry.Name(), "error", err)
				return os.RemoveAll(path)
			default:
				return fmt.Errorf("%w; mend that, or remove %s to give up what it describes", err, path)
			}
		})
	}
	return group.Wait()
}

// detach lets go of all that recover would take over.
func (n *Node) detach() {
	n.workers.Wait()
	for _, l := range n.leases.All() {
		l.Detach()
	}
	for _, e := range n.tasks.all() {
		e.task.Detach()
	}
}
