package httpapi

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// buildTemplate answers with an error's own status until the build is accepted, and with a stream from then on.
func (s *Server) buildTemplate(w http.ResponseWriter, c call) error {
	var request api.TemplateRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	encoder, streaming := json.NewEncoder(w), false
	encoder.SetEscapeHTML(false)
	send := func(event api.BuildEvent) {
		w.Header().Set("Content-Type", "application/x-ndjson")
		streaming = true
		// A caller that has gone ends the request's context.
		_ = encoder.Encode(event)
		_ = http.NewResponseController(w).Flush()
	}
	template, err := s.allocator.Templates().Build(c.Context(), c.tenant, request, func(log string) { send(api.BuildEvent{Log: log}) })
	switch {
	case !streaming:
		return err
	case err == nil:
		send(api.BuildEvent{Template: &template})
	default:
		failure, ok := errors.AsType[*api.Error](err)
		if !ok {
			failure = api.Errorf(api.CodeUnavailable, "%v", err)
		}
		send(api.BuildEvent{Error: failure})
	}
	return nil
}

func (s *Server) listTemplates(w http.ResponseWriter, c call) error {
	limit, err := c.limit()
	if err != nil {
		return err
	}
	page := ledger.Page{Prefix: c.query.Get("prefix"), After: c.query.Get("next"), Limit: limit}
	return reply(w, http.StatusOK)(s.allocator.Templates().List(c.Context(), c.tenant, page))
}

func (s *Server) getTemplate(w http.ResponseWriter, c call) error {
	return reply(w, http.StatusOK)(s.allocator.Templates().Inspect(c.Context(), c.tenant, c.PathValue("name")))
}

func (s *Server) deleteTemplate(w http.ResponseWriter, c call) error {
	return reply(w, http.StatusNoContent)(nil, s.allocator.Templates().Delete(c.Context(), c.tenant, c.PathValue("name")))
}

func (s *Server) getLayer(w http.ResponseWriter, c call) error {
	return reply(w, http.StatusOK)(s.allocator.Templates().Layer(c.Context(), c.tenant, c.PathValue("digest")))
}

func (s *Server) putLayer(w http.ResponseWriter, c call) error {
	body := layerBody{http.MaxBytesReader(w, c.Body, api.MaxLayerBytes)}
	return reply(w, http.StatusOK)(s.allocator.Templates().PutLayer(c.Context(), c.tenant, c.PathValue("digest"), body))
}

// layerBody lays the errors of an upload at its caller's door.
type layerBody struct{ io.Reader }

func (b layerBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		err = httpio.TooLarge(api.MaxLayerBytes)
	} else if err != nil && !errors.Is(err, io.EOF) {
		err = api.Errorf(api.CodeInvalid, "the request's body was cut short: %v", err)
	}
	return n, err
}

func (s *Server) prefetch(w http.ResponseWriter, c call) error {
	var request api.PrefetchRequest
	if err := httpio.Decode(w, c.Request, &request); err != nil {
		return err
	}
	return reply(w, http.StatusAccepted)(s.allocator.Templates().Prefetch(c.Context(), c.tenant, request))
}

func (s *Server) collect(w http.ResponseWriter, c call) error {
	// A field like dry_run must be refused, not passed over.
	if err := httpio.Decode(w, c.Request, &struct{}{}); err != nil {
		return err
	}
	return reply(w, http.StatusOK)(s.allocator.Templates().Collect(c.Context()))
}

// reply returns a function that answers with a call's result, unless that is an error.
func reply(w http.ResponseWriter, status int) func(any, error) error {
	return func(body any, err error) error {
		if err == nil {
			httpio.Reply(w, status, body)
		}
		return err
	}
}
