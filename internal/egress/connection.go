package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/internal/egress/allow"
)

// connection is the guest's end of one connection: it counts, throttles and can be cut.
type connection struct {
	// Conn is the upstream, or the near end of an interceptor.
	net.Conn

	gate *Gate
	host allow.Host
	port uint16
	addr netip.Addr // what was dialled; guarded by gate.mu

	// Ending ctx ends the connection; ended is closed once it is recorded.
	ctx    context.Context
	cancel context.CancelCauseFunc
	ended  chan struct{}
	// workers counts the goroutines of an interceptor.
	workers sync.WaitGroup

	// report is what Hooks.Connecting returned.
	report func(Record)

	sent, received atomic.Int64

	mu     sync.Mutex
	record Record
}

func newConnection(g *Gate, host allow.Host, port uint16) *connection {
	c := &connection{gate: g, host: host, port: port, ended: make(chan struct{})}
	c.record = Record{Host: host.String(), Port: port, Verdict: VerdictAllowed, StartedAt: time.Now()}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	return c
}

// start makes the connection. However it ends, finish runs once.
func (c *connection) start(ctx context.Context) error {
	c.report = c.gate.hooks.Connecting()
	stop := context.AfterFunc(ctx, func() { c.cancel(context.Canceled) })
	err := c.connect()
	stop()
	if err != nil {
		if c.ctx.Err() != nil {
			err = context.Cause(c.ctx)
		}
		c.note(err)
		c.cancel(err)
		c.finish()
		return err
	}
	context.AfterFunc(c.ctx, func() {
		_ = c.Conn.Close()
		c.finish()
	})
	return nil
}

func (c *connection) connect() error {
	if err := c.gate.dials.Wait(c.ctx); err != nil {
		return err
	}
	upstream, err := c.dial(c.ctx)
	if err != nil {
		return err
	}
	var secrets []binding
	for _, s := range c.gate.pool.secrets {
		if s.hosts.Allows(c.host, c.port) {
			secrets = append(secrets, s)
		}
	}
	if len(secrets) == 0 {
		c.Conn = upstream
		return nil
	}
	near, far, err := socketPair()
	if err != nil {
		_ = upstream.Close()
		return err
	}
	c.Conn = near
	c.workers.Go(func() { c.intercept(far, upstream, secrets) })
	return nil
}

func (c *connection) finish() {
	c.workers.Wait()
	c.mu.Lock()
	r := c.record
	c.mu.Unlock()
	switch cause := context.Cause(c.ctx); {
	case errors.Is(cause, errCut):
		r.Verdict, r.Reason = VerdictCut, cause.Error()
	case r.Reason == "" && !errors.Is(cause, net.ErrClosed):
		r.Reason = printable(cause.Error())
	}
	r.BytesSent, r.BytesReceived, r.EndedAt = c.sent.Load(), c.received.Load(), time.Now()
	c.gate.leave(c, r)
}

// note puts the first thing that went wrong on the record. err must hold no secret.
func (c *connection) note(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.record.Reason != "" {
		return
	}
	c.record.Verdict, c.record.Reason = VerdictFailed, printable(err.Error())
	if errors.Is(err, ErrRefused) {
		c.record.Verdict = VerdictRefused
	}
}

func (c *connection) noteSecret(env string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Contains(c.record.Secrets, env) {
		c.record.Secrets = append(c.record.Secrets, env)
	}
}

// disturb reports a failure of the platform's. It must be called before the guest can see the failure.
func (c *connection) disturb(code string, err error) {
	c.gate.pool.options.Logger.Warn("egress failed", "code", code, "host", c.host.String(), "error", err)
	c.gate.hooks.Disturbed(code)
}

func (c *connection) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p[:c.piece(len(p))])
	if cause := c.throttle(n); cause != nil {
		return 0, cause
	}
	c.received.Add(int64(n))
	if err != nil && !errors.Is(err, io.EOF) && !isTimeout(err) {
		c.cancel(err)
	}
	return n, err
}

