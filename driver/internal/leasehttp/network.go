package leasehttp

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/routes"
)

var networkHandlers = handlers{
	routes.SetEgress: withJSON(func(r request, body api.Egress) (any, error) {
		if body.Allow == nil {
			return nil, api.Errorf(api.CodeInvalid, "allow is required; [] is no network")
		}
		return r.lease.SetEgress(r.Context(), &body)
	}),
	routes.ResetEgress: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return r.lease.SetEgress(r.Context(), nil)
	}),
	routes.ListConnections: withJSON(func(r request, _ httpio.NoBody) (any, error) {
		return r.lease.Connections(r.Context())
	}),
	routes.OpenTunnel: tunnel,
	routes.CallPort:   proxyPort,
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, api.Errorf(api.CodeInvalid, "port must be from 1 to 65535, not %.20q", text)
	}
	return uint16(port), nil
}

// tunnel turns the request's connection into a TCP connection to a port in the sandbox.
func tunnel(w http.ResponseWriter, r request) error {
	port, err := parsePort(r.PathValue("port"))
	if err != nil {
		return err
	}
	if !strings.EqualFold(r.Header.Get("Upgrade"), api.TunnelProtocol) {
		return api.Errorf(api.CodeInvalid, "a tunnel needs the headers Connection: Upgrade and Upgrade: %s", api.TunnelProtocol)
	}
	var hijacked bool
	err = r.lease.Dial(r.Context(), port, func(server lease.Conn) error {
		caller, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return err
		}
		hijacked = true
		cut := func() { _, _ = caller.Close(), server.Close() }
		defer cut()
		defer context.AfterFunc(server.Life, cut)()
		_, _ = io.WriteString(caller, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: "+api.TunnelProtocol+"\r\n\r\n")

		pass := func(to io.Writer, from io.Reader) {
			_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, copyBytes))
			if half, ok := to.(interface{ CloseWrite() error }); err != nil || !ok || half.CloseWrite() != nil {
				cut()
			}
		}
		var inward sync.WaitGroup
		inward.Go(func() { pass(server, buffered) })
		pass(caller, server)
		inward.Wait()
		return nil
	})
	if hijacked {
		return nil
	}
	return err
}

// proxyPort passes a request, or a WebSocket, to an HTTP server in the sandbox.
func proxyPort(w http.ResponseWriter, r request) error {
	_, text, rest, _ := routes.SplitPort(r.URL.EscapedPath())
	port, err := parsePort(text)
	if err != nil {
		return err
	}
	var replied bool
	err = r.lease.Dial(r.Context(), port, func(server lease.Conn) (failure error) {
		_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/1.1 has it
		// The allocator sends no body until it is asked, and the server may reply before it reads.
		if r.Header.Get("Expect") != "" {
			w.WriteHeader(http.StatusContinue)
		}
		proxy := httputil.ReverseProxy{
			FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
			Transport: &http.Transport{
				DialContext:       func(context.Context, string, string) (net.Conn, error) { return portConn{server}, nil },
				DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 1 << 20,
			},
			Rewrite: func(p *httputil.ProxyRequest) {
				path, _ := url.PathUnescape(rest) // it was a part of a parsed URL
				p.Out.Host = "localhost:" + text
				p.Out.URL = &url.URL{Scheme: "http", Host: p.Out.Host, Path: path, RawPath: rest, RawQuery: r.URL.RawQuery}
				dropPlatformHeaders(p.Out.Header)
				p.Out.Header.Del("Expect")
				if value := r.Header.Get(api.SandboxAuthorization); value != "" {
					p.Out.Header.Set("Authorization", value)
				}
			},
			// The guest must not speak to the allocator in the node's name.
			ModifyResponse: func(reply *http.Response) error {
				dropPlatformHeaders(reply.Header)
				replied = true
				return nil
			},
			ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
				message := "the server on port " + text + " gave no HTTP reply: " + strconv.QuoteToASCII(err.Error())
				failure = cmp.Or[error](r.Context().Err(), &api.Error{Code: api.CodeConflict, Message: message, Fault: api.FaultGuest})
				if errors.Is(err, guest.ErrBroken) { // the lease knows whose fault that is
					failure = err
				}
			},
		}
		proxy.ServeHTTP(w, r.Request)
		return failure
	})
	if replied {
		return nil
	}
	return err
}

func dropPlatformHeaders(header http.Header) {
	for name := range header {
		if strings.HasPrefix(name, "Paddock-") || name == "Authorization" || name == api.SandboxAuthorization {
			delete(header, name)
		}
	}
}

// portConn fits a connection into the guest to http.Transport, which sets no deadlines on it.
type portConn struct{ lease.Conn }

func (portConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (portConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (portConn) SetDeadline(time.Time) error      { return nil }
func (portConn) SetReadDeadline(time.Time) error  { return nil }
func (portConn) SetWriteDeadline(time.Time) error { return nil }
