package httpapi

import (
	"net/http"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

// leaseHandlers serves the routes on leases that no node answers.
func leaseHandlers(p Parts) handlers {
	return handlers{
		routes.ListPools: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return api.PoolList{Pools: p.Pools.Of(r.Context(), r.tenant)}, nil
		}),
		routes.ListNodes: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return api.NodeList{Nodes: p.Pools.NodesOf(r.Context(), r.tenant)}, nil
		}),
		routes.CreateLease: withJSON(func(r request, body api.LeaseRequest) (any, error) {
			return p.Grants.Lease(r.Context(), r.tenant, r.Header.Get(idempotencyKey), body)
		}),
		routes.CreateGroup: withJSON(func(r request, body api.GroupRequest) (any, error) {
			return p.Grants.Group(r.Context(), r.tenant, r.Header.Get(idempotencyKey), body)
		}),
		routes.ForkLease: withJSON(func(r request, body api.ForkRequest) (any, error) {
			return p.Resumer.Fork(r.Context(), r.tenant, r.Header.Get(idempotencyKey), r.PathValue("id"), body)
		}),
		routes.ResumeLease: withJSON(func(r request, body api.ResumeRequest) (any, error) {
			return p.Resumer.Resume(r.Context(), r.tenant, r.Header.Get(idempotencyKey), r.PathValue("id"), body)
		}),
		routes.ListLeases: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			filter, err := r.filter()
			if err != nil {
				return nil, err
			}
			return p.Leases.List(r.Context(), r.tenant, filter)
		}),
		routes.ReleaseLeases: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			labels, err := r.labels()
			if err != nil {
				return nil, err
			}
			return nil, p.Leases.ReleaseLabelled(r.Context(), r.tenant, labels)
		}),
		routes.AnnotateLease: withJSON(func(r request, body api.Annotation) (any, error) {
			return nil, p.Trajectories.Annotate(r.Context(), r.tenant, r.Header.Get(idempotencyKey), r.PathValue("id"), body)
		}),
		routes.GetTrajectory: func(w http.ResponseWriter, r request) error {
			lines := httpio.NewDownload(w, "application/x-ndjson")
			return lines.End(p.Trajectories.Copy(r.Context(), lines, r.tenant, r.PathValue("id")))
		},
	}
}