func (c *connection) Write(p []byte) (int, error) {
	var written int
	for written < len(p) {
		size := c.piece(len(p) - written)
		if cause := c.throttle(size); cause != nil {
			return written, cause
		}
		// Counted first, since the reply can end the connection before Write returns.
		c.sent.Add(int64(size))
		n, err := c.Conn.Write(p[written : written+size])
		c.sent.Add(int64(n - size))
		written += n
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

// piece returns how many of n bytes may pass in one step.
func (c *connection) piece(n int) int {
	if c.gate.bandwidth == nil {
		return n
	}
	return min(n, c.gate.bandwidth.Burst())
}

// throttle waits for n bytes of bandwidth, and returns why the connection has ended if it has.
func (c *connection) throttle(n int) error {
	if c.gate.bandwidth != nil {
		_ = c.gate.bandwidth.WaitN(c.ctx, n) // fails only when ctx ends
	}
	return context.Cause(c.ctx)
}

// CloseWrite tells the upstream that the guest will send no more.
func (c *connection) CloseWrite() error { return closeWrite(c.Conn) }

// Close returns once the connection is recorded.
func (c *connection) Close() error {
	c.cancel(net.ErrClosed)
	<-c.ended
	return nil
}

func closeWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return fmt.Errorf("half-closing a %T: %w", conn, errors.ErrUnsupported)
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}

const (
	dialTimeout = 30 * time.Second
	// stagger is how long one address has before the next is tried beside it.
	stagger      = 250 * time.Millisecond
	maxAddresses = 8
)

// errProxy marks failures of the operator's proxy itself.
var errProxy = errors.New("the node's proxy is unavailable")

func systemResolve(ctx context.Context, name string) ([]netip.Addr, error) {
	if strings.Contains(name, ".") {
		name += "." // or the node's search domains would make it another name
	}
	return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
}

// guard says why host may not be reached at addr, or returns nil. It needs g.mu.
func (g *Gate) guard(host allow.Host, addr netip.Addr, port uint16) error {
	if allow.Public(addr) || g.pool.fixed[host] != nil {
		return nil
	}
	// "*" means public hosts, so it gains nothing from a network that only the ceiling has.
	network := allow.HostOf(addr)
	if g.list.Allows(network, port) || g.list.Names(host, port) && g.pool.ceiling.Allows(network, port) {
		return nil
	}
	return fmt.Errorf("%w: %s is not a public address, and the pool names it neither by CIDR nor by resolve", ErrRefused, host)
}

// dial resolves c's host and connects to an address that passed the guard.
func (c *connection) dial(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := c.dialChecked(ctx)
	if !errors.Is(err, errProxy) {
		return conn, err
	}
	if !errors.Is(ctx.Err(), context.Canceled) {
		c.disturb(DisturbedProxyUnavailable, err)
	}
	return nil, errProxy // the rest names the proxy, and is for the log alone
}

func (c *connection) dialChecked(ctx context.Context) (net.Conn, error) {
	g, pool := c.gate, c.gate.pool
	addrs := pool.fixed[c.host]
	switch {
	case c.host.Addr().IsValid():
		addrs = []netip.Addr{c.host.Addr()}
	case addrs != nil:
	case pool.options.ProxyResolves:
		return pool.dial(ctx, c.hostPort())
	default:
		var err error
		if addrs, err = pool.options.Resolve(ctx, c.host.String()); err != nil {
			if dns, ok := errors.AsType[*net.DNSError](err); ok {
				err = errors.New(dns.Err) // without the address of the node's name server
			}
			return nil, fmt.Errorf("resolving %s: %w", c.host, err)
		}
	}
	var passed []netip.AddrPort
	refusal := fmt.Errorf("%s has no address", c.host)
	g.mu.Lock()
	for _, addr := range addrs {
		if err := g.guard(c.host, addr, c.port); err != nil {
			refusal = err
		} else if len(passed) < maxAddresses {
			passed = append(passed, netip.AddrPortFrom(addr.Unmap(), c.port))
		}
	}
	g.mu.Unlock()
	if len(passed) == 0 {
		return nil, refusal
	}
	conn, addr, err := pool.dialFirst(ctx, passed)
	if err != nil {
		return nil, err
	}
	// The list may have changed meanwhile. From here on SetAllow sees the address.
	g.mu.Lock()
	c.addr, err = addr, g.guard(c.host, addr, c.port)
	g.mu.Unlock()
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	c.mu.Lock()
	c.record.Address = addr.String()
	c.mu.Unlock()
	return conn, nil
}

func (c *connection) hostPort() string {
	return net.JoinHostPort(c.host.String(), strconv.Itoa(int(c.port)))
}

// dialFirst returns the first of addrs that answers, so that a dead one costs little.
func (p *Pool) dialFirst(ctx context.Context, addrs []netip.AddrPort) (winner net.Conn, addr netip.Addr, failure error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var mu sync.Mutex
	var attempts sync.WaitGroup
	for _, candidate := range addrs {
		done := make(chan struct{})
		attempts.Go(func() {
			defer close(done)
			conn, err := p.dial(ctx, candidate.String())
			mu.Lock()
			defer mu.Unlock()
			switch {
			case err != nil:
				failure = cmp.Or(failure, err)
			case winner != nil:
				_ = conn.Close()
			default:
				winner, addr = conn, candidate.Addr()
				cancel()
			}
		})
		select {
		case <-done:
		case <-ctx.Done():
		case <-time.After(stagger):
		}
		if ctx.Err() != nil {
			break
		}
	}
	attempts.Wait()
	if winner != nil {
		failure = nil
	}
	return winner, addr, failure
}

// dial connects to address, through the operator's proxy if there is one.
func (p *Pool) dial(ctx context.Context, address string) (net.Conn, error) {
	if p.proxy == nil {
		return p.options.Dial(ctx, "tcp", address)
	}
	conn, err := p.options.Dial(ctx, "tcp", net.JoinHostPort(p.proxy.Hostname(), cmp.Or(p.proxy.Port(), p.proxy.Scheme)))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errProxy, err)
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	tunnel, err := p.tunnel(ctx, conn, address)
	if !stop() {
		// A proxy that waits on a silent host is not at fault, and the guest chose the host.
		err = fmt.Errorf("connecting to %s through the node's proxy: %w", address, ctx.Err())
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return tunnel, nil
}

func (p *Pool) tunnel(ctx context.Context, conn net.Conn, address string) (net.Conn, error) {
	if p.proxy.Scheme == "https" {
		secure := tls.Client(conn, &tls.Config{ServerName: p.proxy.Hostname(), RootCAs: p.options.ProxyRoots, MinVersion: tls.VersionTLS12})
		if err := secure.HandshakeContext(ctx); err != nil {
			return nil, fmt.Errorf("%w: %w", errProxy, err)
		}
		conn = secure
	}
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	if user := p.proxy.User; user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(conn); err != nil {
		return nil, fmt.Errorf("%w: %w", errProxy, err)
	}
	reader := bufio.NewReader(conn)
	reply, err := http.ReadResponse(reader, request) //nolint:bodyclose // its body is the tunnel
	if broken, ok := errors.AsType[*net.OpError](err); ok {
		err = broken.Err // without the proxy's address
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("the node's proxy did not connect to %s: %w", address, err)
	case reply.StatusCode == http.StatusProxyAuthRequired:
		return nil, fmt.Errorf("%w: it refused the node's user and password", errProxy)
	case reply.StatusCode/100 != 2:
		return nil, fmt.Errorf("the node's proxy answered %d for %s", reply.StatusCode, address)
	}
	return &replayed{conn, reader}, nil
}

// replayed is a connection whose first bytes have been read into a buffer.
type replayed struct {
	net.Conn
	reader io.Reader
}

func (r *replayed) Read(p []byte) (int, error) { return r.reader.Read(p) }
func (r *replayed) CloseWrite() error          { return closeWrite(r.Conn) }
