package httpapi

import (
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

// storageHandlers serves snapshots and volumes.
func storageHandlers(p Parts) handlers {
	return handlers{
		routes.ListSnapshots: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			after, limit, err := r.page()
			if err != nil {
				return nil, err
			}
			return p.Snapshots.List(r.Context(), r.tenant, r.query.Get("lease"), after, limit)
		}),
		routes.GetSnapshot: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			found, err := p.Snapshots.Get(r.Context(), r.tenant, r.PathValue("snapshot"))
			return found.Snapshot, err
		}),
		routes.DeleteSnapshot: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return nil, p.Snapshots.Delete(r.Context(), r.tenant, r.PathValue("snapshot"))
		}),
		routes.CreateVolume: withJSON(func(r request, body api.VolumeRequest) (any, error) {
			return p.Volumes.Create(r.Context(), r.tenant, body.Name)
		}),
		routes.ListVolumes: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			volumes, err := p.Volumes.List(r.Context(), r.tenant)
			return api.VolumeList{Volumes: volumes}, err
		}),
		routes.GetVolume: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return p.Volumes.Get(r.Context(), r.tenant, r.PathValue("volume"))
		}),
		routes.DeleteVolume: withJSON(func(r request, _ httpio.NoBody) (any, error) {
			return nil, p.Volumes.Delete(r.Context(), r.tenant, r.PathValue("volume"))
		}),
	}
}
