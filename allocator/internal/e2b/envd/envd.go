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
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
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

func (s Sandbox) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	n := native{API: s.API, Lease: s.Lease, resume: s.Resume}
	who := &user{native: n, named: namedUser(r), fallback: s.User}
	files := &transfer{native: n, user: who, w: w, r: r}
	switch route := r.Method + " " + r.URL.Path; {
	case isRPC(r.URL.Path):
		c := &rpc{w: w, r: r}
		ps := processes{native: n, user: who, rpc: c, env: s.Env, id: "e2b-" + rand.Text()[:16]}
		c.serve(n, methods(ps, filesystem{native: n, user: who, rpc: c}))
	case route == "GET /health":
		n.serveHealth(w, r)
	case route == "GET /files", route == "HEAD /files":
		files.serve(files.download)
	case route == "POST /files":
		files.serve(files.upload)
	default:
		Fail(w, r, failf(unimplemented, "Paddock does not support %.100q in a sandbox", route))
	}
}

// methods returns every RPC, by its path.
func methods(ps processes, fsys filesystem) map[string]method {
	return map[string]method{
		"/process.Process/Start":       streaming(ps.start),
		"/process.Process/Connect":     streaming(ps.connect),
		"/process.Process/List":        unary(ps.list),
		"/process.Process/SendInput":   unary(ps.sendInput),
		"/process.Process/StreamInput": clientStreaming(ps.streamInput),
		"/process.Process/CloseStdin":  unary(ps.closeStdin),
		"/process.Process/SendSignal":  unary(ps.sendSignal),
		"/process.Process/Update":      unary(ps.update),

		"/filesystem.Filesystem/Stat":             unary(fsys.stat),
		"/filesystem.Filesystem/MakeDir":          unary(fsys.makeDir),
		"/filesystem.Filesystem/Move":             unary(fsys.move),
		"/filesystem.Filesystem/Remove":           unary(fsys.remove),
		"/filesystem.Filesystem/ListDir":          unary(fsys.listDir),
		"/filesystem.Filesystem/WatchDir":         streaming(fsys.watchDir),
		"/filesystem.Filesystem/CreateWatcher":    unary(fsys.createWatcher),
		"/filesystem.Filesystem/GetWatcherEvents": unary(fsys.getWatcherEvents),
		"/filesystem.Filesystem/RemoveWatcher":    unary(fsys.removeWatcher),
	}
}

// native is one lease in the native API. It translates that API's errors and verdicts for E2B's SDKs.
type native struct {
	API    *api.Client
	Lease  string
	resume func(context.Context) (bool, error)
}

// try runs serve, and once more if the lease was paused and could be resumed. serve sets *committed
// when it has done something that cannot be repeated, such as reading the body or beginning the reply.
func (n native) try(ctx context.Context, committed *bool, serve func(context.Context) error) error {
	err := n.explain(ctx, serve(ctx))
	if !errors.Is(err, errPaused) || *committed || n.resume == nil {
		return err
	}
	if resumed, failed := n.resume(ctx); failed != nil || !resumed {
		return cmp.Or(n.explain(ctx, failed), err)
	}
	return n.explain(ctx, serve(ctx))
}

// serveHealth never resumes the lease: a pause breaks streams, and the SDKs then call this to learn why.
func (n native) serveHealth(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	lease, err := n.API.Lease(ctx, n.Lease)
	if err = n.explain(ctx, cmp.Or(err, lease.Err())); err != nil && !lease.Moving() {
		Fail(w, r, err)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

// retryWhileUnavailable repeats a long read while the node's driver is away, since the SDKs never attach
// again by themselves. Each attempt must go on where the last one stopped.
func retryWhileUnavailable(ctx context.Context, attempt func() error) error {
	// A failed attempt may have streamed for a while first, so at most longestAttempt of it counts as outage.
	const pause, longestOutage, longestAttempt = 250 * time.Millisecond, api.DefaultRetryFor, 10 * time.Second
	for left := longestOutage; ; left -= pause {
		began := time.Now()
		err := attempt()
		if took := time.Since(began); took > longestOutage {
			left = longestOutage // The stream was working, so this is a new outage.
		} else {
			left -= min(took, longestAttempt)
		}
		if api.CodeOf(err) != api.CodeUnavailable || left <= 0 {
			return err
		}
		if clock.Sleep(ctx, pause) != nil {
			return ctx.Err()
		}
	}
}

// user is the account in the sandbox that one request acts as.
type user struct {
	native
	// named is the user that the request names, and fallback the one for a request that names none.
	named, fallback string
	// known is the account, once it has been looked up.
	known *api.Account
}

func namedUser(r *http.Request) string {
	if !isRPC(r.URL.Path) {
		return r.URL.Query().Get("username")
	}
	name, _, _ := r.BasicAuth()
	return name
}

func (u *user) name() string { return cmp.Or(u.named, u.fallback) }

func (u *user) account(ctx context.Context) (*api.Account, error) {
	if u.known != nil {
		return u.known, nil
	}
	account, err := u.API.Account(ctx, u.Lease, u.name())
	if err = u.explain(ctx, err); is(err, notFound) {
		return nil, failf(unauthenticated, "the sandbox has no such user: %v", err)
	} else if err != nil {
		return nil, err
	}
	u.known = &account
	return u.known, nil
}

// resolve makes a path absolute. A relative one starts at the user's home, and only an empty one means
// the working directory.
func (u *user) resolve(ctx context.Context, name string) (string, error) {
	if path.IsAbs(name) && u.named == "" {
		return name, nil
	}
	who, err := u.account(ctx)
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
