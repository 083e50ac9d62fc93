package api

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"math"
	mathrand "math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/routes"
)

// request is one call of a route, with all that it takes to send it again.
type request struct {
	route *routes.Route
	// args fill in the parameters of the route's path.
	args  []string
	query url.Values
	// The body is json, or else raw.
	json any
	raw  io.Reader
	// once forbids a repeat of a request that may have arrived. It starts as the route's Once.
	once bool
	// upgrade names the protocol that the connection is to be switched to.
	upgrade string
}

// to returns a request to route, with args for the parameters of its path.
func to(route *routes.Route, args ...string) request {
	return request{route: route, args: args, once: route.Once}
}

func (r request) withQuery(query url.Values) request {
	r.query = query
	return r
}

func (r request) withJSON(body any) request {
	r.json = body
	return r
}

func (r request) withBytes(body io.Reader) request {
	r.raw = body
	return r
}

// optional returns a query with one parameter, or with none if value is empty.
func optional(name, value string) url.Values {
	if value == "" {
		return url.Values{}
	}
	return url.Values{name: {value}}
}

type idempotencyKey struct{}

// WithIdempotencyKey makes a call use key in place of a random one. The empty key sends none, which is
// safe only with a client that repeats no call.
func WithIdempotencyKey(ctx context.Context, key string) context.Context {
	return context.WithValue(ctx, idempotencyKey{}, key)
}

// fetch makes a call whose reply is JSON.
func fetch[T any](ctx context.Context, c *Client, call request) (T, error) {
	var reply T
	err := c.send(ctx, call, func(resp *http.Response) error {
		defer resp.Body.Close()
		text, err := io.ReadAll(resp.Body)
		if err != nil {
			return c.dropped(err)
		}
		if err := json.Unmarshal(text, &reply); err != nil {
			return foreignReply(CodeInvalid, "%v", err)
		}
		return nil
	})
	return reply, err
}

// fetchPages returns the items of every page of a list. split returns a page's items and the cursor of the next.
func fetchPages[Page, Item any](ctx context.Context, c *Client, call request, split func(Page) ([]Item, string)) ([]Item, error) {
	all := []Item{}
	call.query.Set("limit", "1000")
	for {
		page, err := fetch[Page](ctx, c, call)
		if err != nil {
			return nil, err
		}
		items, next := split(page)
		all = append(all, items...)
		if next == "" {
			return all, nil
		}
		call.query.Set("next", next)
	}
}

// do makes a call whose reply is empty.
func (c *Client) do(ctx context.Context, call request) error {
	return c.send(ctx, call, func(resp *http.Response) error {
		_ = resp.Body.Close()
		return nil
	})
}

// open makes a call whose reply is a stream.
func (c *Client) open(ctx context.Context, call request) (io.ReadCloser, error) {
	var body io.ReadCloser
	err := c.send(ctx, call, func(resp *http.Response) error {
		body = &download{ReadCloser: resp.Body, ctx: ctx, client: c}
		return nil
	})
	return body, err
}

