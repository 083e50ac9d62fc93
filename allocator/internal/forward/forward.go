// Package forward passes a lease's calls on to its node, and follows the lease when it moves to another.
package forward

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/resume"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/routes"
)

const (
	// maxMoves bounds how often one call follows its lease. A long command can meet one drain after another.
	maxMoves       = 16
	idempotencyKey = "Idempotency-Key"
)

var (
	errDisowned = errors.New("the node does not know the lease")
	errCut      = errors.New("the call to the lease's node was cut")
)

// passedHeaders are all that a node sees of a caller's headers, so no credential reaches it.
var passedHeaders = []string{"Content-Type", "Accept", "Connection", "Upgrade", idempotencyKey}

// Forwarder serves the routes that nodes answer. It has no state of its own, and sets no time limit: commands can run for a day.
type Forwarder struct {
	Fleet    *fleet.Fleet
	Leases   *leases.Locator
	Resumer  *resume.Resumer
	Catalog  *templates.Catalog
	ProxyLog *log.Logger
}

// call is a request for one lease.
type call struct {
	*http.Request
	route      *routes.Route
	tenant, id string
	// body is nil if the caller sent none.
	body *requestBody
}

// Serve writes the reply to a tenant's request for a forwarded route, or returns an error without having written
// anything. A request with a body must have come through ServeWithBody.
//
// Most routes need the sandbox, and wait until a moving lease has a slot again. The cases here are those that a lease
// without a slot can answer from its record.
func (f *Forwarder) Serve(w http.ResponseWriter, r *http.Request, route *routes.Route, tenant string) error {
	c := call{Request: r, route: route, tenant: tenant, id: r.PathValue("id")}
	c.body, _ = r.Body.(*requestBody)
	if route == routes.CreateSnapshot || route == routes.PauseLease {
		if err := f.checkStorage(c); err != nil {
			return err
		}
	}
	switch route {
	case routes.GetLease:
		err := f.relay(w, c)
		if lease, phase := leases.AbsentPhase(err); phase != "" {
			httpio.Reply(w, http.StatusOK, lease)
			return nil
		}
		return err
	case routes.ReleaseLease:
		return f.release(w, c)
	case routes.RenewLease: // It needs no slot, so that a lease can outlast a wait for one.
		return amend(f, w, c, f.Resumer.RenewMoving)
	case routes.PauseLease:
		// A pause is safe to repeat. A lease that was rolled back gives its error instead, or the next resume would
		// acknowledge a rollback that the caller never saw.
		err := amend(f, w, c, f.Resumer.PauseMoving)
		if lease, phase := leases.AbsentPhase(err); phase == lifecycle.Paused || phase == lifecycle.Moving {
			httpio.Reply(w, http.StatusOK, lease)
			return nil
		}
		return err
	}
	if (route == routes.Exec || route == routes.GradeLease) && r.Header.Get(idempotencyKey) == "" {
		r.Header.Set(idempotencyKey, api.NewID()) // By this key the call finds its outcome again after a move.
	}
	return f.follow(w, c)
}

// checkStorage guards a call by which a lease adds to its tenant's storage.
func (f *Forwarder) checkStorage(c call) error {
	full := f.Catalog.CheckStorage(c.Context(), c.tenant)
	if full == nil {
		return nil
	}
	_, err := f.Leases.Locate(c.Context(), c.tenant, c.id)
	switch _, phase := leases.AbsentPhase(err); {
	case err == nil || phase.InTransit():
		return full
	case phase != "":
		// A lease with no sandbox stores nothing. So the repeat of a pause that crossed the quota succeeds.
		return nil
	}
	return err
}

func (f *Forwarder) release(w http.ResponseWriter, c call) error {
	err := f.relay(w, c)
	_, phase := leases.AbsentPhase(err)
	if phase == "" {
		return err
	}
	if phase.Unplaced() {
		if err := f.Leases.Release(c.Context(), c.tenant, c.id); err != nil {
			return err
		}
	}
	w.WriteHeader(http.StatusNoContent)
	return nil
}

// follow is relay, and first finds the lease a slot if Nomad has stopped its last. A failed lease needs one only for a reset.
func (f *Forwarder) follow(w http.ResponseWriter, c call) error {
	for moves := 0; ; moves++ {
		err := f.relay(w, c)
		_, phase := leases.AbsentPhase(err)
		needsSlot := phase == lifecycle.Moving || phase == lifecycle.MovingFailed && c.route == routes.ResetLease
		if !needsSlot || moves == maxMoves {
			return err
		}
		if err := f.Resumer.Wake(c.Context(), c.tenant, c.id); err != nil {
			return err
		}
		if c.body.spent() {
			return err
		}
	}
}

// amend is relay for a call that change answers, in the node's place, while the lease is in transit.
func amend[R any](f *Forwarder, w http.ResponseWriter, c call, change func(ctx context.Context, tenant, id string, body R) (api.Lease, error)) error {
	for moves := 0; ; moves++ {
		err := f.relay(w, c)
		if !inTransit(err) || moves == maxMoves {
			return err
		}
		err = httpio.JSON(w, c.again(c.Context()), c.route.Status, func(body R) (any, error) { return change(c.Context(), c.tenant, c.id, body) })
		if !errors.Is(err, ledger.ErrNotMoving) {
			return err
		}
	}
}

func inTransit(err error) bool {
	_, phase := leases.AbsentPhase(err)
	return phase.InTransit()
}

