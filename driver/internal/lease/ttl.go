package lease

import (
	"cmp"
	"sync"
	"time"
)

// ttl is the timer that ends an unused lease. It stands still during calls and starts again after each, unless
// it is fixed. Its deadline is never stored: nobody can renew a lease while its driver is down, so the next
// driver gives it a whole TTL. It takes no other lock.
type ttl struct {
	fixed bool
	// alarm is called, with no lock held, when the TTL may have run out. It must ask due.
	alarm func()

	mu       sync.Mutex
	length   time.Duration
	deadline time.Time
	timer    *time.Timer // nil until start
	calls    int
	// suspended is set while a move keeps renewals out.
	suspended, stopped bool
}

// start lets the TTL run for the first time: for left, or for its whole length if left is 0.
func (t *ttl) start(left time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.stopped {
		left = cmp.Or(left, t.length)
		t.deadline = time.Now().Add(left)
		t.timer = time.AfterFunc(left, t.alarm)
	}
}

// hold counts a call until release is called.
func (t *ttl) hold() (release func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls++
	return sync.OnceFunc(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.calls--
		if !t.fixed {
			t.runForLocked(t.length)
		}
	})
}

// renew starts the TTL again with a new length. It refuses while the TTL is suspended.
func (t *ttl) renew(length time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.suspended {
		t.length = length
		t.runForLocked(length)
	}
	return !t.suspended
}

// suspend keeps the TTL from running out until resume is called, and returns what is left of it.
func (t *ttl) suspend() (left time.Duration, resume func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.suspended, left = true, t.length
	if t.fixed {
		left = max(time.Until(t.deadline), time.Millisecond)
	}
	return left, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.suspended = false
		t.runForLocked(left)
	}
}

func (t *ttl) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
	if t.timer != nil {
		t.timer.Stop()
	}
}

// due reports whether the TTL has run out.
func (t *ttl) due() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.runsLocked() && !t.suspended && !t.stopped && !time.Now().Before(t.deadline)
}

// expiresAt returns when the TTL runs out if no further call comes.
func (t *ttl) expiresAt() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.runsLocked() {
		return time.Now().Add(t.length).UTC()
	}
	return t.deadline.UTC()
}

func (t *ttl) runsLocked() bool { return t.timer != nil && (t.calls == 0 || t.fixed) }

func (t *ttl) runForLocked(left time.Duration) {
	if t.timer != nil && !t.stopped {
		t.deadline = time.Now().Add(left)
		t.timer.Reset(left)
	}
}
