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
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/egress/allow"
)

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
