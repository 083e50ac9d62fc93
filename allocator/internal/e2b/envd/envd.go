// Package envd serves the in-sandbox plane of the E2B protocol: processes, files and watches.
//
// E2B runs a daemon of that name in each sandbox. This package runs in the allocator instead, keeps no
// state, and turns each request into calls of the native API. Package e2b authenticates the request.
package envd

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"path"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// Version is the envd that this package stands in for. The SDKs decide by it which features they use.
const Version = "0.6.13"

// Sandbox serves the requests for one lease.
type Sandbox struct {
	API   *api.Client
	Lease string
	// User is the user of a request that names none. Empty means the template's.
	User string
	// Env is added to each process, under the request's own variables.
	Env map[string]string
	// Resume, if set, is called when the lease turns out to be paused. It reports whether it resumed it.
	Resume func(context.Context) (bool, error)
}

// Serves reports whether a path belongs to this plane alone. /health belongs to both.
func Serves(path string) bool {
	return isRPC(path) || path == "/files" || strings.HasPrefix(path, "/files/") || path == "/envs" || path == "/init"
}

// call is one request to a Sandbox.
type call struct {
	Sandbox
	w http.ResponseWriter
	r *http.Request
	// id names what the request starts, so that a second try finds what the first one started.
	id string
	// message is the request of an RPC, or the first of a client's stream.
	message []byte
	// committed says that the request cannot be tried again.
	committed bool
	// stream is the reply of a streaming RPC.
	stream *stream
	// known is the request's user, once looked up.
	known *api.Account
}

func (s Sandbox) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c := &call{Sandbox: s, w: w, r: r, id: "e2b-" + rand.Text()[:16]}
	switch route := r.Method + " " + r.URL.Path; {
	case isRPC(r.URL.Path):
		c.serveRPC()
	case route == "GET /health":
		c.health()
	case route == "GET /files", route == "HEAD /files":
		c.serveFiles((*call).download)
	case route == "POST /files":
		c.serveFiles((*call).upload)
	default:
		Fail(w, r, failf(unimplemented, "Paddock does not support %.100q in a sandbox", route))
	}
}

// try runs serve, and once more if the lease was paused and could be resumed.
func (c *call) try(ctx context.Context, serve func(*call, context.Context) error) error {
	err := c.explain(ctx, serve(c, ctx))
	if !errors.Is(err, errPaused) || c.committed || c.Resume == nil {
		return err
	}
	if resumed, failed := c.Resume(ctx); failed != nil || !resumed {
		return cmp.Or(c.explain(ctx, failed), err)
	}
	return c.explain(ctx, serve(c, ctx))
}

// health never resumes: the SDKs ask it why a stream broke, which a pause brings about.
func (c *call) health() {
	ctx := c.r.Context()
	lease, err := c.API.Lease(ctx, c.Lease)
	if err = c.explain(ctx, cmp.Or(err, lease.Err())); err != nil && !lease.Moving() {
		Fail(c.w, c.r, err)
		return
	}
	c.w.WriteHeader(http.StatusNoContent)
}

// namedUser is the user that the request names, if any.
func (c *call) namedUser() string {
	if !isRPC(c.r.URL.Path) {
		return c.r.URL.Query().Get("username")
	}
	user, _, _ := c.r.BasicAuth()
	return user
}

func (c *call) user() string { return cmp.Or(c.namedUser(), c.User) }

func (c *call) account(ctx context.Context) (*api.Account, error) {
	if c.known != nil {
		return c.known, nil
	}
	account, err := c.API.Account(ctx, c.Lease, c.user())
	if err = c.explain(ctx, err); is(err, notFound) {
		return nil, failf(unauthenticated, "the sandbox has no such user: %v", err)
	} else if err != nil {
		return nil, err
	}
	c.known = &account
	return c.known, nil
}

// resolve makes a path absolute. A relative one starts at the user's home, and only an empty one means
// the working directory.
func (c *call) resolve(ctx context.Context, name string) (string, error) {
	if path.IsAbs(name) && c.namedUser() == "" {
		return name, nil
	}
	who, err := c.account(ctx)
	switch {
	case err != nil:
		return "", err
	case path.IsAbs(name):
		return name, nil
	case name == "":
		return who.WorkDir, nil
	case name == "~" || strings.HasPrefix(name, "~/"):
		name = name[1:]
	}
	return path.Join("/", who.Home, name), nil
}
