package httpapi

import (
	"errors"
	"net/http"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

// storageHandlers serves snapshots and volumes.
func storageHandlers(a *core.Allocator) handlers {
	return handlers{
		routes.ListSnapshots: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			after, limit, err := r.page()
			if err != nil {
				return nil, err
			}
			return a.Snapshots(r.Context(), r.tenant, r.query.Get("lease"), after, limit)
		}),
		routes.GetSnapshot: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			found, err := a.Snapshot(r.Context(), r.tenant, r.PathValue("snapshot"))
			return found.Snapshot, err
		}),
		routes.DeleteSnapshot: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return nil, a.DeleteSnapshot(r.Context(), r.tenant, r.PathValue("snapshot"))
		}),
		routes.CreateVolume: withJSON(func(r request, body api.VolumeRequest) (any, error) {
			return a.CreateVolume(r.Context(), r.tenant, body.Name)
		}),
		routes.ListVolumes: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			volumes, err := a.Volumes(r.Context(), r.tenant)
			return api.VolumeList{Volumes: volumes}, err
		}),
		routes.GetVolume: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return a.Volume(r.Context(), r.tenant, r.PathValue("volume"))
		}),
		routes.DeleteVolume: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return nil, a.DeleteVolume(r.Context(), r.tenant, r.PathValue("volume"))
		}),
	}
}

// withinStorageQuota guards a call by which a lease adds to its tenant's storage.
func (s *Server) withinStorageQuota(serve handler) handler {
	return func(w http.ResponseWriter, r request) error {
		full := s.allocator.Templates().CheckStorage(r.Context(), r.tenant)
		if full == nil {
			return serve(w, r)
		}
		_, err := s.allocator.Locate(r.Context(), r.tenant, r.PathValue("id"))
		if _, moving := core.Moving(err); err == nil || moving {
			return full
		}
		// A lease with no sandbox stores nothing. So the repeat of a pause that crossed the quota succeeds.
		if _, absent := errors.AsType[core.Absent](err); absent {
			return serve(w, r)
		}
		return err
	}
}