// relay passes a call on to the node of its lease. For a lease that has no node the error is a leases.Absent.
func (f *Forwarder) relay(w http.ResponseWriter, c call) error {
	target, err := f.Leases.Route(c.Context(), c.tenant, c.id)
	if err != nil && !inTransit(err) {
		return err
	}
	if err := cmp.Or(c.keep(w), err); err != nil {
		return err
	}
	for moves := 0; ; moves++ {
		if err = f.proxy(w, c, target); err == nil {
			return nil
		}
		disowned := errors.Is(err, errDisowned)
		if disowned || errors.Is(err, errCut) {
			var gone error
			target, gone = f.Leases.Locate(c.Context(), c.tenant, c.id)
			// A call that was cut may have had its effect, and must not follow its lease.
			if gone != nil && (disowned || !inTransit(gone)) {
				return gone
			}
		}
		if !disowned || c.body.spent() || moves == maxMoves {
			return api.Errorf(api.CodeUnavailable, "cannot reach lease %s on its node: %v; try again", c.id, err)
		}
	}
}

// proxy returns an error only if it has written nothing. A reply that breaks off later aborts
// the caller's connection, so that it cannot pass for a whole one.
func (f *Forwarder) proxy(w http.ResponseWriter, c call, target fleet.Target) (failure error) {
	ctx, cancel := target.Node.Bind(c.Context())
	defer cancel()
	body := newUpload(w, c.body)
	defer body.finish()
	proxy := httputil.ReverseProxy{
		Transport: target.Node.Client, FlushInterval: -1, BufferPool: buffers{}, ErrorLog: f.ProxyLog,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.Trailer = nil
			if c.route == routes.CallPort {
				passToPort(r)
			} else {
				maps.DeleteFunc(r.Out.Header, func(name string, _ []string) bool { return !slices.Contains(passedHeaders, name) })
				api.SendTrace(ctx, r.Out.Header)
			}
			target.SetHeaders(r.Out.Header)
			if body != nil {
				r.Out.Header.Set("Expect", "100-continue")
			}
		},
		ModifyResponse: func(reply *http.Response) error {
			if reply.Header.Get(nodeapi.UnknownHeader) != "" {
				return errDisowned
			}
			if c.route == routes.CallPort {
				httpio.Inert(reply.Header)
			}
			if reply.StatusCode < http.StatusMultipleChoices && (c.route == routes.ReleaseLease || c.route == routes.PauseLease) {
				f.Fleet.Note(target, false) // Before the caller sees the reply, so that its next count of slots shows it.
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			failure = err
			if ctx.Err() != nil && c.Context().Err() == nil {
				failure = errCut
			}
		},
	}
	proxy.ServeHTTP(unprompted{w}, body.request(ctx, c))
	return failure
}

// passToPort keeps all of a caller's request but its token, its trace and the headers by which allocators speak to nodes.
func passToPort(r *httputil.ProxyRequest) {
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	api.DropTrace(r.Out.Header)
	for name := range r.Out.Header {
		if name == "Authorization" || name == "Expect" || strings.HasPrefix(name, "Paddock-") {
			delete(r.Out.Header, name)
		}
	}
}

// buffers spares each call the allocation of a buffer for its reply.
type buffers struct{}

const bufferBytes = 128 << 10

var bufferPool = sync.Pool{New: func() any { return new([bufferBytes]byte) }}

func (buffers) Get() []byte  { return bufferPool.Get().(*[bufferBytes]byte)[:] }
func (buffers) Put(b []byte) { bufferPool.Put((*[bufferBytes]byte)(b)) }

// BuildTransport returns what carries the allocator's own calls on the lease of a build. Unlike Serve it never
// follows the lease, since the next version of the pool's job may have secrets.
func (f *Forwarder) BuildTransport(tenant, id string) http.RoundTripper {
	return buildTransport{f.Leases, f.Resumer, tenant, id}
}

type buildTransport struct {
	leases     *leases.Locator
	resumer    *resume.Resumer
	tenant, id string
}

func (t buildTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	reply, err := t.send(r)
	if inTransit(err) {
		err = t.resumer.Abandon(r.Context(), t.tenant, t.id, "Nomad stopped its slot, and a build does not move")
	}
	if ended, ok := errors.AsType[leases.Absent](err); ok {
		// An error would pass for a dropped connection, and the call would be repeated.
		refusal, _ := errors.AsType[*api.Error](ended)
		body, err := json.Marshal(api.ErrorBody{Error: refusal})
		return &http.Response{StatusCode: refusal.Code.Status(), Body: io.NopCloser(bytes.NewReader(body)), Request: r}, err
	}
	return reply, err
}

func (t buildTransport) send(r *http.Request) (*http.Response, error) {
	target, err := t.leases.Route(r.Context(), t.tenant, t.id)
	if err != nil {
		if r.Body != nil {
			_ = r.Body.Close()
		}
		return nil, err
	}
	ctx, unbind := target.Node.Bind(r.Context())
	out := r.Clone(ctx)
	target.SetHeaders(out.Header)
	reply, err := target.Node.Client.RoundTrip(out)
	if err != nil {
		unbind()
		return nil, err
	}
	reply.Body = boundBody{reply.Body, unbind}
	if reply.Header.Get(nodeapi.UnknownHeader) == "" {
		return reply, nil
	}
	_ = reply.Body.Close()
	if _, err = t.leases.Locate(r.Context(), t.tenant, t.id); err == nil {
		err = fmt.Errorf("its node did not know lease %s yet", t.id)
	}
	return nil, err
}

// boundBody is a reply's body that ends its call's context when it is closed.
type boundBody struct {
	io.ReadCloser
	unbind context.CancelFunc
}

func (b boundBody) Close() error {
	defer b.unbind()
	return b.ReadCloser.Close()
}
