package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

var (
	hostPattern  = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?(:[0-9]{1,5})?$`)
	labelPattern = regexp.MustCompile(`^([0-9]{1,5})-([a-z0-9]+)$`)
)

// CheckDomain checks Config.Domain.
func CheckDomain(domain string) error {
	if !hostPattern.MatchString(domain) {
		return fmt.Errorf("%q is not of the form HOST[:PORT]", domain)
	}
	return nil
}

func withoutPort(host string) string {
	host, _, _ = strings.Cut(host, ":")
	return strings.ToLower(strings.TrimSuffix(host, "."))
}

// addressOfHost reads PORT-ID.DOMAIN.
func (f *Front) addressOfHost(host string) (address, bool) {
	label, domain, _ := strings.Cut(withoutPort(host), ".")
	if domain == "" || domain != withoutPort(f.config.Domain) {
		return address{}, false
	}
	match := labelPattern.FindStringSubmatch(label)
	if match == nil {
		return address{}, false
	}
	return address{id: match[2], port: match[1]}, true
}

func maskedHost(mask, port string) string { return strings.ReplaceAll(mask, "${PORT}", port) }

// isPublic reports whether knowing a sandbox's id is enough to reach its ports.
func (f *Front) isPublic(lease api.Lease) bool {
	return f.config.Domain != "" && lease.Labels[privateLabel] == ""
}

// servePort passes a request, or a WebSocket, to a server in the sandbox.
func (f *Front) servePort(w http.ResponseWriter, r *http.Request, to address) {
	lease, tunnel, err := f.dial(r, to)
	if err != nil {
		failPort(w, to, err)
		return
	}
	defer tunnel.Close()
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always has it.
	proxy := httputil.ReverseProxy{
		FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		// A connection that was kept would keep the sandbox awake.
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return tunnelConn{tunnel}, nil },
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 1 << 20,
		},
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery = "http", "sandbox", r.URL.RawQuery
			p.Out.Host = cmp.Or(maskedHost(lease.Labels[hostLabel], to.port), r.Host)
			api.DropTrace(p.Out.Header)
			for _, name := range []string{sandboxHeader, portHeader, accessHeader, trafficHeader} {
				p.Out.Header.Del(name)
			}
		},
		ModifyResponse: func(reply *http.Response) error {
			if _, ownHost := f.addressOfHost(r.Host); !ownHost {
				// A header chose the sandbox, so the URL may be the dashboard's, and no cache may keep this for it.
				httpio.Inert(reply.Header)
				reply.Header.Set("Cache-Control", "no-store")
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			failPort(w, to, badGateway(fmt.Sprintf("The server on port %s gave no HTTP reply: %.200q", to.port, err)))
		},
	}
	proxy.ServeHTTP(w, r)
}

// dial connects to a port, if the request has the right to.
func (f *Front) dial(r *http.Request, to address) (api.Lease, api.Tunnel, error) {
	ctx := r.Context()
	port, err := strconv.ParseUint(to.port, 10, 16)
	if err != nil || port == 0 {
		return api.Lease{}, nil, api.Errorf(api.CodeInvalid, "the port must be from 1 to 65535, not %.20q", to.port)
	}
	var callers []tenants.Caller
	if p, ok := f.signer.credential(r.Header.Get(accessHeader)); ok && p.id == to.id {
		callers = append(callers, p.caller)
	} else if caller, fields, ok := f.signer.openFor(forTraffic, r.Header.Get(trafficHeader), 1); ok && fields[0] == to.id {
		callers = append(callers, caller)
	}
	hasToken := callers != nil
	if !hasToken {
		callers = f.access.everyTenant()
	}
	caller, lease, err := f.access.findAmong(ctx, callers, to.id)
	if err != nil {
		return lease, nil, err
	}
	if !hasToken && !f.isPublic(lease) {
		return lease, nil, api.Errorf(api.CodeForbidden, "the sandbox's ports are not public; send its token as %s or %s", trafficHeader, accessHeader)
	}
	client := f.config.Native.Client(caller)
	if lease.State == api.StatePaused && credentialOf(caller, lease).autoResume {
		if err := resumeSandbox(ctx, client, lease, defaultTimeout); err != nil {
			return lease, nil, err
		}
	} else if lease.State != api.StateRunning {
		return lease, nil, envd.ErrGone
	}
	tunnel, err := client.Dial(ctx, lease.ID, uint16(port))
	if api.CodeOf(err) == api.CodeNotFound {
		err = badGateway("The sandbox is running but port is not open") // The SDKs look for these words.
	}
	return lease, tunnel, err
}

type badGateway string

func (e badGateway) Error() string { return string(e) }

func failPort(w http.ResponseWriter, to address, err error) {
	why := failureOf(err)
	if errors.Is(err, envd.ErrGone) || why.Code == http.StatusNotFound || why.Code == http.StatusConflict {
		why.Code, why.Message = http.StatusBadGateway, "The sandbox was not found"
	} else if _, ok := errors.AsType[badGateway](err); ok {
		why.Code = http.StatusBadGateway
	}
	httpio.Reply(w, why.Code, map[string]any{"code": why.Code, "message": why.Message, "sandboxId": to.id})
}

// tunnelConn fits a tunnel to http.Transport, which sets no deadlines on it.
type tunnelConn struct{ api.Tunnel }

func (tunnelConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (tunnelConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (tunnelConn) SetDeadline(time.Time) error      { return nil }
func (tunnelConn) SetReadDeadline(time.Time) error  { return nil }
func (tunnelConn) SetWriteDeadline(time.Time) error { return nil }
