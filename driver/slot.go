package driver

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/tasklog"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// slot is a task that reserves room for one sandbox of a pool. It has no process of its own: its
// sandbox belongs to its lease, and the one that waits for its next lease belongs to the stock.
//
//	free ── take ──► held ── let ──► leased ── vacate ──► free
//	held ── vacate ──► free
//	any ── Stop ──► closed ── its lease has moved or ended ──► stopped
type slot struct {
	node  *Node
	spec  TaskSpec
	index int
	// base is the origin of the slot's sandboxes, less their template.
	base    instance.Origin
	network *egress.Pool
	// stopped is closed under the node's mutex.
	stopped chan struct{}
	// retired is closed once a stopped slot has been cleaned up after.
	retired chan struct{}
	// hurried ends when the slot can wait for its lease no longer.
	hurried context.Context
	hurry   context.CancelFunc
	// grace is set once, under the node's mutex, and closes the slot to new leases.
	grace *time.Duration

	// Guarded by the node's mutex. At most one is set.
	hold  *hold
	lease *lease.Lease
	// complaint is the last reason given for not being warm, so that it is given once.
	complaint string

	logMu    sync.Mutex
	log      *tasklog.Log // nil until it has been opened
	detached bool
}

func (n *Node) startSlot(ctx context.Context, spec TaskSpec) (*slot, error) {
	if n.cfg.Listen == "" {
		return nil, errors.New("pool: this node runs no pools, since its plugin's config has no listen address")
	}
	n.claiming.Lock()
	defer n.claiming.Unlock()
	if err := n.claim(ctx, spec); err != nil {
		return nil, err
	}
	record := taskRecord{Spec: spec}
	if err := n.saveTask(record); err != nil {
		return nil, errors.Join(err, n.unclaim(ctx, spec.Config.Pool))
	}
	s, err := n.newSlot(record)
	if err != nil {
		return nil, errors.Join(err, n.forgetTask(spec.ID), n.unclaim(ctx, spec.Config.Pool))
	}
	s.announce("Offering a slot of pool %s", spec.Config.Pool)
	n.resolve(ctx, spec.template())
	return s, nil
}

// newSlot refuses a task whose log or egress cannot be set up.
func (n *Node) newSlot(r taskRecord) (*slot, error) {
	log, err := tasklog.Open(r.Spec.AllocDir, r.Spec.Name, "stdout")
	if err != nil {
		return nil, err
	}
	network, err := n.newNetwork(r.Spec)
	if err != nil {
		return nil, errors.Join(err, log.Close())
	}
	// `nomad alloc logs` follows both streams, and fails on one that has no file.
	if stderr, err := tasklog.Open(r.Spec.AllocDir, r.Spec.Name, "stderr"); err == nil {
		_ = stderr.Close() // nothing was written
	}
	return n.addSlot(r, network, log), nil
}

// loadSlot takes over a slot of an earlier driver. It may have a lease, which must not be lost for a
// file that cannot be read just now, so its log and its ca_file are opened when they are needed.
func (n *Node) loadSlot(r taskRecord) (*slot, error) {
	network, err := n.resumeNetwork(r.Spec)
	if err != nil {
		return nil, err
	}
	return n.addSlot(r, network, nil), nil
}

