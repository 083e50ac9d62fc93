// Package apitest holds a test's HTTP traffic to the OpenAPI document.
package apitest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"regexp"
	"sync"

	"github.com/getkin/kin-openapi/openapi3"

	"github.com/paddock-rl/paddock/api"
)

// Reporter is the part of testing.TB that a Transport uses.
type Reporter interface {
	Errorf(format string, args ...any)
}

// Document returns the parsed OpenAPI document, which callers must not change. It panics if that is not valid.
var Document = sync.OnceValue(func() *openapi3.T {
	doc, err := openapi3.NewLoader().LoadFromData([]byte(api.OpenAPI))
	if err == nil {
		err = doc.Validate(context.Background())
	}
	if err != nil {
		panic(fmt.Errorf("api/openapi.yaml: %w", err))
	}
	return doc
})

// portPath matches the calls that a server in the sandbox answers, as it likes.
var portPath = regexp.MustCompile(`^/v1/leases/[^/]+/ports/`)

// operation is a handler only so that an http.ServeMux can find it.
type operation struct {
	http.Handler
	*openapi3.Operation
}

var operations = sync.OnceValue(func() *http.ServeMux {
	mux := http.NewServeMux()
	for path, item := range Document().Paths.Map() {
		for method, op := range item.Operations() {
			mux.Handle(method+" "+path, operation{Operation: op})
		}
	}
	return mux
})

// Transport returns a RoundTripper that reports to t each reply that the document does not allow,
// and each JSON request that it does not allow but the server accepted. So a test can still send
// bad input. Files and streams pass through unread. If next is nil, it is http.DefaultTransport.
func Transport(t Reporter, next http.RoundTripper) http.RoundTripper {
	if next == nil {
		next = http.DefaultTransport
	}
	return transport{t, next}
}

type transport struct {
	t    Reporter
	next http.RoundTripper
}

func (tr transport) RoundTrip(r *http.Request) (*http.Response, error) {
	reply, err := tr.next.RoundTrip(r)
	if err != nil || portPath.MatchString(r.URL.Path) {
		return reply, err
	}
	var body []byte
	kind, _, _ := mime.ParseMediaType(reply.Header.Get("Content-Type"))
	if kind == "application/json" {
		body, err = io.ReadAll(reply.Body)
		if err = errors.Join(err, reply.Body.Close()); err != nil {
			return nil, err
		}
		reply.Body = io.NopCloser(bytes.NewReader(body))
	}
	if err := check(r, reply, kind, body); err != nil {
		tr.t.Errorf("%s %s, answered %s, breaks openapi.yaml: %.2000v", r.Method, r.URL.Path, reply.Status, err)
	}
	return reply, nil
}

func check(r *http.Request, reply *http.Response, kind string, body []byte) error {
	response := Document().Components.Responses["Error"]
	if status := reply.StatusCode; status < http.StatusBadRequest {
		handler, _ := operations().Handler(r)
		op, ok := handler.(operation)
		if !ok {
			return errors.New("there is no such operation")
		}
		response = op.Responses.Status(status)
		if response == nil {
			return errors.New("the operation has no such status")
		}
		if err := checkRequest(r, op); err != nil {
			return fmt.Errorf("the request: %w", err)
		}
	} else if (status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable) && reply.Header.Get("Retry-After") == "" {
		return errors.New("the reply has no Retry-After")
	}
	if len(response.Value.Content) == 0 {
		return nil
	}
	content := response.Value.Content.Get(kind)
	if content == nil {
		return fmt.Errorf("the reply cannot be of type %q", kind)
	}
	if kind != "application/json" {
		return nil
	}
	return checkJSON(content.Schema, body)
}

func checkRequest(r *http.Request, op operation) error {
	if op.RequestBody == nil || r.GetBody == nil {
		return nil
	}
	content := op.RequestBody.Value.Content.Get("application/json")
	if content == nil {
		return nil
	}
	again, err := r.GetBody()
	if err != nil {
		return err
	}
	defer again.Close()
	body, err := io.ReadAll(again)
	body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
	if err != nil || len(body) == 0 {
		return err
	}
	return checkJSON(content.Schema, body)
}

func checkJSON(schema *openapi3.SchemaRef, body []byte) error {
	var value any
	if err := json.Unmarshal(body, &value); err != nil {
		return err
	}
	return schema.Value.VisitJSON(value)
}
