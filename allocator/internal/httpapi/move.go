package httpapi

import (
	"bytes"
	"errors"
	"io"
	"net/http"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/routes"
)

// maxMoves bounds how often one call follows its lease. A long command can meet one drain after another.
const maxMoves = 16

// forward passes a call on to the node of its lease, and first finds the lease a slot if Nomad has stopped
// its last. It sets no time limit: commands can run for a day.
func (s *Server) forward(w http.ResponseWriter, c request) error { return s.follow(w, c, false) }

// reset is the one call for which a failed lease needs a slot.
func (s *Server) reset(w http.ResponseWriter, c request) error { return s.follow(w, c, true) }

// exec gives a command a key if it has none, by which the call finds it again after a move.
func (s *Server) exec(w http.ResponseWriter, c request) error {
	if c.Header.Get(idempotencyKey) == "" {
		c.Header.Set(idempotencyKey, api.NewID())
	}
	return s.forward(w, c)
}

func (s *Server) follow(w http.ResponseWriter, c request, revives bool) error {
	for moves := 0; ; moves++ {
		err := s.relay(w, c, func(core.Target) {})
		lease, moving := core.Moving(err)
		if !moving || moves == maxMoves || lease.State == api.StateFailed && !revives {
			return err
		}
		if err := s.allocator.Wake(c.Context(), c.tenant, lease.ID); err != nil {
			return err
		}
		if c.body.spent() {
			return err
		}
	}
}

// renew needs no slot, so that a lease can outlast a wait for one.
func (s *Server) renew(w http.ResponseWriter, c request) error {
	return amend(s, w, c, func(core.Target) {}, func(request api.RenewRequest) (api.Lease, error) {
		return s.allocator.RenewMoving(c.Context(), c.tenant, c.PathValue("id"), request)
	})
}

// amend relays a call that an allocator answers by itself, with change, while the lease is moving.
func amend[R any](s *Server, w http.ResponseWriter, c request, succeeded func(core.Target), change func(R) (api.Lease, error)) error {
	for moves := 0; ; moves++ {
		err := s.relay(w, c, succeeded)
		if _, moving := core.Moving(err); !moving || moves == maxMoves {
			return err
		}
		err = httpio.JSON(w, c.again(c.Context()), c.route.Status, func(body R) (any, error) { return change(body) })
		if !errors.Is(err, ledger.ErrNotMoving) {
			return err
		}
	}
}

// keep reads a body that a node would read whole anyway, or a small one, so that it can be sent again.
func (c request) keep(w http.ResponseWriter) error {
	if c.body == nil || c.body.kept != nil || c.route == routes.CallPort || c.route.Body == routes.Bytes && (c.ContentLength < 0 || c.ContentLength > smallBody) {
		return nil
	}
	kept, err := io.ReadAll(http.MaxBytesReader(w, c.body, api.MaxRequestBytes))
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return httpio.TooLarge(api.MaxRequestBytes)
	} else if err != nil {
		return api.Errorf(api.CodeInvalid, "the request's body was cut short: %v", err)
	}
	c.body.kept = bytes.NewReader(kept)
	return nil
}
