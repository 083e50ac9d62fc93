package egress

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"
)

// tlsHandshake is the first byte that a TLS client sends.
const tlsHandshake = 0x16

// intercept serves a connection to a secret's host. It reads TLS, and plain HTTP if a secret asks
// for that. Anything else, such as SSH to the same host, passes untouched.
func (c *connection) intercept(guestConn, upstreamConn net.Conn, secrets []binding) {
	closeBoth := func() {
		_ = guestConn.Close()
		_ = upstreamConn.Close()
	}
	defer closeBoth()
	defer context.AfterFunc(c.ctx, closeBoth)()

	dialled := time.Now()
	fromGuest, fromUpstream := bufio.NewReader(guestConn), bufio.NewReader(upstreamConn)
	guest, upstream := &replayed{guestConn, fromGuest}, &replayed{upstreamConn, fromUpstream}
	// Whoever speaks first wakes the wait for the other.
	var listening sync.WaitGroup
	var upstreamErr error
	listening.Go(func() {
		_, upstreamErr = fromUpstream.Peek(1)
		_ = guestConn.SetReadDeadline(time.Unix(1, 0))
	})
	first, guestErr := fromGuest.Peek(1)
	_ = upstreamConn.SetReadDeadline(time.Unix(1, 0))
	listening.Wait()
	_ = guestConn.SetReadDeadline(time.Time{})
	_ = upstreamConn.SetReadDeadline(time.Time{})

	plain := slices.DeleteFunc(slices.Clone(secrets), func(s binding) bool { return !s.AllowPlainHTTP })
	switch guestFirst := guestErr == nil && upstreamErr != nil; {
	case guestFirst && first[0] == tlsHandshake:
		if secure, err := c.endTLS(guest); err != nil {
			c.note(err)
		} else {
			c.serveHTTP(secure, "https", secrets, &firstConn{conn: upstream, dialled: dialled})
		}
	case guestFirst && len(plain) > 0 && startsHTTP(fromGuest):
		c.serveHTTP(guest, "http", plain, &firstConn{conn: upstream, dialled: dialled})
	default:
		var copies sync.WaitGroup
		copies.Go(func() {
			_, _ = io.Copy(upstream, guest)
			_ = upstream.CloseWrite()
		})
		if _, err := io.Copy(guest, upstream); err != nil {
			c.cancel(err)
		}
		_ = guest.CloseWrite()
		copies.Wait()
	}
}

// startsHTTP reports whether r begins with a method of HTTP/1 and a space.
func startsHTTP(r *bufio.Reader) bool {
	const longestMethod = 20
	for n := 1; n <= longestMethod; n++ {
		start, err := r.Peek(n)
		if err != nil {
			return false
		}
		if last := start[n-1]; last < 'A' || last > 'Z' {
			return last == ' ' && n > 1 && string(start) != "PRI "
		}
	}
	return false
}

// endTLS answers the guest as the host that was allowed, whatever name it asks for.
func (c *connection) endTLS(guest net.Conn) (*tls.Conn, error) {
	leaf, err := c.gate.pool.options.Authority.Leaf(c.host.String())
	if err == nil {
		err = c.gate.pool.ensureRoots()
	}
	if err != nil {
		c.disturb(DisturbedSecretUnavailable, err)
		return nil, err
	}
	secure := tls.Server(guest, &tls.Config{
		Certificates: []tls.Certificate{*leaf}, NextProtos: []string{"h2", "http/1.1"},
		MinVersion: tls.VersionTLS12, SessionTicketsDisabled: true,
	})
	if err := secure.HandshakeContext(c.ctx); err != nil {
		return nil, fmt.Errorf("TLS with the sandbox failed; its program may not trust the cluster's root: %w", err)
	}
	return secure, nil
}

// socketPair is a net.Pipe that buffers and can be half-closed.
func socketPair() (net.Conn, net.Conn, error) {
	syscall.ForkLock.RLock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(fds[0])
		syscall.CloseOnExec(fds[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, nil, fmt.Errorf("making a socket pair: %w", err)
	}
	a, b := os.NewFile(uintptr(fds[0]), "egress"), os.NewFile(uintptr(fds[1]), "egress")
	defer a.Close()
	defer b.Close()
	near, err := net.FileConn(a)
	if err != nil {
		return nil, nil, err
	}
	far, err := net.FileConn(b)
	if err != nil {
		_ = near.Close()
		return nil, nil, err
	}
	return near, far, nil
}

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
