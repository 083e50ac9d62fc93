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
	"github.com/paddock-rl/paddock/internal/routes"
	"github.com/paddock-rl/paddock/internal/strictjson"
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

// NoBody is the Body of a route that takes none.
type NoBody struct{}

// JSON serves one request: it decodes the body, passes that to serve, and replies with the result and status.
// A nil result writes the status alone.
func JSON[Body any](w http.ResponseWriter, r *http.Request, status int, serve func(Body) (any, error)) error {
	var body Body
	if _, none := any(&body).(*NoBody); !none {
		if err := Decode(w, r, &body); err != nil {
			return err
		}
	}
	result, err := serve(body)
	if err != nil {
		return err
	}
	Reply(w, status, result)
	return nil
}

// MaxBody returns the size of the largest body that a route takes.
func MaxBody(route *routes.Route) int64 {
	switch {
	case route == routes.PutLayer:
		return api.MaxLayerBytes
	case route == routes.GradeLease:
		return api.MaxGradeBytes
	case route.Body == routes.Bytes:
		return api.MaxFileBytes
	default:
		return api.MaxRequestBytes
	}
}

// ReadBody reads all of a request's body, and refuses one that is over limit.
func ReadBody(w http.ResponseWriter, body io.ReadCloser, limit int64) ([]byte, error) {
	data, err := io.ReadAll(http.MaxBytesReader(w, body, limit))
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return nil, TooLarge(limit)
	} else if err != nil {
		return nil, api.Errorf(api.CodeInvalid, "the request's body was cut short: %v", err)
	}
	return data, nil
}

// Decode reads a JSON object of at most api.MaxRequestBytes, or api.MaxGradeBytes for a grade, into a struct. It then
// calls the struct's Validate method if it has one. An empty body reads as {}. Package strictjson has the rules.
func Decode(w http.ResponseWriter, r *http.Request, into any) error {
	limit := int64(api.MaxRequestBytes)
	if _, hasTests := into.(*api.GradeRequest); hasTests {
		limit = api.MaxGradeBytes
	}
	if r.ContentLength > limit {
		return TooLarge(limit)
	}
	body, err := ReadBody(w, r.Body, limit)
	if err != nil {
		return err
	}
	if err := strictjson.DecodeObject("the body", body, into); errors.Is(err, strictjson.ErrNotUTF8) {
		return api.Errorf(api.CodeInvalid, "%v; send binary data as base64 or as a file", err)
	} else if err != nil {
		return api.Errorf(api.CodeInvalid, "%v", err)
	}
	if v, ok := into.(interface{ Validate() error }); ok {
		return v.Validate()
	}
	return nil
}

// TooLarge is the error for a request whose body is over limit.
func TooLarge(limit int64) error {
	return api.Errorf(api.CodeTooLarge, "the request's body is over this route's limit of %d bytes", limit)
}

// Inert marks a reply that has a sandbox's bytes. A browser then runs no script in it, and gives it an origin of its
// own and not the allocator's, where the dashboard keeps a token. A policy that the sandbox sent can only add to this.
func Inert(header http.Header) {
	header.Add("Content-Security-Policy", "sandbox")
	header.Set("X-Content-Type-Options", "nosniff")
}

// Download is a reply that begins with its first byte, so that an error before that is still an error reply.
type Download struct {
	w           http.ResponseWriter
	contentType string
	begun       bool
	// Size is the reply's length, or -1 if that is not known. It can be set until the first Write.
	Size int64
}

// NewDownload returns a reply of unknown length. The handler must return what End does.
func NewDownload(w http.ResponseWriter, contentType string) *Download {
	return &Download{w: w, contentType: contentType, Size: -1}
}

func (d *Download) Write(p []byte) (int, error) {
	if !d.begun {
		d.begun = true
		d.w.Header().Set("Content-Type", d.contentType)
		d.w.Header().Set("X-Content-Type-Options", "nosniff")
		if d.Size >= 0 {
			d.w.Header().Set("Content-Length", strconv.FormatInt(d.Size, 10))
		}
	}
	return d.w.Write(p)
}

// End cuts the connection if the download failed after it began, so that it cannot pass for whole.
func (d *Download) End(err error) error {
	if err != nil && d.begun {
		_ = http.NewResponseController(d.w).Flush() // the caller may need only what came first
		panic(http.ErrAbortHandler)
	}
	if err == nil {
		_, _ = d.Write(nil) // an empty file has headers too
	}
	return err
}
