package egress

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	maxHeaderBytes = 256 << 10
	maxStreams     = 100
	// firstConnLifetime is how long the first upstream connection may stay unused. No server drops a silent one that soon.
	firstConnLifetime = 2 * time.Second
)

// silent takes net/http's log lines, which may quote an upstream's reply.
var silent = log.New(io.Discard, "", 0)

// serveHTTP serves the requests on one connection of the guest's, and returns when all have ended.
func (c *connection) serveHTTP(guest net.Conn, scheme string, secrets []binding, first *firstConn) {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	var work tasks
	transport := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			if !work.begin() {
				return nil, net.ErrClosed
			}
			defer work.Done()
			return c.dialUpstream(ctx, first)
		},
		TLSClientConfig:        &tls.Config{RootCAs: c.gate.pool.roots.Load(), MinVersion: tls.VersionTLS12},
		TLSHandshakeTimeout:    dialTimeout,
		ForceAttemptHTTP2:      true,
		DisableCompression:     true,
		ExpectContinueTimeout:  time.Second,
		MaxResponseHeaderBytes: maxHeaderBytes,
	}
	defer transport.CloseIdleConnections()
	forward := &forwarder{connection: c, scheme: scheme, secrets: secrets, transport: transport}
	listener := &oneConnListener{conn: make(chan net.Conn, 1), addr: guest.LocalAddr(), closed: make(chan struct{})}
	listener.conn <- guest
	server := &http.Server{ //nolint:gosec // no timeouts: a guest may be held still for hours, and max_connections bounds it
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if work.begin() {
				defer work.Done()
				forward.ServeHTTP(w, r)
			}
		}),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				cancel()
			}
			if state == http.StateClosed || state == http.StateHijacked {
				_ = listener.Close()
			}
		},
		ErrorLog:       silent,
		MaxHeaderBytes: maxHeaderBytes,
		HTTP2:          &http.HTTP2Config{MaxConcurrentStreams: maxStreams},
	}
	_ = server.Serve(listener) // ends with the listener
	work.finish()
}

// dialUpstream gives the transport a connection that ends with ctx and counts against the gate.
func (c *connection) dialUpstream(ctx context.Context, first *firstConn) (net.Conn, error) {
	select {
	case c.gate.upstreams <- struct{}{}:
	default:
		return nil, fmt.Errorf("%w: the sandbox's requests need more connections than the pool's max_connections", ErrRefused)
	}
	conn := first.take()
	if conn == nil {
		var err error
		if conn, err = c.dial(ctx); err != nil {
			<-c.gate.upstreams
			return nil, err
		}
	}
	release := sync.OnceFunc(func() {
		_ = conn.Close()
		<-c.gate.upstreams
	})
	stop := context.AfterFunc(ctx, release)
	return &closeHook{conn, func() { stop(); release() }}, nil
}

// closeHook is a connection with more to do on Close.
type closeHook struct {
	net.Conn
	release func()
}

func (c *closeHook) Close() error {
	c.release()
	return nil
}

// firstConn is the connection that Dial made, kept for the first request.
type firstConn struct {
	once    sync.Once
	conn    net.Conn
	dialled time.Time
}

func (s *firstConn) take() (conn net.Conn) {
	s.once.Do(func() {
		if time.Since(s.dialled) < firstConnLifetime {
			conn = s.conn
		} else {
			_ = s.conn.Close()
		}
	})
	return conn
}

// oneConnListener is a listener with one connection.
type oneConnListener struct {
	conn   chan net.Conn
	addr   net.Addr
	once   sync.Once
	closed chan struct{}
}

func (s *oneConnListener) Accept() (net.Conn, error) {
	select {
	case conn := <-s.conn:
		return conn, nil
	case <-s.closed:
		return nil, net.ErrClosed
	}
}

func (s *oneConnListener) Close() error {
	s.once.Do(func() { close(s.closed) })
	return nil
}

func (s *oneConnListener) Addr() net.Addr { return s.addr }

// tasks waits for goroutines that net/http starts and does not wait for.
type tasks struct {
	sync.WaitGroup

	mu       sync.Mutex
	finished bool
}

// begin counts the caller in, unless it is too late.
func (t *tasks) begin() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.finished {
		t.Add(1)
	}
	return !t.finished
}

func (t *tasks) finish() {
	t.mu.Lock()
	t.finished = true
	t.mu.Unlock()
	t.Wait()
}
