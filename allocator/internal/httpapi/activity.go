package httpapi

import (
	"net/http"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

// operations names the POSTs that count as a tenant's activity, by their paths.
var operations = map[string]string{
	"/v1/leases":                "lease",
	"/v1/lease-groups":          "lease",
	"/v1/leases/{id}/exec":      "exec",
	"/v1/leases/{id}/processes": "process",
	"/v1/leases/{id}/reset":     "reset",
	"/v1/leases/{id}/snapshots": "snapshot",
	"/v1/leases/{id}/fork":      "fork",
}

// serveAsActivity is serve, and counts the call if it is one of the operations.
func (s *Server) serveAsActivity(route Route, w http.ResponseWriter, c call) error {
	operation := operations[route.Path]
	if operation == "" || route.Method != http.MethodPost {
		return s.serve(route, w, c)
	}
	began, reply := time.Now(), &outcome{ResponseWriter: w}
	err := s.serve(route, reply, c)
	now := time.Now()
	s.activity.Add(now, c.tenant, operation, now.Sub(began), err != nil || reply.failed)
	return err
}

// outcome notices an error that a node gave, which passes through as a reply.
type outcome struct {
	http.ResponseWriter
	failed bool
}

func (o *outcome) WriteHeader(status int) {
	o.failed = status >= http.StatusBadRequest
	o.ResponseWriter.WriteHeader(status)
}

func (o *outcome) Unwrap() http.ResponseWriter { return o.ResponseWriter }

func (s *Server) getActivity(w http.ResponseWriter, c call) error {
	httpio.Reply(w, http.StatusOK, s.activity.Of(time.Now(), c.tenant))
	return nil
}

func (s *Server) listNodes(w http.ResponseWriter, c call) error {
	httpio.Reply(w, http.StatusOK, api.NodeList{Nodes: s.allocator.NodesOf(c.Context(), c.tenant)})
	return nil
}
