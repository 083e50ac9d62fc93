package egress_test

import (
	"bufio"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress"
)

func TestPolicyErrorsNameTheField(t *testing.T) {
	for want, spoil := range map[string]func(*egress.Policy){
		`egress.allow: entry "a b"`: func(p *egress.Policy) { p.Egress.Allow = []string{"a b"} },
		"egress.resolve":            func(p *egress.Policy) { p.Egress.Resolve = []string{"a.test=b.test"} },
		"egress.ca_file":            func(p *egress.Policy) { p.Egress.CAFile = "ca.pem" },
		"egress.max_connections":    func(p *egress.Policy) { p.Egress.MaxConnections = -1 },
		"egress.bandwidth_mbits":    func(p *egress.Policy) { p.Egress.BandwidthMbits = -1 },
		"secret[0].env":             func(p *egress.Policy) { p.Secrets[0].Env = "A=B" },
		"secret[1].env":             func(p *egress.Policy) { p.Secrets = append(p.Secrets, p.Secrets[0]) },
		"secret[0].path":            func(p *egress.Policy) { p.Secrets[0].Path = "a/../b" },
		"Vault token":               func(p *egress.Policy) { p.Secrets[0].Path = "auth/token/lookup-self" },
		"secret[0].field":           func(p *egress.Policy) { p.Secrets[0].Field = "" },
		"secret[0].hosts":           func(p *egress.Policy) { p.Secrets[0].Hosts = []string{"*"} },
		"cannot be reached":         func(p *egress.Policy) { p.Secrets[0].Hosts = []string{"a.test:443"} },
	} {
		p := egress.Policy{
			Egress:  egress.Config{Allow: []string{"*.test:8443"}},
			Secrets: []egress.Secret{{Env: "A", Path: "secret/data/a", Field: "a", Hosts: []string{"a.test"}}},
		}
		require.NoError(t, p.Validate())
		require.Empty(t, p.Privileged())
		spoil(&p)
		require.ErrorContains(t, p.Validate(), want)
	}
	for want, config := range map[string]egress.Config{
		"resolve": {Resolve: []string{"a=192.0.2.1"}}, "ca_file": {CAFile: "/a"}, "10.0.0.0/8": {Allow: []string{"10.0.0.0/8"}},
	} {
		require.Contains(t, egress.Policy{Egress: config}.Privileged(), want)
	}
	err := egress.Options{Proxy: "socks5://me:hunter2@proxy"}.Validate()
	require.ErrorContains(t, err, "proxy")
	require.NotContains(t, err.Error(), "hunter2")
}

// The resolver and the dialer are fakes: nothing here sends a packet.
func TestAddressGuard(t *testing.T) {
	for _, c := range []struct{ ceiling, lease, resolve, host, answers, dials string }{
		{ceiling: "a.test", host: "a.test", answers: "192.0.2.1", dials: "192.0.2.1:443"},
		{ceiling: "a.test", host: "a.test", answers: "10.0.0.1 192.0.2.1 ::1", dials: "192.0.2.1:443"},
		{ceiling: "*", host: "a.test", answers: "127.0.0.1 0.0.0.0 169.254.1.1 100.64.0.1 224.0.0.1 :: fe80::1 fd00::1"},
		{ceiling: "*", host: "a.test", answers: "::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::1"},
		{ceiling: "* 0.0.0.0/0", host: "10.0.0.1"},
		{ceiling: "a.test", host: "b.test"},
		{ceiling: "*", host: "0x0a000001"},
		{ceiling: "10.0.0.0/8", host: "10.0.0.1", dials: "10.0.0.1:443"},
		{ceiling: "a.test", resolve: "a.test=10.0.0.1", host: "a.test", dials: "10.0.0.1:443"},
		{ceiling: "a.test", resolve: "a.test=10.0.0.1", host: "10.0.0.1"},
		{ceiling: "a.test 10.0.0.0/8", lease: "a.test", host: "a.test", answers: "10.0.0.1", dials: "10.0.0.1:443"},
		{ceiling: "a.test 10.0.0.0/8:22", host: "a.test", answers: "10.0.0.1"},
		{ceiling: "* 10.0.0.0/8", lease: "*", host: "a.test", answers: "10.0.0.1"},
		{ceiling: "a.test", lease: "b.test", host: "b.test"},
	} {
		var lookups int
		var dials []string
		policy := egress.Policy{Egress: egress.Config{Allow: strings.Fields(c.ceiling), Resolve: strings.Fields(c.resolve)}}
		g := newGate(t, policy, egress.Options{
			Resolve: func(context.Context, string) (addrs []netip.Addr, _ error) {
				lookups++
				for text := range strings.FieldsSeq(c.answers) {
					addrs = append(addrs, netip.MustParseAddr(text))
				}
				return addrs, nil
			},
			Dial: func(_ context.Context, _, address string) (net.Conn, error) {
				dials = append(dials, address)
				return nil, errors.New("a fake")
			},
		}, "")
		if c.lease != "" {
			g.SetAllow(list(t, c.lease))
		}
		g.Lookup(c.host)
		_, err := g.Dial(t.Context(), c.host, 443)
		require.Equal(t, c.dials, strings.Join(dials, " "), "%+v", c)
		require.Equal(t, min(len(c.answers), 1), lookups, "%+v", c)
		require.Equal(t, c.dials == "", errors.Is(err, egress.ErrRefused), "%+v", c)
		require.Equal(t, c.dials == "", g.last().Verdict == egress.VerdictRefused, "%+v", c)
		require.NotEmpty(t, g.last().Reason)
		require.Zero(t, g.Open())
	}
}