// send repeats call until accept, which owns the body, has taken a successful reply.
func (c *Client) send(ctx context.Context, call request, accept func(*http.Response) error) error {
	req, err := c.newRequest(ctx, call)
	if err != nil {
		return err
	}
	repeatable := !call.once && (req.Body == nil || req.GetBody != nil)
	budget := retryBudget{left: c.retryFor}
	for {
		began := time.Now()
		resp, err := c.http.Do(req)
		again := repeatable
		if err != nil {
			again, err = c.unanswered(err, repeatable)
		} else {
			c.reached.Store(true)
			if resp.StatusCode/100 != 2 && resp.StatusCode != http.StatusSwitchingProtocols {
				err = ReadError(resp)
				_ = resp.Body.Close()
			} else if err = accept(resp); err == nil {
				return nil
			}
		}
		if again && CodeOf(err) == CodeUnavailable && budget.wait(ctx, began) {
			req = req.Clone(ctx)
			if req.GetBody != nil {
				req.Body, _ = req.GetBody() // setBody's cannot fail
			}
			continue
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	}
}

// unanswered explains an attempt that got no reply, and says whether another might.
func (c *Client) unanswered(err error, repeatable bool) (again bool, explained error) {
	if e, ok := errors.AsType[*url.Error](err); ok {
		err = e.Err
	}
	if e, ok := errors.AsType[sourceError](err); ok {
		return false, Errorf(CodeInvalid, "reading what was to be sent: %v", e.error)
	}
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return false, Errorf(CodeUnavailable, "cannot reach Paddock at %s: %v; set PADDOCK_CA_FILE to its CA's certificate", c.addr, err)
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok || errors.Is(err, http.ErrSchemeMismatch) {
		return false, Errorf(CodeUnavailable, "cannot reach Paddock at %s: %v", c.addr, err)
	}
	if e, ok := errors.AsType[*net.OpError](err); ok && (e.Op == "dial" || e.Op == "proxyconnect") {
		return c.reached.Load(), Errorf(CodeUnavailable, "cannot reach Paddock at %s (%v): is it running, and is the address right?", c.addr, e.Err)
	}
	return repeatable, c.dropped(err)
}

func (c *Client) dropped(err error) error {
	return Errorf(CodeUnavailable, "lost the connection to %s: %v", c.addr, err)
}

func (c *Client) newRequest(ctx context.Context, call request) (*http.Request, error) {
	for _, arg := range call.args {
		// These would name another route.
		if arg == "" || arg == "." || arg == ".." {
			return nil, Errorf(CodeInvalid, "%q is not an id", arg)
		}
	}
	target := c.addr + call.route.Expand(call.args)
	if len(call.query) > 0 {
		target += "?" + call.query.Encode()
	}
	req, err := http.NewRequestWithContext(ctx, call.route.Method, target, nil)
	if err != nil {
		return nil, Errorf(CodeInvalid, "making the request: %v", err)
	}
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	SendTrace(ctx, req.Header)
	if call.route.Method == http.MethodPost && !call.once {
		if key, chosen := ctx.Value(idempotencyKey{}).(string); !chosen {
			req.Header.Set("Idempotency-Key", rand.Text())
		} else if key != "" {
			req.Header.Set("Idempotency-Key", key)
		}
	}
	if call.upgrade != "" {
		req.Header.Set("Connection", "Upgrade")
		req.Header.Set("Upgrade", call.upgrade)
	}
	switch {
	case call.json != nil:
		text, err := json.Marshal(call.json)
		if err != nil {
			return nil, Errorf(CodeInvalid, "making the request: %v", err)
		}
		req.Header.Set("Content-Type", "application/json")
		setBody(req, bytes.NewReader(text))
	case call.raw != nil:
		req.Header.Set("Content-Type", "application/octet-stream")
		setBody(req, call.raw)
	case call.once:
		// net/http repeats a GET by itself, unless it has a body that cannot be rewound. An empty one is not sent.
		req.Body = source{strings.NewReader("")}
	}
	return req, nil
}

// setBody makes the body one that can be sent again, if r allows it. Each attempt then has a
// position of its own, since the transport may still be reading for the one before.
func setBody(req *http.Request, r io.Reader) {
	req.Body = source{r}
	file, ok := r.(interface {
		io.ReaderAt
		io.Seeker
	})
	if !ok {
		return
	}
	start, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return
	}
	size := math.MaxInt64 - start // files under /proc claim to be empty
	if end, err := file.Seek(0, io.SeekEnd); err == nil && end > start {
		size = end - start
		req.ContentLength = size
	}
	req.GetBody = func() (io.ReadCloser, error) {
		if memory, ok := r.(*bytes.Reader); ok && start == 0 {
			// The transport sends a body that it knows to be in memory in one write with the headers.
			clone := *memory
			_, err := clone.Seek(0, io.SeekStart)
			return io.NopCloser(&clone), err
		}
		return source{io.NewSectionReader(file, start, size)}, nil
	}
	req.Body, _ = req.GetBody()
}

// source is a request's body. It marks its errors, which are the caller's and not the network's.
type source struct{ io.Reader }

type sourceError struct{ error }

func (s source) Read(p []byte) (int, error) {
	n, err := s.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = sourceError{err}
	}
	return n, err
}

func (source) Close() error { return nil }

// download is a reply's body, with errors like those of a call.
type download struct {
	io.ReadCloser
	ctx    context.Context
	client *Client
}

func (d *download) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	switch {
	case err == nil || errors.Is(err, io.EOF):
		return n, err
	case d.ctx.Err() != nil:
		return n, context.Cause(d.ctx)
	default:
		return n, d.client.dropped(err)
	}
}

// retryBudget is what remains of a call's time for outages.
type retryBudget struct {
	left  time.Duration
	pause time.Duration
}

const (
	firstPause   = 20 * time.Millisecond
	longestPause = time.Second
	// attemptCost is the most that an attempt counts for. A longer one was mostly waiting for its command.
	attemptCost = 5 * time.Second
)

// wait pauses after a failed attempt, and reports whether to make another.
func (b *retryBudget) wait(ctx context.Context, began time.Time) bool {
	if b.left <= 0 {
		return false
	}
	b.pause = min(max(2*b.pause, firstPause), longestPause)
	pause := b.pause/2 + mathrand.N(b.pause/2)
	b.left -= pause + min(time.Since(began), attemptCost)
	return clock.Sleep(ctx, pause) == nil
}
