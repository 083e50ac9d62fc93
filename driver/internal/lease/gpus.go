package lease

import (
	"context"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/metrics"
)

// takeNext returns the sandbox that a reset swaps in. A GPU has one sandbox at a time, so there the old
// one goes first, and the lease fails if no other can be made. The caller holds l.swapping.
func (l *Lease) takeNext(ctx context.Context, origin instance.Origin) (*instance.Instance, error) {
	old := l.Box()
	if old == nil || !origin.HasGPUs() {
		order := l.host.Stock.Claim(origin)
		l.host.Metrics.Took(metrics.ForReset, order.Ready())
		return order.Wait(ctx, l.Weight)
	}
	l.host.Metrics.Took(metrics.ForReset, false)
	l.Measure()                              // its counters go with it
	_ = old.Kill(context.WithoutCancel(ctx)) // the stock, which will kill it too, reports a failure
	next, err := l.host.Stock.Take(ctx, origin, l.Weight)
	if err == nil {
		return next, nil
	}
	l.mu.Lock()
	stranded := l.goneLocked() == nil && l.box == old
	if stranded {
		l.failLocked(&instance.Failure{Reason: api.ReasonRuntimeCrashed, Detail: "a reset ended the sandbox and made no other: " + err.Error()})
	}
	l.mu.Unlock()
	if stranded {
		l.host.Changed(l)
	}
	return nil, err
}
