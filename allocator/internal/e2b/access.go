package e2b

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

var (
	errBadToken     = api.Errorf(api.CodeUnauthorized, "the header %s is missing, or is not this sandbox's access token", accessHeader)
	errBadSignature = api.Errorf(api.CodeUnauthorized, "the signature is not that of any sandbox that exists")
)

// access decides which sandbox a request into a sandbox may call. Such a request has no API key.
type access struct {
	native  Native
	tenants *tenants.Directory
	signer  signer
	all     *credentialList
}

// admit returns the sandbox that a request has the right to call.
func (a *access) admit(r *http.Request, id string) (credential, error) {
	if token := r.Header.Get(accessHeader); token != "" {
		p, ok := a.signer.credential(token)
		if !ok || id != "" && id != p.id {
			return credential{}, errBadToken
		}
		return p, nil
	}
	if signature, ok := envd.SignatureOf(r); ok {
		if err := signature.Check(time.Now()); err != nil {
			return credential{}, err
		}
		return a.findSigned(r.Context(), id, signature.Matches)
	}
	if r.URL.Path != "/health" {
		return credential{}, errBadToken
	}
	caller, lease, err := a.findAmong(r.Context(), a.everyTenant(), id)
	return credential{caller: caller, id: lease.ID}, err // Without a token, nothing is resumed.
}

// everyTenant returns a caller for each tenant. A request without a token, which is one for a signed URL
// or a public port, may be for a sandbox of any of them.
func (a *access) everyTenant() (callers []tenants.Caller) {
	for _, name := range a.tenants.Names() {
		callers = append(callers, tenants.Caller{Tenant: name})
	}
	return callers
}

// findAmong returns a sandbox of one of callers, or envd.ErrGone.
func (a *access) findAmong(ctx context.Context, callers []tenants.Caller, id string) (tenants.Caller, api.Lease, error) {
	for _, caller := range callers {
		if lease, err := find(ctx, a.native.Client(caller), id); api.CodeOf(err) != api.CodeNotFound {
			return caller, lease, err
		}
	}
	return tenants.Caller{}, api.Lease{}, envd.ErrGone
}

// findSigned returns the sandbox whose access token matches. id is empty if the URL names none.
func (a *access) findSigned(ctx context.Context, id string, matches func(accessToken string) bool) (credential, error) {
	if id != "" {
		caller, lease, err := a.findAmong(ctx, a.everyTenant(), id)
		if err != nil {
			return credential{}, err
		}
		if p, ok := a.matching([]credential{credentialOf(caller, lease)}, matches); ok {
			return p, nil
		}
		return credential{}, errBadSignature
	}
	arrived := time.Now()
	for known := a.all.last.Load(); ; {
		if known != nil {
			if p, ok := a.matching(known.credentials, matches); ok {
				return p, nil
			}
			if known.began.After(arrived) && known.err != nil {
				return credential{}, known.err
			} else if known.began.After(arrived) {
				return credential{}, errBadSignature
			}
		}
		known = a.all.after(ctx, arrived)
		if known == nil {
			return credential{}, ctx.Err()
		}
	}
}

// matching tries the access token that each credential gives for each API token of its tenant.
func (a *access) matching(all []credential, matches func(accessToken string) bool) (credential, bool) {
	callers := map[string][]tenants.Caller{}
	for _, p := range all {
		tenant := p.caller.Tenant
		if callers[tenant] == nil {
			callers[tenant] = a.tenants.Callers(tenant)
		}
		for _, p.caller = range callers[tenant] {
			if matches(a.signer.accessToken(p)) {
				return p, true
			}
		}
	}
	return credential{}, false
}

// listingGap keeps strangers with wrong signatures from making Consul list the leases without end.
const listingGap = 250 * time.Millisecond

// credentialList caches the credentials of all sandboxes. A signed URL that names no sandbox is tried against each.
type credentialList struct {
	// list takes no context, since the callers that wait together share its result.
	list func() ([]credential, error)
	// turn is held while list runs.
	turn chan struct{}
	last atomic.Pointer[listing]
}

type listing struct {
	began, ended time.Time
	credentials  []credential
	err          error
}

func newCredentialList(list func() ([]credential, error)) *credentialList {
	return &credentialList{list: list, turn: make(chan struct{}, 1)}
}

// after returns a listing that began after a moment, or nil once ctx is done.
func (l *credentialList) after(ctx context.Context, moment time.Time) *listing {
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
		return nil
	}
	last := l.last.Load()
	if last != nil && last.began.After(moment) {
		return last
	}
	if last != nil && clock.Sleep(ctx, time.Until(last.ended.Add(listingGap))) != nil {
		return nil
	}
	next := &listing{began: time.Now()}
	next.credentials, next.err = l.list()
	next.ended = time.Now()
	l.last.Store(next)
	return next
}

func listCredentials(ctx context.Context, records *ledger.Ledger) (all []credential, _ error) {
	for record, err := range records.Leases.List(ctx, ledger.Range{Live: true}) {
		if err != nil {
			return all, err
		}
		if record.Lease.Labels[markLabel] == marked {
			all = append(all, credentialOf(tenants.Caller{Tenant: record.Tenant}, record.Lease))
		}
	}
	return all, nil
}
