package core

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Templates returns the catalog from which this allocator's leases take their templates.
func (a *Allocator) Templates() *templates.Catalog { return a.templates }

// cluster is an Allocator as its catalog's templates.Cluster.
type cluster struct{ *Allocator }

func (c cluster) CheckBuildPool(ctx context.Context, pool string) error {
	_, err := c.admit(ctx, pool, 1)
	if api.CodeOf(err) == api.CodeNotFound {
		return api.Errorf(api.CodeUnsatisfiable, "this build needs a sandbox from the allocator's --build-pool, but there is no pool %q", pool)
	}
	if err != nil {
		return err
	}
	return c.fleet.checkNoSecrets(pool)
}

// checkNoSecrets keeps builds from a pool with secrets: whoever may build could otherwise use them.
func (f *fleet) checkNoSecrets(pool string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, share := range f.pool(pool).shares {
		if share.Secrets {
			return api.Errorf(api.CodeUnsatisfiable,
				"the allocator's --build-pool %q has secrets, which builds must not reach; the operator must name a pool with none", pool)
		}
	}
	return nil
}

func (c cluster) Lease(ctx context.Context, tenant, digest string, request api.LeaseRequest) (api.Lease, http.RoundTripper, error) {
	group, err := c.acquire(ctx, &order{request: request, digest: digest, count: 1, build: true, key: ledger.Key{Tenant: tenant}})
	if err != nil {
		return api.Lease{}, nil, err
	}
	return group.Leases[0], leaseTransport{c.Allocator, tenant, group.Leases[0].ID}, nil
}

// leaseTransport carries the allocator's own calls on one lease to its node.
type leaseTransport struct {
	allocator  *Allocator
	tenant, id string
}

func (t leaseTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	reply, err := t.send(r)
	if _, moving := Moving(err); moving { // the next version of the pool's job may have secrets
		err = t.allocator.abandonMove(r.Context(), t.tenant, t.id, "Nomad stopped its slot, and a build does not move")
	}
	if ended, ok := errors.AsType[Absent](err); ok {
		// An error would pass for a dropped connection, and the call would be repeated.
		refusal, _ := errors.AsType[*api.Error](ended)
		body, err := json.Marshal(api.ErrorBody{Error: refusal})
		return &http.Response{StatusCode: refusal.Code.Status(), Body: io.NopCloser(bytes.NewReader(body)), Request: r}, err
	}
	return reply, err
}

func (t leaseTransport) send(r *http.Request) (*http.Response, error) {
	target, err := t.allocator.Route(r.Context(), t.tenant, t.id)
	if err != nil {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return nil, err
	}
	ctx, unbind := target.Bind(r.Context())
	out := r.Clone(ctx)
	target.SetHeaders(out.Header)
	reply, err := target.Node().RoundTrip(out)
	if err != nil {
		unbind()
		return nil, err
	}
	reply.Body = boundBody{reply.Body, unbind}
	if reply.Header.Get(nodeapi.UnknownHeader) == "" {
		return reply, nil
	}
	_ = reply.Body.Close()
	if _, err = t.allocator.Locate(r.Context(), t.tenant, t.id); err == nil {
		err = fmt.Errorf("its node did not know lease %s yet", t.id)
	}
	return nil, err
}

// boundBody is a reply's body that ends its call's context when it is closed.
type boundBody struct {
	io.ReadCloser
	unbind context.CancelFunc
}

func (b boundBody) Close() error {
	defer b.unbind()
	return b.ReadCloser.Close()
}
