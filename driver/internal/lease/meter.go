package lease

import (
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/internal/usage"
)

func readingOf(b *instance.Instance) meter.Reading {
	if b == nil {
		return meter.Reading{}
	}
	gauge := b.Gauge()
	return meter.Reading{Sandbox: b.ID, CPU: gauge.CPU(), Slept: gauge.Slept, MemoryBytes: gauge.MemoryBytes, Asleep: gauge.Asleep}
}

func (l *Lease) subjectLocked() usage.Subject {
	return usage.Subject{Tenant: l.Tenant, Pool: l.state.View.Pool, Lease: l.ID, Epoch: l.Epoch, Labels: l.state.View.Labels}
}

// openAccountLocked begins to count, for a lease that has just been confirmed.
func (l *Lease) openAccountLocked() {
	first := l.handedOver // since the node's mutex is held, and a group has many leases
	if l.box == nil || l.box.ID != first.Sandbox {
		first = readingOf(l.box)
	}
	if l.account = l.host.Meter.Begin(l.subjectLocked(), l.Epoch == 1 && !l.Build, first); l.overLocked() {
		l.account.End(first)
	}
}

// resumeAccountLocked goes on counting for an earlier driver's lease, whose sandbox is b if it still has one.
func (l *Lease) resumeAccountLocked(b *instance.Instance) {
	if b != nil && b.Err() != nil { // nobody knows when it died
		b = nil
	}
	if l.state.Confirmed {
		l.account = l.host.Meter.Resume(l.subjectLocked(), readingOf(b))
	}
}

// meterChangeLocked closes the books on a sandbox that the lease has just let go of, and on the stay if that is over.
func (l *Lease) meterChangeLocked(old, next *instance.Instance) {
	if l.overLocked() {
		l.used = new(l.account.End(readingOf(old)))
	} else {
		l.account.Swap(readingOf(old), readingOf(next))
	}
}

// Measure brings the lease's usage up to date. It holds up no call, and wakes no sandbox.
func (l *Lease) Measure() {
	l.mu.Lock()
	account, b := l.account, l.box
	l.mu.Unlock()
	account.Sample(readingOf(b))
}
