package driver

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

const (
	identityVersion = 1
	// adoptAtOnce keeps one guest that is slow to answer from holding up the others' recovery.
	adoptAtOnce = 32
)

// errSetUp marks a task whose record is sound, whatever other file it was that could not be read.
var errSetUp = errors.New("a task cannot be taken over")

// identify returns the id under which Consul knows this node. Nomad's own id is not at hand before
// the first task, and would outlive a wiped state directory, which leases do not.
func identify(path string) (string, error) {
	var identity identity
	err := statefile.Read(path, identityVersion, &identity)
	if err != nil && !statefile.Lost(err) { // a new id would disown every lease
		return "", err
	}
	if err != nil || identity.ID == "" {
		identity.ID = strings.ToLower(rand.Text()[:16])
		err = statefile.WriteDurably(path, identityVersion, identity)
	}
	return identity.ID, err
}

// recover takes over the tasks and leases of an earlier driver, and kills every other sandbox.
func (n *Node) recover() error {
	defer n.beatMeanwhile()()
	var mu sync.Mutex
	var leases []*lease.Lease
	err := n.loadEach("tasks", n.loadTask)
	if err == nil {
		err = n.loadEach("leases", func(id string) error {
			l, err := lease.Load(n.ctx, n.host, id)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				leases = append(leases, l)
			}
			return err
		})
	}

	// Of two stays of one lease, the later must have the last word.
	slices.SortFunc(leases, func(a, b *lease.Lease) int { return cmp.Compare(a.Epoch, b.Epoch) })
	n.mu.Lock()
	keep := map[string]bool{}
	for _, l := range leases {
		n.readmitLocked(l)
		if b := l.Instance(); b != nil {
			keep[b.ID] = true
		}
	}
	for _, e := range n.tasks {
		if j, ok := e.task.(*job); ok && j.box != nil {
			keep[j.box.ID] = true
		}
	}
	n.mu.Unlock()
	if err != nil {
		return err
	}
	if err := n.stock.Sweep(n.ctx, keep); err != nil {
		n.log.Error("sandboxes of an earlier driver could not be removed", "error", err)
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	n.open = true
	n.resumeStopsLocked()
	n.changedLocked()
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
func (n *Node) detach() error {
	n.workers.Wait()
	n.mu.Lock()
	var all []interface{ Detach() }
	for _, t := range n.leases {
		all = append(all, t.lease)
	}
	for _, e := range n.tasks {
		all = append(all, e.task)
	}
	n.mu.Unlock()
	for _, each := range all {
		each.Detach()
	}
	return nil
}
