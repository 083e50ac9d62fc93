// Package slots keeps the table of a node's slots: which are free, which lease each has, and which are about to
// stop. From the table it derives what the node offers to allocators and which spares it wants ready.
//
// A slot is a Nomad task that reserves room for one sandbox of a pool. It has no process of its own: its
// sandbox belongs to its lease, and the sandbox that waits for its next lease belongs to package spares.
package slots

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Log is the log of a slot's task. It writes to disk, so the table never calls it with its mutex held.
type Log interface {
	Note(format string, args ...any)
	// Announce also shows the line among the task's events in Nomad.
	Announce(format string, args ...any)
}

// Job names the Nomad job that a slot belongs to.
type Job struct{ Namespace, ID string }

// Template is a name among one tenant's templates.
type Template struct{ Tenant, Name string }

// Spec is the part of a slot that never changes.
type Spec struct {
	TaskID, AllocID, NodeName string
	Job                       Job
	// Index is the number of the slot's allocation within its job.
	Index int
	// Pool describes the slot's pool to allocators. Its counts are zero.
	Pool nodeapi.Pool
	// Base is the origin of the slot's sandboxes, less their template.
	Base    instance.Origin
	Weight  int
	Env     map[string]string
	Network *egress.Pool
	Log     Log
}

// Slot is one entry of a Table.
type Slot struct {
	Spec
	closed  chan time.Duration
	hurried context.Context
	hurry   context.CancelFunc

	// Guarded by the table's mutex.
	phases
	// complaint is the last reason that was announced for not being warm.
	complaint string
}

// Template is the one that the slot keeps warm while it is free.
func (s Spec) Template() Template { return Template{s.Pool.Tenant, s.Pool.Template} }

func (s *Slot) origin(digest string) instance.Origin {
	origin := s.Base
	origin.Template = digest
	return origin
}

// Allow returns the egress list of a lease of req on the slot, or says why the slot refuses it. A new lease that
// asks for more than the pool has is refused. One that comes back gets what is left of its list, since it was granted.
func (s *Slot) Allow(req nodeapi.HoldRequest) ([]string, error) {
	asked := req.Request
	if s.Base.HasGPUs() && (req.Start != nil || req.Resume != nil || asked.Checkpoint || asked.OnExpiry == api.OnExpiryPause) {
		return nil, instance.ErrUnsaveable
	}
	if asked.Egress != nil && req.Leases[0].Epoch > 1 {
		return lease.Intersect(asked.Egress.Allow, s.Network.Ceiling().Strings()), nil
	}
	return lease.Narrow(s.Network, asked.Egress)
}

// Spares is the part of a spares.Pool that a Table uses.
type Spares interface {
	Claim(instance.Origin) *spares.Claim
	Ready() map[instance.Origin]int
	Want(spares.Demand)
}

// Config connects a Table to the rest of the node. The table calls all of it with its mutex held, so none of it may block.
type Config struct {
	Spares Spares
	// ResetSpares is how many spares the node may keep beyond one for each free slot.
	ResetSpares int
	// Describe returns the fields of the node's status that do not depend on its slots.
	Describe func() nodeapi.Status
	// CanRun reports whether the node can take a new lease that uses a runtime.
	CanRun func(runtime string) bool
	// ShortOfDisk reports whether a sandbox with a disk of that size could fill the node's.
	ShortOfDisk func(diskMB int) bool
	// Unleased is given the count of slots whose time goes to no lease's account.
	Unleased func(map[meter.Pool]int)
	// Changed is called when Status may have a new answer.
	Changed func()
}

// Table is safe for concurrent use.
type Table struct {
	cfg Config

	mu    sync.Mutex
	slots map[string]*Slot // by TaskID
	// digests says what the names of the slots' templates point at.
	digests  map[Template]string
	closures []closure
	active   bool
	seq      int64
}

// New returns an empty table that is not active.
func New(cfg Config) *Table {
	return &Table{cfg: cfg, slots: map[string]*Slot{}, digests: map[Template]string{}}
}

// SetActive says whether the table asks for spares and meters its slots. It must not while the node recovers or closes.
func (t *Table) SetActive(active bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.active = active
	t.changedLocked()
}

// Add enters a slot that is free and open.
func (t *Table) Add(spec Spec) *Slot {
	s := &Slot{Spec: spec, closed: make(chan time.Duration, 1)}
	s.hurried, s.hurry = context.WithCancel(context.Background())
	t.mu.Lock()
	defer t.mu.Unlock()
	t.slots[spec.TaskID] = s
	t.changedLocked()
	return s
}

// Remove forgets a slot that has stopped.
func (t *Table) Remove(taskID string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.slots, taskID)
}

func (t *Table) get(taskID string) *Slot {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.slots[taskID]
}

// Running returns the slots that have not stopped.
func (t *Table) Running() (running []*Slot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.slots {
		if s.service != stopped {
			running = append(running, s)
		}
	}
	return running
}

// Network returns the egress of a slot, or nil if the slot has stopped.
func (t *Table) Network(taskID string) *egress.Pool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := t.slots[taskID]; s != nil && s.service != stopped {
		return s.Network
	}
	return nil
}

// Lease returns the slot's lease, or nil.
func (t *Table) Lease(s *Slot) *lease.Lease {
	t.mu.Lock()
	defer t.mu.Unlock()
	return s.lease
}

// IdleOrigin returns what the slot keeps warm, if its template's digest is known.
func (t *Table) IdleOrigin(s *Slot) (origin instance.Origin, known bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.idleOriginLocked(s)
}

func (t *Table) idleOriginLocked(s *Slot) (origin instance.Origin, known bool) {
	digest, known := t.digests[s.Template()]
	return s.origin(digest), known
}

// Templates returns the names that slots keep warm, and forgets the digests of all others.
func (t *Table) Templates() map[Template]bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	names := map[Template]bool{}
	for _, s := range t.slots {
		names[s.Template()] = true
	}
	for name := range t.digests {
		if !names[name] {
			delete(t.digests, name)
		}
	}
	return names
}

// SetDigest records what a template's name points at. An empty digest says that there is no such template.
func (t *Table) SetDigest(name Template, digest string) {
	if digest == "" {
		why := fmt.Sprintf("there is no template named %q in tenant %q", name.Name, name.Tenant)
		t.complain(why, func(s *Slot) bool { return s.Template() == name })
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch digest {
	case t.digests[name]:
		return
	case "":
		delete(t.digests, name)
	default:
		t.digests[name] = digest
	}
	t.changedLocked()
}

// SpareFailed tells the free slots that keep origin warm why they are not.
func (t *Table) SpareFailed(origin instance.Origin, err error) {
	t.complain(err.Error(), func(s *Slot) bool {
		idle, _ := t.idleOriginLocked(s)
		return idle == origin && s.available()
	})
}

// complain announces why slots are not warm, unless that is what they last announced. It calls affected with the mutex held.
func (t *Table) complain(why string, affected func(*Slot) bool) {
	var logs []Log
	t.mu.Lock()
	for _, s := range t.slots {
		if s.complaint != why && affected(s) {
			s.complaint = why
			logs = append(logs, s.Log)
		}
	}
	t.mu.Unlock()
	for _, log := range logs {
		log.Announce("The slot is not warm: %s", why)
	}
}
