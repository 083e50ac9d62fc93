package provision

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
)

type object = map[string]any

// Endpoint is the HTTP API of Consul, Nomad or Vault. Their own clients would read the caller's
// environment, which may be about another cluster.
type Endpoint struct {
	// URL goes before each path.
	URL, Token string
	HTTP       *http.Client
}

// refusal is a reply that is no success.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

func refused(err error, status int) bool {
	r, ok := errors.AsType[refusal](err)
	return ok && r.status == status
}

// Call sends in and reads out as JSON. Either may be nil.
func (e Endpoint) Call(ctx context.Context, method, path string, in, out any) error {
	var body bytes.Buffer
	if in != nil {
		if err := json.NewEncoder(&body).Encode(in); err != nil {
			return err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, e.URL+path, &body)
	if err != nil {
		return err
	}
	if e.Token != "" {
		req.Header.Set("Authorization", "Bearer "+e.Token)
	}
	resp, err := e.HTTP.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 != 2 {
		reason, _ := io.ReadAll(io.LimitReader(resp.Body, 1024))
		return refusal{resp.StatusCode, fmt.Sprintf("%s %s: %s: %s", method, e.URL+path, resp.Status, bytes.TrimSpace(reason))}
	}
	if out == nil {
		return nil
	}
	return json.NewDecoder(resp.Body).Decode(out)
}

func (e Endpoint) get(ctx context.Context, path string, out any) error {
	return e.Call(ctx, http.MethodGet, path, nil, out)
}

func (e Endpoint) put(ctx context.Context, path string, in, out any) error {
	return e.Call(ctx, http.MethodPut, path, in, out)
}

func (e Endpoint) delete(ctx context.Context, path string) error {
	return e.Call(ctx, http.MethodDelete, path, nil, nil)
}

func (e Endpoint) as(token string) Endpoint {
	e.Token = token
	return e
}
