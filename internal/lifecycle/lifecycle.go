// Package lifecycle defines the phases of a lease and the transitions between them. It has no lock and does no I/O.
//
// The API shows four states, but a lease has seven phases. A phase is never stored: Of and OfRecord derive it from
// the fields that are. The node changes the phase of a lease that it has, and the ledger that of the lease's record
// in Consul. Apply makes each change, and refuses whatever the table of transitions does not list. The ledger checks
// with Allows the changes that a node reports.
package lifecycle

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// Phase is where a lease stands in its life.
type Phase string

const (
	// Running has a slot and a sandbox.
	Running Phase = "running"
	// Failed has a slot, but its sandbox has died. A reset revives it.
	Failed Phase = "failed"
	// Paused has no slot, at its holder's request. Only a resume places it again.
	Paused Phase = "paused"
	// Moving has no slot because Nomad stopped the one it had. Its TTL runs, and its next call places it again.
	Moving Phase = "moving"
	// MovingFailed is a failed lease whose slot Nomad stopped. It keeps its fault, and needs a slot only for a reset.
	MovingFailed Phase = "moving_failed"
	// RolledBack has lost its node. It goes on from its last checkpoint once its holder acknowledges that with a resume.
	RolledBack Phase = "rolled_back"
	// Ended is final.
	Ended Phase = "ended"
)

// Event is something that changes the phase of a lease.
type Event string

const (
	// Fail is the death of the sandbox.
	Fail Event = "fail"
	// Reset swaps the sandbox for a new one.
	Reset Event = "reset"
	// Pause is asked for by the holder, with a call or through on_expiry.
	Pause Event = "pause"
	// Move takes a lease off a slot that Nomad is stopping.
	Move Event = "move"
	// MoveFailed is Move for a lease that has no sandbox to save.
	MoveFailed Event = "move_failed"
	// RollBack is the loss of the node of a lease that has a snapshot to go on from.
	RollBack Event = "roll_back"
	// Resume places a lease on a slot again.
	Resume Event = "resume"
	// End is a release, an expiry, or a loss that the lease cannot outlive.
	End Event = "end"
)

// transitions is the whole life of a lease. Three of its entries need a reason:
//   - Pause and Move start from Failed too, because a sandbox can die after it was saved.
//   - MoveFailed starts from Running too, because a failure is not written to Consul, whose record still says running.
//   - Resume takes MovingFailed to Running, because each placement starts there. The new node fails the lease again
//     before it takes a call.
var transitions = map[Event]struct {
	from []Phase
	to   Phase
}{
	Fail:       {[]Phase{Running}, Failed},
	Reset:      {[]Phase{Running, Failed}, Running},
	Pause:      {[]Phase{Running, Failed, Moving}, Paused},
	Move:       {[]Phase{Running, Failed}, Moving},
	MoveFailed: {[]Phase{Running, Failed}, MovingFailed},
	RollBack:   {[]Phase{Running, Failed}, RolledBack},
	Resume:     {[]Phase{Paused, Moving, MovingFailed, RolledBack}, Running},
	End:        {[]Phase{Running, Failed, Paused, Moving, MovingFailed, RolledBack}, Ended},
}

// ErrTransition says that an event cannot happen in the phase that a lease is in.
var ErrTransition = errors.New("the lease's phase does not allow this")

// Allows reports whether event can happen in p.
func (p Phase) Allows(event Event) bool { return slices.Contains(transitions[event].from, p) }

// State returns the state that the API shows for p.
func (p Phase) State() api.State {
	switch p {
	case Running:
		return api.StateRunning
	case Failed, MovingFailed:
		return api.StateFailed
	case Paused, Moving, RolledBack:
		return api.StatePaused
	default:
		return api.StateEnded
	}
}

// Placed reports whether the lease has a slot on a node, which then takes its calls.
func (p Phase) Placed() bool { return p == Running || p == Failed }

// Unplaced reports whether the lease is live and has no slot. Its record in Consul is then all there is of it.
func (p Phase) Unplaced() bool { return p.Allows(Resume) }

// InTransit reports whether the lease lost its slot to Nomad, and waits for a call to place it again.
func (p Phase) InTransit() bool { return p == Moving || p == MovingFailed }

// UsesQuota reports whether the lease counts against its tenant's quota. One that the platform took off its slot
// still does, so that no other lease can keep it from coming back.
func (p Phase) UsesQuota() bool { return p != Paused && p != Ended }

// Of returns the phase of a lease as the API shows it, which is also how a node stores it.
func Of(view api.Lease) Phase {
	return OfRecord(view, view.Node != "" || view.State == api.StateRunning, false)
}

// OfRecord returns the phase of a lease's record in Consul. placed says that the record names a node, and ended that
// it has a time of ending.
func OfRecord(view api.Lease, placed, ended bool) Phase {
	switch {
	case ended || view.State == api.StateEnded:
		return Ended
	case view.State == api.StateFailed && placed:
		return Failed
	case view.State == api.StateFailed:
		return MovingFailed
	case view.State != api.StatePaused && placed:
		return Running
	case view.RolledBack != nil:
		return RolledBack
	case view.Reason == api.ReasonDrained:
		return Moving
	default:
		return Paused
	}
}

// Apply returns a lease as it is after event. If its phase does not allow the event, Apply returns it unchanged,
// with an error that wraps ErrTransition.
//
// Fail and End take a reason, and they, Move and RollBack take a detail. MoveFailed keeps those that the lease has.
// The caller sets Step before a rollback, Node after a resume, and ExpiresAt after anything but End.
func Apply(view api.Lease, event Event, reason api.Reason, detail string) (api.Lease, error) {
	from, to := Of(view), transitions[event].to
	if !from.Allows(event) {
		return view, fmt.Errorf("%w: lease %s is %s, and the event is %s", ErrTransition, view.ID, from, event)
	}
	switch event {
	case Fail:
		setCause(&view, reason, reason.Fault(), detail)
		view.Fault = view.Verdict().Fault() // the guest is not blamed in an episode that the platform disturbed
	case Reset, Pause, Resume:
		setCause(&view, "", "", "")
		view.RolledBack = nil
	case Move:
		setCause(&view, api.ReasonDrained, "", detail)
	case MoveFailed:
	case RollBack:
		setCause(&view, api.ReasonNodeLost, api.ReasonNodeLost.Fault(), detail)
		view.RolledBack = &api.Rollback{Step: view.Step}
	case End:
		setEnd(&view, from, reason, detail)
	}
	view.State = to.State()
	if to.Unplaced() {
		view.Node, view.Standby = "", false
	}
	return view, nil
}

func setEnd(view *api.Lease, from Phase, reason api.Reason, detail string) {
	view.ExpiresAt = time.Now().UTC()
	switch {
	case from.State() == api.StateFailed:
		// A failed lease keeps its fault, since a harness may release a lease before its trainer looks.
		setCause(view, reason, view.Verdict().Fault(), fmt.Sprintf("its sandbox had failed (%s: %s)", view.Reason, view.Detail))
	case from == RolledBack && reason != api.ReasonReleased:
		// A rollback that was never acknowledged keeps its cause, which is the platform's.
	default:
		setCause(view, reason, reason.Fault(), detail)
	}
}

func setCause(view *api.Lease, reason api.Reason, fault api.Fault, detail string) {
	view.Reason, view.Fault, view.Detail = reason, fault, detail
}