func TestASilentAddressDoesNotHideTheNext(t *testing.T) {
	policy := egress.Policy{Egress: egress.Config{Allow: []string{"a.test"}, Resolve: []string{"a.test=192.0.2.1", "a.test=192.0.2.2"}}}
	g := newGate(t, policy, egress.Options{Dial: func(ctx context.Context, _, address string) (net.Conn, error) {
		if address == "192.0.2.1:443" {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		conn, _ := net.Pipe()
		return conn, nil
	}}, "")
	conn, err := g.Dial(t.Context(), "a.test", 443)
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	require.Equal(t, "192.0.2.2", g.last().Address)
}

// converse sends text, half-closes, and returns all that comes back.
func converse(t *testing.T, g *gate, host string, port uint16, text string) string {
	t.Helper()
	conn, err := g.Dial(t.Context(), host, port)
	require.NoError(t, err)
	defer conn.Close()
	go func() {
		io.WriteString(conn, text)
		conn.(interface{ CloseWrite() error }).CloseWrite()
	}()
	reply, err := io.ReadAll(conn)
	require.NoError(t, err)
	return string(reply)
}

func TestHalfCloseAndRecord(t *testing.T) {
	port := serveTCP(t, func(conn *net.TCPConn) {
		n, _ := io.Copy(io.Discard, conn)
		fmt.Fprint(conn, n)
	})
	g := newGate(t, onLoopback(port), egress.Options{}, "")
	require.Equal(t, []uint16{port}, g.Lookup("API.test."))
	require.Equal(t, "5", converse(t, g, "api.test", port, "hello"))
	r := g.last()
	require.False(t, r.EndedAt.Before(r.StartedAt))
	r.StartedAt, r.EndedAt = time.Time{}, time.Time{}
	require.Equal(t, egress.Record{Host: "api.test", Port: port, Address: "127.0.0.1", Verdict: egress.VerdictAllowed, BytesSent: 5, BytesReceived: 1}, r)
}

func TestSetAllowCutsAndLimitsHold(t *testing.T) {
	port := serveTCP(t, echo)
	policy := onLoopback(port)
	policy.Egress.MaxConnections = 2
	g := newGate(t, policy, egress.Options{}, "")
	kept, err := g.Dial(t.Context(), "api.test", port)
	require.NoError(t, err)
	cut, err := g.Dial(t.Context(), "other.test", port)
	require.NoError(t, err)
	_, err = g.Dial(t.Context(), "api.test", port)
	require.ErrorContains(t, err, "max_connections")

	g.SetAllow(list(t, at("api.test", port)))
	require.Equal(t, 1, g.Open())
	require.Equal(t, egress.VerdictCut, g.last().Verdict)
	_, err = io.ReadAll(cut)
	require.ErrorContains(t, err, "no longer allows")
	require.Nil(t, g.Lookup("other.test"))
	_, err = io.WriteString(kept, "a")
	require.NoError(t, err)
	_, err = kept.Read(make([]byte, 1))
	require.NoError(t, err)

	g.SetAllow(list(t, at("*", port)))
	require.Equal(t, "b", converse(t, g, "other.test", port, "b"))
	g.Close()
	require.Zero(t, g.Open())
	_, err = g.Dial(t.Context(), "api.test", port)
	require.ErrorIs(t, err, egress.ErrRefused)
}

func TestBandwidthCoversBothWays(t *testing.T) {
	port := serveTCP(t, echo)
	policy := onLoopback(port)
	policy.Egress.BandwidthMbits = 8
	g := newGate(t, policy, egress.Options{}, "")
	began, text := time.Now(), strings.Repeat("a", 250_000)
	require.Equal(t, text, converse(t, g, "api.test", port, text))
	require.Greater(t, time.Since(began), 350*time.Millisecond) // a floor, which load cannot break
}

func TestAFloodOfRefusalsIsCountedNotKept(t *testing.T) {
	g := newGate(t, egress.Policy{}, egress.Options{}, "")
	const flood = 20_000
	for i := range flood {
		require.Nil(t, g.Lookup(fmt.Sprintf("\x1b[2J%d.test", i)))
	}
	g.Close()
	records, _ := g.seen()
	require.Less(t, len(records), flood/10)
	var total int
	for _, r := range records {
		total += 1 + r.Omitted
		require.NotContains(t, r.Host+r.Reason, "\x1b")
	}
	require.Equal(t, flood, total)
}

func TestCompanyProxy(t *testing.T) {
	// It dials nothing: it greets with the target that it was asked for, and then echoes.
	port := serveTCP(t, func(conn *net.TCPConn) {
		request, err := http.ReadRequest(bufio.NewReader(conn))
		switch {
		case err != nil:
		case request.Header.Get("Proxy-Authorization") != "Basic bWU6cEBzcw==":
			fmt.Fprint(conn, "HTTP/1.1 407 No\r\n\r\n")
		case strings.HasSuffix(request.Host, ":80"):
			fmt.Fprint(conn, "HTTP/1.1 403 No\r\n\r\n")
		default:
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\n%s %s ", request.Method, request.Host)
			echo(conn)
		}
	})
	open := func(password string, resolves bool) *gate {
		return newGate(t, egress.Policy{Egress: egress.Config{Allow: []string{"a.test"}}}, egress.Options{
			Proxy: "http://me:" + password + "@" + at("127.0.0.1", port), ProxyResolves: resolves,
			Resolve: func(context.Context, string) ([]netip.Addr, error) {
				return []netip.Addr{netip.MustParseAddr("192.0.2.1")}, nil
			},
		}, "")
	}
	require.Equal(t, "CONNECT a.test:443 hi", converse(t, open("p%40ss", true), "a.test", 443, "hi"))
	g := open("p%40ss", false)
	require.Equal(t, "CONNECT 192.0.2.1:443 hi", converse(t, g, "a.test", 443, "hi"))
	_, err := g.Dial(t.Context(), "a.test", 80)
	require.ErrorContains(t, err, "403")
	_, disturbed := g.seen()
	require.Empty(t, disturbed, "the guest chose that host")

	g = open("hunter2", false)
	_, err = g.Dial(t.Context(), "a.test", 443)
	require.NotContains(t, err.Error(), "hunter2")
	_, disturbed = g.seen()
	require.Equal(t, []string{egress.DisturbedProxyUnavailable}, disturbed)
}

func TestCompanyProxyOverTLS(t *testing.T) {
	proxy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
		text, _ := io.ReadAll(buffered)
		fmt.Fprintf(conn, "%s %s %s", r.Host, r.Header.Get("Proxy-Authorization"), text)
	}))
	proxy.Config.ErrorLog = log.New(io.Discard, "", 0)
	proxy.StartTLS()
	defer proxy.Close()
	roots := x509.NewCertPool()
	roots.AddCert(proxy.Certificate())
	open := func(roots *x509.CertPool) *gate {
		return newGate(t, egress.Policy{Egress: egress.Config{Allow: []string{"a.test"}}}, egress.Options{
			Proxy: "https://me:pw@" + proxy.Listener.Addr().String(), ProxyResolves: true, ProxyRoots: roots,
		}, "")
	}
	unavailable := func(g *gate) {
		_, err := g.Dial(t.Context(), "a.test", 443)
		require.EqualError(t, err, "the node's proxy is unavailable")
		_, disturbed := g.seen()
		require.Equal(t, []string{egress.DisturbedProxyUnavailable}, disturbed)
	}
	require.Equal(t, "a.test:443 Basic bWU6cHc= hi", converse(t, open(roots), "a.test", 443, "hi"))
	unavailable(open(nil))
	proxy.Close()
	unavailable(open(roots))
}
