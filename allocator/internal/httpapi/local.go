package httpapi

import (
	"context"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// callerHeader says whom a front calls for. It is believed only on a connection within the process.
const callerHeader = "Paddock-Caller"

// localKey marks the context of such a connection.
type localKey struct{}

func localCaller(r *http.Request) (_ tenants.Caller, ok bool) {
	if r.Context().Value(localKey{}) == nil {
		return tenants.Caller{}, false
	}
	tenant, token, ok := strings.Cut(r.Header.Get(callerHeader), "/")
	return tenants.Caller{Tenant: tenant, Token: token}, ok && tenant != ""
}

// Client returns a client that calls this server for caller, within the process, and repeats no call.
// Fronts for other protocols use it, so that they can do nothing that the same caller of the API cannot.
func (s *Server) Client(caller tenants.Caller) *api.Client {
	l := s.local
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.server == nil {
		l.start(telemetry.Handler(s), s.parts.Forwarder.ProxyLog)
	}
	// NewClient checks only the address and the token, which are constants.
	client, _ := api.NewClient(api.Config{Addr: "http://allocator", HTTPClient: &http.Client{Transport: callingAs{caller, l.transport}}, RetryFor: -1})
	return client
}

type callingAs struct {
	caller tenants.Caller
	next   http.RoundTripper
}

func (c callingAs) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set(callerHeader, c.caller.Tenant+"/"+c.caller.Token)
	return c.next.RoundTrip(r)
}

// Close cuts the calls of the clients that Client has given.
func (s *Server) Close() error {
	l := s.local
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.Close()
	defer l.serving.Wait()
	if l.server == nil {
		return nil
	}
	return l.server.Close()
}

// local is a listener whose connections are pipes. Going through net/http keeps streams, cancellation
// and aborted replies exactly as a remote caller has them.
type local struct {
	conns   chan net.Conn
	closed  chan struct{}
	closing sync.Once
	serving sync.WaitGroup

	transport *http.Transport

	mu     sync.Mutex
	server *http.Server
}

func newLocal() *local {
	l := &local{conns: make(chan net.Conn), closed: make(chan struct{})}
	l.transport = &http.Transport{DialContext: l.dial, IdleConnTimeout: time.Minute, MaxIdleConnsPerHost: api.MaxGroup, DisableCompression: true}
	return l
}

func (l *local) start(handler http.Handler, errorLog *log.Logger) {
	server := &http.Server{Handler: handler, ErrorLog: errorLog, ConnContext: func(ctx context.Context, _ net.Conn) context.Context {
		return context.WithValue(ctx, localKey{}, true)
	}}
	l.server = server
	l.serving.Go(func() { _ = server.Serve(l) }) // It ends only by Close.
}

func (l *local) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	near, far := net.Pipe()
	select {
	case l.conns <- far:
		return near, nil
	case <-l.closed:
		return nil, net.ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *local) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *local) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return nil
}

func (l *local) Addr() net.Addr { return &net.UnixAddr{Net: "pipe", Name: "allocator"} }
