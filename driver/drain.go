package driver

import (
	"context"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// overtime is how long after the grace period a save that is under way may take. Nomad leaves it to
// the driver to keep time, and a late slot does less harm than a lost lease.
const overtime = 30 * time.Second

// Stop closes the slot, moves its lease within grace, and returns when the slot has stopped. A repeat
// waits for the first, unless it has no grace. The work goes on if ctx ends, and under the next driver.
func (s *slot) Stop(ctx context.Context, _ syscall.Signal, grace time.Duration) error {
	n := s.node
	n.mu.Lock()
	if grace <= 0 {
		s.hurry()
	}
	if s.openLocked() {
		s.grace = &grace
		if s.hold != nil {
			s.hold.abandon(api.Errorf(api.CodeNoCapacity, "Nomad stopped a slot of pool %s", s.spec.Config.Pool))
		}
		n.changedLocked()
		n.spawnLocked(s.retire)
	}
	n.mu.Unlock()
	select {
	case <-s.retired:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-n.ctx.Done():
		return errStopping
	}
}

var errStopping = api.Errorf(api.CodeUnavailable, "the node's driver is stopping")

// resumeStopsLocked takes up the stops that an earlier driver died in. Each gets its whole grace again.
func (n *Node) resumeStopsLocked() {
	for _, s := range n.slots {
		if s.running() && !s.openLocked() {
			n.spawnLocked(s.retire)
		}
	}
}

// retire takes a slot from closed to stopped, unless the driver stops first.
func (s *slot) retire() {
	n := s.node
	if s.moveLease(); n.ctx.Err() != nil {
		return
	}
	defer close(s.retired)
	n.mu.Lock()
	close(s.stopped)
	n.changedLocked()
	n.mu.Unlock()

	n.closeNetwork(s.network)
	if err := n.saveTask(taskRecord{Spec: s.spec, Exit: &Exit{}}); err != nil {
		n.log.Error("a slot's end was not recorded", "task", s.spec.ID, "error", err)
	}
	n.claiming.Lock()
	defer n.claiming.Unlock()
	if err := n.unclaim(n.ctx, s.spec.Config.Pool); err != nil {
		n.log.Warn("a pool's name is still claimed by this node", "error", err)
	}
}

func (s *slot) moveLease() {
	n, l := s.node, s.tenant()
	if l == nil {
		return
	}
	why := "gave it no time to move"
	if s.hurried.Err() == nil {
		if err := n.saveTask(taskRecord{Spec: s.spec, Grace: s.grace}); err != nil {
			n.log.Error("a slot's stop would not outlast the driver", "task", s.spec.ID, "error", err)
		}
		s.announce("Moving lease %s within %v", l.ID, *s.grace)
		select {
		case <-l.Move(*s.grace):
		case <-s.hurried.Done():
		case <-time.After(*s.grace + overtime):
			why = "it was not saved within the job's kill_timeout"
		}
	}
	if n.ctx.Err() != nil {
		return
	}
	if l.Evict(why); l.Over() {
		l.Wait()
	}
	if view := l.View(); view.State == api.StateEnded && view.Reason == api.ReasonDrained {
		s.announce("Lease %s was not moved: %q", l.ID, view.Detail)
	}
}
