package driver

import (
	"context"
	"maps"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// startOf is what a lease of req on s starts from, and resets to.
func startOf(req nodeapi.HoldRequest, s *slot, mounts []sandbox.Mount) instance.Origin {
	origin := s.origin(req.TemplateDigest).With(mounts)
	if req.Start != nil {
		return origin.From(*req.Start)
	}
	return origin
}

// allowed returns the egress list that the pool and the request give. A new lease that asks for more
// than the pool has is refused. One that comes back gets what is left of its list, since it was granted.
func allowed(req nodeapi.HoldRequest, s *slot) ([]string, error) {
	if err := checkSaving(req, s); err != nil {
		return nil, err
	}
	if asked := req.Request.Egress; asked != nil && req.Leases[0].Epoch > 1 {
		return lease.Intersect(asked.Allow, s.network.Ceiling().Strings()), nil
	}
	return lease.Narrow(s.network, req.Request.Egress)
}

// newLease waits for the sandbox of one of req's leases.
func (n *Node) newLease(ctx context.Context, req nodeapi.HoldRequest, route nodeapi.Route, s *slot, start instance.Origin, order *spares.Claim) (*lease.Lease, error) {
	allow, err := allowed(req, s)
	if err != nil {
		order.Cancel()
		return nil, err
	}
	for _, stale := range n.liveLeases() {
		if stale.ID == route.ID && stale.Epoch < route.Epoch {
			stale.End(api.ReasonNodeLost, "the lease has been placed again")
		}
	}
	b, err := order.Wait(ctx, s.spec.CPUMHz)
	if err != nil {
		return nil, lease.StartError(err)
	}
	terms := lease.Terms{
		ID: route.ID, Tenant: route.Tenant, Epoch: route.Epoch, Grant: req.Grant, Group: req.Group,
		Slot: s.spec.ID, Origin: start, Weight: s.spec.CPUMHz, Env: s.spec.leaseEnv(), Allow: allow,
	}
	maps.Copy(terms.Env, req.Request.Env)
	return lease.New(ctx, n.host, terms, req, s.spec.NodeName, b)
}
