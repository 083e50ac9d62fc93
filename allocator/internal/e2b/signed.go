package e2b

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// censusGap keeps strangers with wrong signatures from making Consul list the leases without end.
const censusGap = 250 * time.Millisecond

var errBadSignature = api.Errorf(api.CodeUnauthorized, "the signature is not that of any sandbox that exists")

// census is the passes of all sandboxes. A signed URL that names no sandbox is tried against each.
type census struct {
	// turn is held while a count is taken.
	turn chan struct{}
	last atomic.Pointer[count]
}

type count struct {
	began, ended time.Time
	passes       []pass
	err          error
}

// signatory returns the sandbox whose access token matches. id is empty if the URL names none.
func (f *Front) signatory(ctx context.Context, id string, matches func(accessToken string) bool) (pass, error) {
	if id != "" {
		caller, lease, err := f.findAmong(ctx, f.everyTenant(), id)
		if err != nil {
			return pass{}, err
		}
		if p, ok := f.matching([]pass{passOf(caller, lease)}, matches); ok {
			return p, nil
		}
		return pass{}, errBadSignature
	}
	arrived := time.Now()
	for known := f.census.last.Load(); ; {
		if known != nil {
			if p, ok := f.matching(known.passes, matches); ok {
				return p, nil
			}
			if known.began.After(arrived) && known.err != nil {
				return pass{}, known.err
			} else if known.began.After(arrived) {
				return pass{}, errBadSignature
			}
		}
		if known = f.countAfter(ctx, arrived); known == nil {
			return pass{}, ctx.Err()
		}
	}
}

// matching tries each of passes as it would have been given to each of its tenant's tokens.
func (f *Front) matching(passes []pass, matches func(accessToken string) bool) (pass, bool) {
	callers := map[string][]tenants.Caller{}
	for _, p := range passes {
		tenant := p.caller.Tenant
		if callers[tenant] == nil {
			callers[tenant] = f.config.Tenants.Callers(tenant)
		}
		for _, p.caller = range callers[tenant] {
			if matches(f.signer.accessToken(p)) {
				return p, true
			}
		}
	}
	return pass{}, false
}

// countAfter returns a count that began after a moment, or nil once ctx is done. Callers that wait together share one.
func (f *Front) countAfter(ctx context.Context, moment time.Time) *count {
	select {
	case f.census.turn <- struct{}{}:
		defer func() { <-f.census.turn }()
	case <-ctx.Done():
		return nil
	}
	last := f.census.last.Load()
	if last != nil && last.began.After(moment) {
		return last
	}
	if last != nil && clock.Sleep(ctx, time.Until(last.ended.Add(censusGap))) != nil {
		return nil
	}
	next := &count{began: time.Now()}
	// Others wait for this count, so it does not end with the caller's request.
	for record, err := range f.config.Ledger.Leases.List(f.life, ledger.Range{Live: true}) {
		if next.err = err; record.Lease.Labels[markLabel] == marked {
			next.passes = append(next.passes, passOf(tenants.Caller{Tenant: record.Tenant}, record.Lease))
		}
	}
	next.ended = time.Now()
	f.census.last.Store(next)
	return next
}