func (n *Node) addSlot(r taskRecord, network *egress.Pool, log *tasklog.Log) *slot {
	s := &slot{node: n, spec: r.Spec, base: r.Spec.origin(""), stopped: make(chan struct{}), retired: make(chan struct{}), grace: r.Grace}
	s.network, s.log = network, log
	s.hurried, s.hurry = context.WithCancel(n.ctx)
	s.index, _ = strconv.Atoi(r.Spec.Env["NOMAD_ALLOC_INDEX"]) // it only breaks ties
	if r.Exit != nil {
		close(s.stopped)
		close(s.retired)
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.slots[r.Spec.ID] = s
	n.changedLocked()
	return s
}

func (s *slot) running() bool {
	select {
	case <-s.stopped:
		return false
	default:
		return true
	}
}

// openLocked says whether the slot is on offer.
func (s *slot) openLocked() bool { return s.running() && s.grace == nil }

func (s *slot) freeLocked() bool { return s.hold == nil && s.lease == nil && s.openLocked() }

func (s *slot) takeLocked(h *hold) { s.hold, s.lease = h, nil }

func (s *slot) letLocked(l *lease.Lease) { s.hold, s.lease = nil, l }

func (s *slot) vacateLocked() { s.hold, s.lease = nil, nil }

func (s *slot) origin(digest string) instance.Origin {
	origin := s.base
	origin.Template = digest
	return origin
}

// idleOriginLocked is what the slot keeps warm, if its template is known.
func (s *slot) idleOriginLocked() (instance.Origin, bool) {
	digest, known := s.node.digests[s.spec.template()]
	return s.origin(digest), known
}

func (s *slot) Wait(ctx context.Context) (Exit, error) {
	select {
	case <-s.stopped:
		return Exit{}, nil
	case <-ctx.Done():
		return Exit{}, ctx.Err()
	}
}

func (s *slot) Signal(context.Context, syscall.Signal) error {
	return errors.New("a slot has no command to signal; the processes in it belong to its lease")
}

func (s *slot) tenant() *lease.Lease {
	s.node.mu.Lock()
	defer s.node.mu.Unlock()
	return s.lease
}

func (s *slot) Usage() sandbox.Usage {
	if l := s.tenant(); l != nil {
		if b := l.Instance(); b != nil {
			return b.Gauge().Usage
		}
	}
	return sandbox.Usage{}
}

// Exec runs in the lease's sandbox. A free slot lends a sandbox that is thrown away afterwards.
func (s *slot) Exec(ctx context.Context, session Session) (exit Exit, err error) {
	if l := s.tenant(); l != nil {
		err = l.Do(ctx, func(b *instance.Instance, agent *guest.Client) (err error) {
			exit, err = session.run(ctx, b, agent, api.Program{Env: l.Env})
			return err
		})
		return exit, err
	}
	n := s.node
	n.mu.Lock()
	origin, known := s.idleOriginLocked()
	n.mu.Unlock()
	if !known {
		return Exit{}, fmt.Errorf("template %q does not exist yet", s.spec.Config.Template)
	}
	b, err := n.stock.Take(ctx, origin, s.spec.CPUMHz)
	if err != nil {
		return Exit{}, err
	}
	defer n.connect(b, s.network, s.spec)()
	exit, err = session.runIn(ctx, b, api.Program{Env: s.spec.leaseEnv()})
	return exit, errors.Join(err, b.Kill(context.WithoutCancel(ctx)))
}

func (s *slot) Detach() {
	s.hurry()
	s.node.closeNetwork(s.network)
	s.logMu.Lock()
	defer s.logMu.Unlock()
	s.detached = true
	if s.log != nil {
		_ = s.log.Close() // every line was written when it was made
	}
}

// note adds a line to the slot's log.
func (s *slot) note(format string, args ...any) {
	s.logMu.Lock()
	defer s.logMu.Unlock()
	if s.log == nil && !s.detached {
		s.log, _ = tasklog.Open(s.spec.AllocDir, s.spec.Name, "stdout") // the next line tries again
	}
	if s.log == nil {
		return
	}
	line := fmt.Sprintf(format, args...)
	_, _ = fmt.Fprintln(s.log, time.Now().UTC().Format("2006-01-02T15:04:05.000Z"), line) // no lease depends on the log
}

// announce adds a line to the slot's log, and an event to its task.
func (s *slot) announce(format string, args ...any) {
	s.note(format, args...)
	s.node.events.emit(s.spec, format, args...)
}

func (s *slot) complainLocked(why string) {
	if why != s.complaint && why != "" {
		s.announce("The slot is not warm: %s", why)
	}
	s.complaint = why
}
