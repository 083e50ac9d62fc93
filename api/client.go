package api

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	_ "embed"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	"go.opentelemetry.io/otel/propagation"
)

// DefaultRetryFor outlasts the restart of an allocator or a driver, and the time it takes to declare a node lost.
const DefaultRetryFor = time.Minute

// Config says how to reach a cluster.
type Config struct {
	// Addr is an allocator's URL. A bare host:port means http.
	Addr  string
	Token string
	// CAFile has the certificates to trust for HTTPS, in place of the system's. It does not apply to HTTPClient.
	CAFile string
	// HTTPClient is optional. It should have no Timeout, since a call lasts as long as its command.
	HTTPClient *http.Client
	// RetryFor is how long a call waits out an outage. Zero means DefaultRetryFor; a negative value, not at all.
	RetryFor time.Duration
}

// ConfigFromEnv reads PADDOCK_ADDR, PADDOCK_TOKEN and PADDOCK_CA_FILE.
func ConfigFromEnv() Config {
	return Config{
		Addr:   strings.TrimSpace(os.Getenv("PADDOCK_ADDR")),
		Token:  strings.TrimSpace(os.Getenv("PADDOCK_TOKEN")),
		CAFile: os.Getenv("PADDOCK_CA_FILE"),
	}
}

// Client calls the HTTP API. It is safe for concurrent use.
//
// A call fails with an *Error, or with the cause of its context. Over a dropped connection or an
// unavailable reply it is repeated, a POST under the same Idempotency-Key, so that nothing runs twice.
// The few calls that no key makes safe are sent once, and their methods say so.
// The OpenTelemetry span of its context, if there is one, becomes the parent of the cluster's spans.
type Client struct {
	addr     string
	token    string
	http     *http.Client
	retryFor time.Duration
	// reached is set by the first reply. Until then, failing to connect more likely means a wrong address than a restart.
	reached atomic.Bool
}

// NewClient checks config. It makes no call.
func NewClient(config Config) (*Client, error) {
	addr := config.Addr
	if addr == "" {
		return nil, Errorf(CodeInvalid, "no cluster address: set PADDOCK_ADDR, or source the env file that 'paddock dev' writes")
	}
	if !strings.Contains(addr, "://") {
		addr = "http://" + addr
	}
	u, err := url.Parse(addr)
	if err != nil || u.Hostname() == "" || (u.Scheme != "http" && u.Scheme != "https") || strings.ContainsAny(addr, "?#@") {
		return nil, Errorf(CodeInvalid, "the cluster address %q is not of the form http://HOST:PORT", config.Addr)
	}
	if strings.ContainsFunc(config.Token, unicode.IsControl) {
		return nil, Errorf(CodeInvalid, "the token holds a control character: check PADDOCK_TOKEN")
	}
	if config.CAFile != "" && config.HTTPClient == nil && u.Scheme == "https" {
		if config.HTTPClient, err = trusting(config.CAFile); err != nil {
			return nil, err
		}
	}
	return &Client{
		addr:     strings.TrimRight(u.String(), "/"),
		token:    config.Token,
		http:     cmp.Or(config.HTTPClient, sharedHTTPClient),
		retryFor: cmp.Or(config.RetryFor, DefaultRetryFor),
	}, nil
}

var sharedHTTPClient = &http.Client{
	// The API never redirects, and following one would turn a POST into a GET.
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	Transport: &http.Transport{
		Proxy:               http.ProxyFromEnvironment,
		DialContext:         (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		TLSHandshakeTimeout: 10 * time.Second,
		IdleConnTimeout:     time.Minute,
		MaxIdleConnsPerHost: MaxGroup, // each episode in flight has a connection
		DisableCompression:  true,
	},
}

// trusting returns a client like the shared one, with other roots.
func trusting(caFile string) (*http.Client, error) {
	pem, err := os.ReadFile(caFile)
	if err != nil {
		return nil, Errorf(CodeInvalid, "cannot read the CA's certificates (check PADDOCK_CA_FILE): %v", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, Errorf(CodeInvalid, "%s holds no certificate in PEM (check PADDOCK_CA_FILE)", caFile)
	}
	client, transport := *sharedHTTPClient, sharedHTTPClient.Transport.(*http.Transport).Clone()
	transport.TLSClientConfig, client.Transport = &tls.Config{RootCAs: roots}, transport
	return &client, nil
}

// ReadError returns the *Error in a reply that is not a success, and leaves the body open.
// For a reply from something else, such as a proxy, it makes one up from the status.
func ReadError(resp *http.Response) error {
	text, err := io.ReadAll(io.LimitReader(resp.Body, 1<<20))
	if err != nil {
		return Errorf(CodeUnavailable, "the reply (%s) was cut short: %v", resp.Status, err)
	}
	var body ErrorBody
	if json.Unmarshal(text, &body) == nil && body.Error != nil && body.Error.Code != "" {
		return body.Error
	}
	code := CodeInvalid
	switch status := resp.StatusCode; {
	case status == http.StatusUnauthorized:
		code = CodeUnauthorized
	case status == http.StatusForbidden:
		code = CodeForbidden
	case status == http.StatusRequestEntityTooLarge:
		code = CodeTooLarge
	case status == http.StatusRequestTimeout, status == http.StatusTooManyRequests, status >= http.StatusInternalServerError:
		code = CodeUnavailable
	}
	return foreignReply(code, "%s %.200q", resp.Status, strings.TrimSpace(string(text)))
}

// foreignReply blames the platform whatever the code: neither the guest nor the request was judged.
func foreignReply(code Code, format string, args ...any) *Error {
	e := Errorf(code, "the reply is not one of Paddock's, so check the address: "+format, args...)
	e.Fault = FaultPlatform
	return e
}

// SendTrace names the OpenTelemetry span of ctx, if it has one, in the headers traceparent and tracestate.
func SendTrace(ctx context.Context, header http.Header) {
	propagation.TraceContext{}.Inject(ctx, propagation.HeaderCarrier(header))
}

// DropTrace takes a caller's trace off a request that goes into a sandbox.
func DropTrace(header http.Header) {
	for _, name := range []string{"Traceparent", "Tracestate", "Baggage"} {
		delete(header, name)
	}
}

// OpenAPI is the description of the HTTP API, in YAML. The table of routes is generated from it, and tests hold
// it to this package's types.
//
//go:embed openapi.yaml
var OpenAPI string
