package lease

import (
	"context"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// Renew starts the TTL again, and changes it if the request says so. A failed lease can be renewed.
// Its answer holds: it calls off a pause that the end of the TTL began, unless Consul may have recorded that.
// Then it waits to learn.
func (l *Lease) Renew(req api.RenewRequest) (api.Lease, error) {
	l.mu.Lock()
	if l.state.Pausing != nil {
		l.awaitThawLocked()
	}
	if l.expiring != nil {
		l.expiring()
	}
	l.awaitOpenLocked()
	defer l.mu.Unlock()
	if err := l.goneLocked(); err != nil {
		return api.Lease{}, err
	}
	if ttl := api.Duration(req.TTLSeconds, l.state.TTL); ttl != l.state.TTL {
		l.state.TTL = ttl
		l.saveLocked()
	}
	l.restartLocked()
	return l.viewLocked(), nil
}

// begin stops the TTL until end is called, which starts it again. A fixed TTL takes no notice.
func (l *Lease) begin() (end func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.beginLocked()
}

func (l *Lease) beginLocked() (end func(), err error) {
	if err := l.goneLocked(); err != nil {
		return nil, err
	}
	l.calls++
	return sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.calls--
		l.touchLocked()
	}), nil
}

func (l *Lease) ttlStandsLocked() bool { return l.calls > 0 && !l.FixedTTL }

// touchLocked starts the TTL again, unless it is fixed and already runs.
func (l *Lease) touchLocked() {
	if !l.FixedTTL || l.expiry == nil {
		l.restartLocked()
	}
}

// restartLocked starts the TTL again. The deadline is never stored: nobody can renew a lease while its
// driver is down, so the next driver gives it a whole TTL.
func (l *Lease) restartLocked() { l.runForLocked(l.state.TTL) }

func (l *Lease) runForLocked(left time.Duration) {
	if l.goneLocked() != nil || !l.state.Confirmed {
		return
	}
	l.state.View.ExpiresAt = time.Now().Add(left).UTC()
	l.deadline = time.Now().Add(left)
	if l.expiry == nil {
		l.expiry = time.AfterFunc(left, l.expire)
	} else {
		l.expiry.Reset(left)
	}
}

func (l *Lease) expire() {
	l.mu.Lock()
	still := l.state.Pausing != nil || l.expiring != nil || l.leaving != nil && l.leaving.closed
	due := !l.ttlStandsLocked() && !time.Now().Before(l.deadline) && l.goneLocked() == nil && !still
	if due && l.PauseAtExpiry && l.box != nil {
		ctx, cancel := context.WithCancel(l.life)
		l.expiring = cancel
		l.workers.Go(func() { l.pauseAtExpiry(ctx) })
		due = false
	}
	ended := due && l.endLocked(api.ReasonExpired, "no call came for "+l.state.TTL.String())
	l.mu.Unlock()
	if ended {
		l.host.Changed(l)
	}
}
