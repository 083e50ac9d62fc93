package egress

import (
	"compress/gzip"
	"compress/zlib"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/internal/egress/mask"
	"github.com/paddock-rl/paddock/internal/egress/secret"
)

// ReasonHeader marks a reply that the gate made up, and says why.
const ReasonHeader = "Paddock-Egress-Error"

// forwarder passes a guest's requests to one host, with that host's secrets put in.
type forwarder struct {
	*connection
	scheme    string
	secrets   []binding
	transport http.RoundTripper
}

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ended, status := f.gate.hooks.Requesting(Request{Method: r.Method, Scheme: f.scheme, Host: f.host.String(), Port: f.port}), 0
	defer func() { ended(status) }()
	fail := func(w http.ResponseWriter, code int, err error) {
		status = code
		f.fail(w, code, err)
	}
	if !f.isOwnHost(r.Host) {
		fail(w, http.StatusMisdirectedRequest, fmt.Errorf("%w: the request is for %.100q, but the connection is to %s", ErrRefused, r.Host, f.hostPort()))
		return
	}
	if r.Method == http.MethodConnect {
		fail(w, http.StatusMethodNotAllowed, fmt.Errorf("%w: CONNECT to a secret's host", ErrRefused))
		return
	}
	// Any other protocol would be a tunnel past the check of Host and past masking.
	if !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		r.Header.Del("Upgrade")
	}
	replacer, err := f.replacer(r.Context(), r.Header)
	if err != nil {
		// A guest that hangs up must not be able to blame the platform.
		if r.Context().Err() == nil {
			f.disturb(DisturbedSecretUnavailable, err)
			fail(w, http.StatusBadGateway, err)
			return
		}
		panic(http.ErrAbortHandler)
	}
	encoded := substitute(r.Header, replacer)
	masks := f.gate.pool.mask().With(encoded...)
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is
	proxy := httputil.ReverseProxy{
		Rewrite:       f.rewrite,
		Transport:     f.transport,
		FlushInterval: -1,
		ErrorLog:      silent,
		ModifyResponse: func(reply *http.Response) error {
			status = reply.StatusCode
			return maskReply(reply, masks)
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if r.Context().Err() != nil {
				panic(http.ErrAbortHandler)
			}
			if !errors.Is(err, ErrRefused) {
				err = errors.New(masks.String(err.Error()))
			}
			fail(w, http.StatusBadGateway, err)
		},
	}
	proxy.ServeHTTP(maskedWriter{w, masks}, r)
}

func (f *forwarder) isOwnHost(authority string) bool {
	u := url.URL{Host: authority}
	host, err := allow.ParseHost(u.Hostname())
	return err == nil && host == f.host && (u.Port() == "" || u.Port() == strconv.Itoa(int(f.port)))
}

func (f *forwarder) rewrite(r *httputil.ProxyRequest) {
	r.Out.URL.Scheme, r.Out.URL.Host = f.scheme, f.hostPort()
	// An opaque target would go out as an absolute URL, which overrides Host.
	r.Out.URL.Opaque = ""
	// ReverseProxy tidies these for the sake of servers behind it; here they are the guest's own.
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, ok := r.In.Header[name]; ok {
			r.Out.Header[name] = values
		}
	}
	// What is compressed cannot be masked.
	r.Out.Header.Set("Accept-Encoding", "identity")
	r.Out.Header.Del("Sec-WebSocket-Extensions")
}

func (f *forwarder) fail(w http.ResponseWriter, status int, err error) {
	f.note(err)
	reason := printable(err.Error())
	w.Header().Set(ReasonHeader, reason)
	http.Error(w, "paddock: "+reason, status)
}

// replacer reads the secrets whose placeholders are in h.
func (f *forwarder) replacer(ctx context.Context, h http.Header) (*strings.Replacer, error) {
	var pairs, used []string
	// One read for each path, so that a user name and its password belong together.
	read := map[string]secret.Fields{}
	for _, s := range f.secrets {
		if !mentions(h, s.placeholder) {
			continue
		}
		fields, ok := read[s.Path]
		if !ok {
			var err error
			if fields, err = f.gate.pool.vault.Read(ctx, s.Path); err != nil {
				return nil, fmt.Errorf("secret %s is unavailable: %w", s.Env, err)
			}
			read[s.Path] = fields
		}
		value, err := fields.Get(s.Field)
		if err != nil {
			return nil, fmt.Errorf("secret %s is unavailable: %w", s.Env, err)
		}
		// A value stored from a file often ends in a newline, which no header can carry.
		value = strings.TrimRight(value, "\r\n")
		f.gate.pool.remember(s.Env, value)
		pairs, used = append(pairs, s.placeholder, value), append(used, s.Env)
	}
	for _, env := range used {
		f.noteSecret(env)
	}
	return strings.NewReplacer(pairs...), nil
}

