package lease

import (
	"context"
	"errors"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
)

// Every transition of a lease on its node goes through enterLocked:
//
//	running ── the sandbox dies ─────► failed
//	running, failed ── Reset ────────► running
//	running ── Pause, TTL ───────────► paused, which on this node is final
//	running, failed ── Move ─────────► paused
//	running, failed ── End, TTL ─────► ended

// attachLocked makes b the lease's sandbox, and fails the lease when b dies.
func (l *Lease) attachLocked(b *instance.Instance) {
	gate := l.openGateLocked(b)
	l.box, l.gate, l.state.Sandbox, l.state.Origin = b, gate, b.ID, b.Origin
	if b.Origin.Snapshot != "" {
		b.ExpectTimeouts()
	}
	if l.StandbyAfter != nil {
		b.AllowStandby(*l.StandbyAfter)
	}
	l.workers.Go(func() {
		<-b.Life().Done()
		l.fail(b)
		gate.Close()
	})
}

// fail moves the lease to failed, if b is still its sandbox and has died.
func (l *Lease) fail(b *instance.Instance) {
	failure, died := errors.AsType[*instance.Failure](b.Err())
	l.mu.Lock()
	if !died || l.box != b || l.detached {
		l.mu.Unlock()
		return
	}
	l.failLocked(failure)
	l.mu.Unlock()
	l.host.Changed(l)
}

func (l *Lease) failLocked(failure *instance.Failure) {
	if failure.Disturbed != "" {
		l.disturbLocked(failure.Disturbed)
	}
	l.inspectLocked()
	l.host.Metrics.Failed(failure.Reason)
	l.enterLocked(api.StateFailed, failure.Reason, failure.Detail, nil)
}

// enterLocked moves to a state, with next as the sandbox. The record is written before the old
// sandbox is removed, so that a driver that dies in between cannot lose the cause.
func (l *Lease) enterLocked(to api.State, reason api.Reason, detail string, next *instance.Instance) {
	old, view := l.box, &l.state.View
	switch to {
	case api.StateEnded:
		*view = view.Ending(reason, detail)
	case api.StatePaused:
		view.State, view.Reason, view.Fault, view.Detail = to, reason, "", detail
	default:
		view.State, view.Reason, view.Fault, view.Detail = to, reason, reason.Fault(), detail
	}
	if to == api.StateFailed {
		view.Fault = view.Verdict().Fault()
	}
	l.over.Store(l.overLocked())
	l.spans.EndProcesses()
	l.box, l.gate, l.state.Sandbox, l.state.Connected = nil, nil, "", false
	l.meterChangeLocked(old, next)
	if next != nil {
		l.attachLocked(next)
	} else {
		l.recordStateLocked()
	}
	l.saveLocked()
	if old != nil {
		l.host.Stock.Discard(old)
	}
}

// vacateVolumes waits until a discarded sandbox can write to no volume, for the sake of the next writer.
func (l *Lease) vacateVolumes(old *instance.Instance) {
	if old != nil && old.Origin.Mounted != "" {
		_ = old.Kill(context.Background()) // the stock, which is killing it too, reports a failure
	}
}

// Release is End for the lease's holder. It does not cut in on a pause, whose record would outlive it.
func (l *Lease) Release() error {
	l.lockThawed()
	old, paused := l.box, l.state.View.State == api.StatePaused
	ended, detached := l.endLocked(api.ReasonReleased, ""), l.detached
	l.mu.Unlock()
	switch {
	case ended:
		l.vacateVolumes(old)
		l.host.Changed(l)
	case paused:
		return api.Errorf(api.CodeUnavailable, "the lease was paused meanwhile; repeat the call")
	case detached:
		return errRestarting
	}
	return nil
}

// End ends the lease and its sandbox. Only the first reason counts. A lease whose pause Consul may
// have recorded is left to find that out, since its record would outlive an end here.
func (l *Lease) End(reason api.Reason, detail string) {
	l.mu.Lock()
	ended := l.state.Pausing == nil && l.endLocked(reason, detail)
	l.mu.Unlock()
	if ended {
		l.host.Changed(l)
	}
}

func (l *Lease) endLocked(reason api.Reason, detail string) bool {
	if l.goneLocked() != nil {
		return false
	}
	l.enterLocked(api.StateEnded, reason, detail, nil)
	l.stopLocked()
	return true
}

// leaveLocked moves to paused, once Consul has recorded that.
func (l *Lease) leaveLocked(p pausing) {
	var reason api.Reason
	if l.state.View = p.View; p.Saved.Left > 0 {
		reason = api.ReasonDrained
	}
	l.enterLocked(api.StatePaused, reason, "", nil)
	l.stopLocked()
}

// Over reports whether the lease has ended, or has left this node. It takes no lock.
func (l *Lease) Over() bool { return l.over.Load() }

func (l *Lease) overLocked() bool {
	return l.state.View.State == api.StateEnded || l.state.View.State == api.StatePaused
}

// Detach lets go of the lease and leaves its sandbox running, for the next driver to Load.
func (l *Lease) Detach() {
	l.mu.Lock()
	b := l.box
	l.detached = true
	l.spans.EndProcesses()
	l.stopLocked()
	l.mu.Unlock()
	if b != nil {
		b.Detach()
	}
	l.workers.Wait()
}

// Wait returns once a lease that has ended has no command or connection left.
func (l *Lease) Wait() { l.workers.Wait() }

func (l *Lease) stopLocked() {
	l.stop()
	if l.expiry != nil {
		l.expiry.Stop()
	}
}

// goneLocked returns why the lease can take no call of any kind, or nil.
func (l *Lease) goneLocked() error {
	switch {
	case l.overLocked():
		return l.state.View.Err()
	case l.detached:
		return errRestarting
	default:
		return nil
	}
}
