package lease

import (
	"cmp"
	"context"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// pauser takes a lease off its node, in steps that the next driver can take up:
//
//  1. Freeze the gate, and save the sandbox with what the lease remembers.
//  2. Make the snapshot durable.
//  3. Note the pause on the node's disk. From here on, only Consul's answer decides what becomes of the lease.
//  4. Write the pause to Consul.
type pauser struct {
	*scope
	state       *state
	snapshots   *Snapshots
	keys        *keyLog
	connections *connectionLog
}

// departure says why a lease leaves its node.
type departure struct {
	event lifecycle.Event
	// keepSeconds, if set, is the limit that the holder gave its pause.
	keepSeconds *float64
	// A move sets these. ttlLeft is what is left of the TTL, and atWork says that the guest is stopped at its work.
	ttlLeft time.Duration
	atWork  bool
}

// pause needs turn to be an exclusive call that was admitted, and leaves it frozen. The end of ctx calls the
// pause off, unless Consul may have recorded it.
func (p *pauser) pause(ctx context.Context, turn *ticket, d departure) error {
	if err := ctx.Err(); err != nil {
		return cmp.Or(p.gate.err(), err)
	}
	turn.freeze()
	if err := p.state.amend(func(s *storedState) { s.StillSince, s.StoppedAtWork = time.Now(), d.atWork }); err != nil {
		return err
	}
	defer p.state.endStop()

	unfreeze := func() {}
	defer func() { unfreeze() }()
	saved := p.snapshots.saved()
	draft, err := p.snapshots.capture(ctx, true, func(inst *instance.Instance, dir string) error {
		unfreeze = inst.Freeze()
		if err := p.keys.flush(); err != nil {
			return err
		}
		stored, _ := p.state.read()
		return p.connections.unchangedDuring(func() error { return pack(stored, p.dir, dir) })
	})
	if err != nil {
		return err
	}
	defer draft.Close()
	if err := p.snapshots.makeDurable(ctx, draft); err != nil {
		return err
	}
	stored, _ := p.state.read()
	view := stored.View
	view.Disturbed, view.ExpiresAt = draft.Disturbed, time.Time{}
	if d.keepSeconds != nil {
		view.ExpiresAt = time.Now().Add(api.Duration(d.keepSeconds, 0)).UTC()
	}
	saved.Snapshot = draft.ID
	return p.depart(ctx, d, view, saved)
}

// pauseIdle is what a lease may ask for in place of its end at the TTL.
func (p *pauser) pauseIdle(ctx context.Context) error {
	turn, err := p.gate.admit(ctx, exclusiveCall)
	if err != nil {
		return err
	}
	defer turn.leave()
	return p.pause(ctx, turn, departure{event: lifecycle.Pause})
}

// moveFailed moves a lease that has no sandbox. It stays failed, so that its fault outlives the slot.
func (p *pauser) moveFailed(turn *ticket, ttlLeft time.Duration) error {
	turn.freeze()
	stored, _ := p.state.read()
	view, saved := stored.View, p.snapshots.saved()
	saved.Failed = &nodeapi.Failure{Reason: view.Reason, Detail: view.Detail, Disturbed: view.Disturbed}
	if err := p.snapshots.makeDurable(p.life, nil); err != nil {
		return err
	}
	return p.depart(p.life, departure{event: lifecycle.MoveFailed, ttlLeft: ttlLeft}, view, saved)
}

// depart takes steps 3 and 4. view is the lease before the event.
func (p *pauser) depart(ctx context.Context, d departure, view api.Lease, saved nodeapi.Saved) error {
	pause := pausing{Saved: saved}
	pause.Saved.Left = d.ttlLeft
	// ctx is checked under the state's mutex, where a renewal either cancels it or finds the pause noted.
	err := p.state.commit(func(s *storedState) (err error) {
		pause.View, err = lifecycle.Apply(view, d.event, "", "Nomad stopped its slot; the next call resumes it")
		s.Pausing = &pause
		return cmp.Or(ctx.Err(), err)
	})
	if err != nil {
		return err
	}
	return p.tellConsul(pause)
}

// tellConsul learns whether the lease has left. The gate is frozen meanwhile.
func (p *pauser) tellConsul(pause pausing) error {
	return p.state.settlePause(p.host.Snapshots.Pause(p.life, p.Epoch, pause.View, pause.Saved))
}

// takeUp finishes a pause that an earlier driver died in, before anybody else has the lease.
func (p *pauser) takeUp(pause pausing) {
	turn, err := p.gate.admit(p.life, exclusiveCall)
	if err != nil {
		return
	}
	turn.freeze()
	p.workers.Go(func() {
		defer turn.leave()
		if err := p.tellConsul(pause); err != nil {
			p.log.Warn("a pause was given up", "error", err)
		}
	})
}
