package httpapi

import (
	"errors"
	"net/http"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

// leaseHandlers serves the routes on leases that no node answers.
func leaseHandlers(a *core.Allocator) handlers {
	return handlers{
		routes.ListPools: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return api.PoolList{Pools: a.PoolsOf(r.Context(), r.tenant)}, nil
		}),
		routes.ListNodes: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return api.NodeList{Nodes: a.NodesOf(r.Context(), r.tenant)}, nil
		}),
		routes.CreateLease: withJSON(func(r request, body api.LeaseRequest) (any, error) {
			return a.Lease(r.Context(), r.tenant, r.Header.Get(idempotencyKey), body)
		}),
		routes.CreateGroup: withJSON(func(r request, body api.GroupRequest) (any, error) {
			return a.Group(r.Context(), r.tenant, r.Header.Get(idempotencyKey), body)
		}),
		routes.ForkLease: withJSON(func(r request, body api.ForkRequest) (any, error) {
			return a.Fork(r.Context(), r.tenant, r.Header.Get(idempotencyKey), r.PathValue("id"), body)
		}),
		routes.ResumeLease: withJSON(func(r request, body api.ResumeRequest) (any, error) {
			return a.Resume(r.Context(), r.tenant, r.Header.Get(idempotencyKey), r.PathValue("id"), body)
		}),
		routes.ListLeases: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			filter, err := r.filter()
			if err != nil {
				return nil, err
			}
			return a.List(r.Context(), r.tenant, filter)
		}),
		routes.ReleaseLeases: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			labels, err := r.labels()
			if err != nil {
				return nil, err
			}
			return nil, a.Release(r.Context(), r.tenant, labels)
		}),
		routes.AnnotateLease: withJSON(func(r request, body api.Annotation) (any, error) {
			return nil, a.Annotate(r.Context(), r.tenant, r.Header.Get(idempotencyKey), r.PathValue("id"), body)
		}),
		routes.GetTrajectory: func(w http.ResponseWriter, r request) error {
			lines := httpio.NewDownload(w, "application/x-ndjson")
			return lines.End(a.Trajectory(r.Context(), lines, r.tenant, r.PathValue("id")))
		},
	}
}

func (s *Server) getLease(w http.ResponseWriter, r request) error {
	err := s.relay(w, r, func(core.Target) {})
	if ended, ok := errors.AsType[core.Absent](err); ok {
		httpio.Reply(w, http.StatusOK, ended.Lease)
		return nil
	}
	return err
}

func (s *Server) releaseLease(w http.ResponseWriter, r request) error {
	err := s.relay(w, r, s.allocator.Released)
	absent, ok := errors.AsType[core.Absent](err)
	if !ok {
		return err
	}
	if absent.Lease.State != api.StateEnded {
		if err := s.allocator.ReleasePaused(r.Context(), r.tenant, absent.Lease.ID); err != nil {
			return err
		}
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}

// pause is safe to repeat. A lease that was rolled back gives its error instead, or the next resume would
// acknowledge a rollback that the caller never saw.
func (s *Server) pause(w http.ResponseWriter, r request) error {
	err := amend(s, w, r, s.allocator.Released, func(body api.PauseRequest) (api.Lease, error) {
		return s.allocator.PauseMoving(r.Context(), r.tenant, r.PathValue("id"), body)
	})
	if absent, ok := errors.AsType[core.Absent](err); ok && absent.Lease.State == api.StatePaused && absent.Lease.RolledBack == nil {
		httpio.Reply(w, http.StatusOK, absent.Lease)
		return nil
	}
	return err
}
