// Package httpio reads requests and writes replies the same way on allocators and nodes.
package httpio

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"

	"github.com/paddock-rl/paddock/api"
)

// Handler is an http.Handler that returns its error. It must return nil once it has begun a reply.
type Handler func(http.ResponseWriter, *http.Request) error

func (h Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := h(w, r); err != nil {
		Fail(w, err)
	}
}

// Reply writes body as JSON. A nil body writes the status alone.
func Reply(w http.ResponseWriter, status int, body any) {
	if body == nil {
		w.WriteHeader(status)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	if status < http.StatusBadRequest {
		w.WriteHeader(status)
		encode(w, body)
		return
	}
	// With its length, a refusal is whole once it is flushed, even if the request is still being read.
	var text bytes.Buffer
	encode(&text, body)
	w.Header().Set("Content-Length", strconv.Itoa(text.Len()))
	w.WriteHeader(status)
	_, _ = text.WriteTo(w)
}

func encode(w io.Writer, body any) {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(body) // It fails only when the caller has gone.
}

// Fail writes err as an error reply. An error with no *api.Error in its chain is the platform's fault.
func Fail(w http.ResponseWriter, err error) {
	failure, ok := errors.AsType[*api.Error](err)
	if !ok {
		failure = api.Errorf(api.CodeUnavailable, "%v", err)
	}
	status := failure.Code.Status()
	switch status {
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	Reply(w, status, api.ErrorBody{Error: failure})
}
