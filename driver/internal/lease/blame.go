package lease

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/guest"
)

var (
	errRestarting = api.Errorf(api.CodeUnavailable, "the node's driver is restarting; repeat the call")
	errReset      = api.Errorf(api.CodeConflict, "the lease was reset during the call")
)

// StartError says whose fault it is that a sandbox could not be made.
func StartError(err error) error {
	if errors.Is(err, snapshots.ErrUnusable) {
		return &api.Error{Code: api.CodeUnsatisfiable, Message: err.Error(), Fault: api.FaultPlatform}
	}
	if errors.Is(err, spares.ErrVolumes) {
		return api.Errorf(api.CodeUnsatisfiable, "%v", err)
	}
	if errors.Is(err, spares.ErrTemplate) {
		return api.Errorf(api.CodeTemplateFailed, "%v", err)
	}
	return api.Errorf(api.CodeUnavailable, "%v", err)
}

// explain turns the error of a call into b into what the caller should see. Nothing that the guest
// can bring about may come out as the platform's fault, which is what any other error becomes.
func (l *Lease) explain(b *instance.Instance, err error) error {
	if err == nil {
		return nil
	}
	err = b.Explain(err)
	if b.Err() != nil {
		l.fail(b)
		l.mu.Lock()
		defer l.mu.Unlock()
		if gone := l.goneLocked(); gone != nil {
			return gone
		}
		if l.box == nil {
			return l.state.View.Err()
		}
		return errReset
	}
	if refusal, ok := errors.AsType[*guest.Error](err); ok {
		return l.judged(l.refused(refusal))
	}
	if errors.Is(err, guest.ErrBroken) { // the channel stands, so the agent dropped this one call
		return l.judged(&api.Error{Code: api.CodeConflict, Message: "the sandbox's agent broke off the call", Fault: api.FaultGuest})
	}
	return err
}

// judged lets an error blame the guest only while nothing of ours has disturbed the episode.
func (l *Lease) judged(err *api.Error) error {
	if err.Fault != api.FaultGuest {
		return err
	}
	if codes := l.disturbedSince(time.Time{}); len(codes) > 0 {
		err.Fault = api.FaultPlatform
		err.Message += ", after the platform disturbed the episode: " + strings.Join(codes, ", ")
	}
	return err
}

func (l *Lease) refused(refusal *guest.Error) *api.Error {
	code, fault := api.CodeInvalid, api.Fault("")
	switch refusal.Kind {
	case guest.KindNotFound:
		code = api.CodeNotFound
	case guest.KindConflict:
		code = api.CodeConflict
	case guest.KindTooLarge:
		code = api.CodeTooLarge
	case guest.KindNoSpace:
		if l.host.DiskLow() {
			l.Disturb(api.DisturbedNodeOutOfDisk)
			return api.Errorf(api.CodeUnavailable, "the node is out of disk: %s", refusal.Message)
		}
		code, fault = api.CodeTooLarge, api.FaultGuest
	case guest.KindInvalid, guest.KindDenied:
	default:
		code, fault = api.CodeConflict, api.FaultGuest
	}
	return &api.Error{Code: code, Message: refusal.Message, Fault: fault}
}

// Disturb records a fault of ours that the guest could have noticed.
func (l *Lease) Disturb(code string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.goneLocked() == nil {
		l.disturbLocked(code)
	}
}

func (l *Lease) disturbLocked(code string) {
	l.disturbedAt[code] = time.Now()
	if view := &l.state.View; !slices.Contains(view.Disturbed, code) {
		view.Disturbed = append(view.Disturbed, code)
		l.host.Metrics.Disturbed(code)
		l.saveLocked()
	}
}

// Inspect brings up to date what nothing reports: that the last connection has closed, and shortages on
// the node that reach the sandbox. A sleeping guest notices none.
func (l *Lease) Inspect() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.goneLocked() != nil || l.box == nil {
		return
	}
	if l.stale {
		l.stale = l.write() != nil
	}
	if !l.connectedLocked() {
		l.noteConnectedLocked(false)
	}
	if !l.box.Asleep() {
		l.inspectLocked()
	}
}

func (l *Lease) inspectLocked() {
	if l.box == nil {
		return
	}
	l.inspectDiskLocked()
	usage := l.box.Usage()
	l.disturbIfRaisedLocked(&l.counted.NodeOOMKills, usage.NodeOOMKills, api.DisturbedNodeOutOfMemory)
	l.disturbIfRaisedLocked(&l.counted.HostKills, usage.HostKills, api.DisturbedProcessKilled)
	l.disturbIfRaisedLocked(&l.counted.NodeDiskErrors, usage.NodeDiskErrors, api.DisturbedNodeOutOfDisk)
}

func (l *Lease) disturbIfRaisedLocked(counted *int, now int, code string) {
	if now > *counted {
		*counted = now
		l.disturbLocked(code)
	}
}

func (l *Lease) inspectDiskLocked() {
	if l.host.DiskLow() {
		l.disturbLocked(api.DisturbedNodeOutOfDisk)
	}
}

// disturbedSince returns the codes that were raised at or after a moment.
func (l *Lease) disturbedSince(since time.Time) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.goneLocked() == nil {
		l.inspectLocked()
	}
	codes := []string{}
	for _, code := range l.state.View.Disturbed {
		// A code with no time was raised under an earlier driver, perhaps during this very command.
		if at, known := l.disturbedAt[code]; at.After(since) || !known && since.Before(l.loadedAt) {
			codes = append(codes, code)
		}
	}
	return codes
}