func mentions(h http.Header, placeholder string) bool {
	for name, values := range h {
		for _, value := range values {
			if !steers(name) && (strings.Contains(value, placeholder) || strings.Contains(basicAuth(value), placeholder)) {
				return true
			}
		}
	}
	return false
}

// steers reports whether net/http acts on a field itself. It would change the case of a secret
// there, or split it, and then quote it in an error.
func steers(name string) bool {
	return name == "Connection" || name == "Upgrade" || name == "Trailer" || name == "Te"
}

// substitute puts secrets into h, and returns the Basic credentials that now hold one.
func substitute(h http.Header, replacer *strings.Replacer) (encoded []string) {
	for name, values := range h {
		for i, value := range values {
			if steers(name) {
				continue
			}
			credentials := basicAuth(value)
			if filled := replacer.Replace(credentials); filled != credentials {
				token := base64.StdEncoding.EncodeToString([]byte(filled))
				values[i], encoded = "Basic "+token, append(encoded, token)
			} else {
				values[i] = replacer.Replace(value)
			}
		}
	}
	return encoded
}

// basicAuth returns the user:password in a header's value, or "".
func basicAuth(value string) string {
	scheme, token, _ := strings.Cut(value, " ")
	if !strings.EqualFold(scheme, "Basic") {
		return ""
	}
	credentials, err := base64.RawStdEncoding.DecodeString(strings.Trim(token, " ="))
	if err != nil {
		return ""
	}
	return string(credentials)
}

// maxZstdWindow is the limit that RFC 9659 sets for HTTP.
const maxZstdWindow = 8 << 20

// maskReply arranges that the guest reads reply without the secrets.
func maskReply(reply *http.Response, masks mask.Set) error {
	raw := reply.Body
	if reply.StatusCode == http.StatusSwitchingProtocols {
		conn, ok := raw.(io.ReadWriteCloser)
		if !ok || !strings.EqualFold(reply.Header.Get("Upgrade"), "websocket") {
			return errors.New("the upstream switched to a protocol other than WebSocket")
		}
		masks.Header(reply.Header)
		reply.Body = struct {
			io.Reader
			io.WriteCloser
		}{masks.WebSocket(conn), conn}
		return nil
	}
	plain, err := decode(reply)
	if err != nil {
		return err
	}
	reply.Body = &maskedBody{Reader: masks.Reader(plain), done: func() error {
		err := raw.Close()
		masks.Header(reply.Trailer)
		return err
	}}
	return nil
}

// decode returns the body of an upstream that compressed it although it was asked not to.
func decode(reply *http.Response) (io.Reader, error) {
	encoding := strings.ToLower(strings.Join(reply.Header.Values("Content-Encoding"), ","))
	empty := reply.ContentLength == 0 || reply.Request.Method == http.MethodHead ||
		reply.StatusCode == http.StatusNoContent || reply.StatusCode == http.StatusNotModified
	if encoding == "" || encoding == "identity" || empty {
		return reply.Body, nil
	}
	reply.Header.Del("Content-Encoding")
	reply.Header.Del("Content-Length")
	reply.ContentLength = -1
	switch encoding {
	case "gzip", "x-gzip":
		return gzip.NewReader(reply.Body)
	case "deflate":
		return zlib.NewReader(reply.Body)
	case "zstd":
		// With a concurrency of 1 the decoder starts no goroutine, and needs no Close.
		return zstd.NewReader(reply.Body, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	default:
		return nil, fmt.Errorf("the reply's Content-Encoding is not gzip, deflate or zstd, so it cannot be searched for secrets: %w", errors.ErrUnsupported)
	}
}

// maskedBody masks the trailers on Close, which ReverseProxy calls before it copies them.
type maskedBody struct {
	io.Reader
	done func() error
}

func (b *maskedBody) Close() error { return b.done() }

// maskedWriter masks the headers of final and informational replies alike.
type maskedWriter struct {
	http.ResponseWriter
	masks mask.Set
}

func (w maskedWriter) WriteHeader(status int) {
	w.masks.Header(w.Header())
	// net/http would add what the upstream left out.
	if _, ok := w.Header()["Content-Type"]; !ok && status >= http.StatusOK {
		w.Header()["Content-Type"] = nil
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w maskedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
