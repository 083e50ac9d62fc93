package httpapi

import (
	"net/http"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func (s *Server) getTrajectory(w http.ResponseWriter, c call) error {
	reply := &lines{w: w}
	err := s.allocator.Trajectory(c.Context(), reply, c.tenant, c.PathValue("id"))
	if err != nil && reply.begun {
		panic(http.ErrAbortHandler) // so that it cannot pass for whole
	}
	return err
}

// lines is a reply of JSON Lines that begins with its first byte.
type lines struct {
	w     http.ResponseWriter
	begun bool
}

func (l *lines) Write(p []byte) (int, error) {
	if !l.begun {
		l.begun = true
		l.w.Header().Set("Content-Type", "application/x-ndjson")
		l.w.Header().Set("X-Content-Type-Options", "nosniff")
	}
	return l.w.Write(p)
}

func (s *Server) annotate(w http.ResponseWriter, c call) error {
	var annotation api.Annotation
	if err := httpio.Decode(w, c.Request, &annotation); err != nil {
		return err
	}
	err := s.allocator.Annotate(c.Context(), c.tenant, c.Header.Get(idempotencyKey), c.PathValue("id"), annotation)
	return answer(w, http.StatusNoContent, nil, err)
}
