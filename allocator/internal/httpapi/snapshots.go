package httpapi

import (
	"errors"
	"net/http"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// answer replies with body, unless there is an error to pass on.
func answer(w http.ResponseWriter, status int, body any, err error) error {
	if err == nil {
		httpio.Reply(w, status, body)
	}
	return err
}

func (s *Server) fork(w http.ResponseWriter, c call) error {
	var request api.ForkRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	group, err := s.allocator.Fork(c.Context(), c.tenant, c.Header.Get(idempotencyKey), c.PathValue("id"), request)
	return answer(w, http.StatusCreated, group, err)
}

// pause is safe to repeat. A rollback is not passed over, since a resume would then acknowledge it unseen.
func (s *Server) pause(w http.ResponseWriter, c call) error {
	err := amend(s, w, c, s.allocator.Released, func(request api.PauseRequest) (api.Lease, error) {
		return s.allocator.PauseMoving(c.Context(), c.tenant, c.PathValue("id"), request)
	})
	if absent, ok := errors.AsType[core.Absent](err); ok && absent.Lease.State == api.StatePaused && absent.Lease.RolledBack == nil {
		return answer(w, http.StatusOK, absent.Lease, nil)
	}
	return err
}

func (s *Server) resume(w http.ResponseWriter, c call) error {
	var request api.ResumeRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	lease, err := s.allocator.Resume(c.Context(), c.tenant, c.Header.Get(idempotencyKey), c.PathValue("id"), request)
	return answer(w, http.StatusOK, lease, err)
}

func (s *Server) listSnapshots(w http.ResponseWriter, c call) error {
	after, limit, err := c.page()
	if err != nil {
		return err
	}
	list, err := s.allocator.Snapshots(c.Context(), c.tenant, c.query.Get("lease"), after, limit)
	return answer(w, http.StatusOK, list, err)
}

func (s *Server) getSnapshot(w http.ResponseWriter, c call) error {
	found, err := s.allocator.Snapshot(c.Context(), c.tenant, c.PathValue("snapshot"))
	return answer(w, http.StatusOK, found.Snapshot, err)
}

func (s *Server) deleteSnapshot(w http.ResponseWriter, c call) error {
	return answer(w, http.StatusNoContent, nil, s.allocator.DeleteSnapshot(c.Context(), c.tenant, c.PathValue("snapshot")))
}

func (s *Server) createVolume(w http.ResponseWriter, c call) error {
	var request api.VolumeRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	volume, err := s.allocator.CreateVolume(c.Context(), c.tenant, request.Name)
	return answer(w, http.StatusCreated, volume, err)
}

func (s *Server) listVolumes(w http.ResponseWriter, c call) error {
	volumes, err := s.allocator.Volumes(c.Context(), c.tenant)
	return answer(w, http.StatusOK, api.VolumeList{Volumes: volumes}, err)
}

func (s *Server) getVolume(w http.ResponseWriter, c call) error {
	volume, err := s.allocator.Volume(c.Context(), c.tenant, c.PathValue("volume"))
	return answer(w, http.StatusOK, volume, err)
}

func (s *Server) deleteVolume(w http.ResponseWriter, c call) error {
	return answer(w, http.StatusNoContent, nil, s.allocator.DeleteVolume(c.Context(), c.tenant, c.PathValue("volume")))
}
