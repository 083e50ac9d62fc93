package httpapi

import (
	"cmp"
	"errors"
	"maps"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/routes"
)

var (
	errDisowned = errors.New("the node does not know the lease")
	errCut      = errors.New("the call to the lease's node was cut")
)

// passedHeaders are all that a node sees of a caller's headers, so no credential reaches it.
var passedHeaders = []string{"Content-Type", "Accept", "Connection", "Upgrade", idempotencyKey}

// relay passes a call on to the node of its lease, and calls succeeded before the caller sees a reply that is
// a success. For a lease that has no node the error is an core.Absent.
func (s *Server) relay(w http.ResponseWriter, c request, succeeded func(core.Target)) error {
	id := c.PathValue("id")
	target, err := s.allocator.Route(c.Context(), c.tenant, id)
	if _, moving := core.Moving(err); err != nil && !moving {
		return err
	}
	if err := cmp.Or(c.keep(w), err); err != nil {
		return err
	}
	for moves := 0; ; moves++ {
		if err = s.proxy(w, c, target, succeeded); err == nil {
			return nil
		}
		disowned := errors.Is(err, errDisowned)
		if disowned || errors.Is(err, errCut) {
			var gone error
			if target, gone = s.allocator.Locate(c.Context(), c.tenant, id); gone != nil {
				// A call that was cut may have had its effect, and must not follow its lease.
				if _, moving := core.Moving(gone); disowned || !moving {
					return gone
				}
			}
		}
		if !disowned || c.body.spent() || moves == maxMoves {
			return api.Errorf(api.CodeUnavailable, "cannot reach lease %s on its node: %v; try again", id, err)
		}
	}
}

// proxy returns an error only if it has written nothing. A reply that breaks off later aborts
// the caller's connection, so that it cannot pass for a whole one.
func (s *Server) proxy(w http.ResponseWriter, c request, target core.Target, succeeded func(core.Target)) (failure error) {
	ctx, cancel := target.Bind(c.Context())
	defer cancel()
	body := newUpload(w, c.body)
	defer body.finish()
	proxy := httputil.ReverseProxy{
		Transport: target.Node(), FlushInterval: -1, BufferPool: buffers{}, ErrorLog: s.proxyLog,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.Trailer = nil
			if c.route == routes.CallPort {
				passToPort(r)
			} else {
				maps.DeleteFunc(r.Out.Header, func(name string, _ []string) bool { return !slices.Contains(passedHeaders, name) })
				api.SendTrace(ctx, r.Out.Header)
			}
			if target.SetHeaders(r.Out.Header); body != nil {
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
			if reply.StatusCode < http.StatusMultipleChoices {
				succeeded(target)
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if failure = err; ctx.Err() != nil && c.Context().Err() == nil {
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
