package httpapi

import (
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

const (
	idempotencyKey = "Idempotency-Key"
	maxKeyBytes    = 255

	defaultPage = 100
	maxPage     = 1000
)

var cursorPattern = regexp.MustCompile(`^[a-z0-9]{0,64}$`)

// health says that this process serves. It ignores Consul, without which leases still take calls.
func (s *Server) health(w http.ResponseWriter, _ call) error {
	w.Header().Set("Content-Type", "text/plain")
	_, _ = w.Write([]byte("ok\n"))
	return nil
}

func (s *Server) document(w http.ResponseWriter, _ call) error {
	w.Header().Set("Content-Type", "application/yaml")
	_, _ = w.Write([]byte(api.OpenAPI))
	return nil
}

func (s *Server) listPools(w http.ResponseWriter, c call) error {
	httpio.Reply(w, http.StatusOK, api.PoolList{Pools: s.allocator.PoolsOf(c.Context(), c.tenant)})
	return nil
}

func (s *Server) createLease(w http.ResponseWriter, c call) error {
	var request api.LeaseRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	lease, err := s.allocator.Lease(c.Context(), c.tenant, c.Header.Get(idempotencyKey), request)
	if err == nil {
		httpio.Reply(w, http.StatusCreated, lease)
	}
	return err
}

func (s *Server) createGroup(w http.ResponseWriter, c call) error {
	var request api.GroupRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	group, err := s.allocator.Group(c.Context(), c.tenant, c.Header.Get(idempotencyKey), request)
	if err == nil {
		httpio.Reply(w, http.StatusCreated, group)
	}
	return err
}

func (s *Server) getLease(w http.ResponseWriter, c call) error {
	err := s.relay(w, c, func(core.Target) {})
	if ended, ok := errors.AsType[core.Absent](err); ok {
		httpio.Reply(w, http.StatusOK, ended.Lease)
		return nil
	}
	return err
}

func (s *Server) releaseLease(w http.ResponseWriter, c call) error {
	err := s.relay(w, c, s.allocator.Released)
	absent, ok := errors.AsType[core.Absent](err)
	if !ok {
		return err
	}
	if err = nil; absent.Lease.State != api.StateEnded {
		err = s.allocator.ReleasePaused(c.Context(), c.tenant, absent.Lease.ID)
	}
	return answer(w, http.StatusNoContent, nil, err)
}

func (s *Server) listLeases(w http.ResponseWriter, c call) error {
	filter, err := c.filter()
	if err != nil {
		return err
	}
	list, err := s.allocator.List(c.Context(), c.tenant, filter)
	if err == nil {
		httpio.Reply(w, http.StatusOK, list)
	}
	return err
}

func (s *Server) releaseLeases(w http.ResponseWriter, c call) error {
	labels, err := c.labels()
	if err != nil {
		return err
	}
	if err = s.allocator.Release(c.Context(), c.tenant, labels); err == nil {
		httpio.Reply(w, http.StatusNoContent, nil)
	}
	return err
}

func (c call) labels() (map[string]string, error) {
	labels := map[string]string{}
	for _, label := range c.query["label"] {
		key, value, ok := strings.Cut(label, "=")
		if !ok {
			return nil, api.Errorf(api.CodeInvalid, "label %.60q must be written key=value", label)
		}
		if other, repeated := labels[key]; repeated && other != value {
			return nil, api.Errorf(api.CodeInvalid, "label %.60q has two values, but a lease must match every label", key)
		}
		labels[key] = value
	}
	return labels, api.CheckLabels("label", labels)
}

func (c call) limit() (int, error) {
	if !c.query.Has("limit") {
		return defaultPage, nil
	}
	text := c.query.Get("limit")
	limit, err := strconv.Atoi(text)
	if err != nil || limit < 1 || limit > maxPage {
		return 0, api.Errorf(api.CodeInvalid, "limit must be from 1 to %d, not %.20q", maxPage, text)
	}
	return limit, nil
}

// page returns where a page of ids begins, and its size.
func (c call) page() (after string, limit int, err error) {
	if after = c.query.Get("next"); !cursorPattern.MatchString(after) {
		return "", 0, api.Errorf(api.CodeInvalid, "next must be the value that the page before gave")
	}
	limit, err = c.limit()
	return after, limit, err
}

func (c call) filter() (filter core.Filter, err error) {
	if filter.After, filter.Limit, err = c.page(); err != nil {
		return filter, err
	}
	switch order := c.query.Get("order"); order {
	case "", "oldest", "newest":
		filter.NewestFirst = order == "newest"
	default:
		return filter, api.Errorf(api.CodeInvalid, "order must be oldest or newest, not %.20q", order)
	}
	live := []api.State{api.StateRunning, api.StateFailed, api.StatePaused}
	for _, text := range c.query["state"] {
		state := api.State(text)
		if state != api.StateEnded && !slices.Contains(live, state) {
			return filter, api.Errorf(api.CodeInvalid, "state must be one of %v or ended, not %.20q", live, text)
		}
		filter.States = append(filter.States, state)
	}
	if filter.States == nil {
		filter.States = live
	}
	filter.Labels, err = c.labels()
	return filter, err
}
