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
)

// call is one request, with all that it takes to send it again.
type call struct {
	method string
	// path is the segments after /v1.
	path  []string
	query url.Values
	// The body is json, or else raw.
	json any
	raw  io.Reader
	// once forbids a repeat of a request that may have arrived.
	once bool
	// upgrade names the protocol that the connection is to be switched to.
	upgrade string
}

type idempotencyKey struct{}

// WithIdempotencyKey makes a call use key in place of a random one. The empty key sends none, which is
// safe only with a client that repeats no call.
func WithIdempotencyKey(ctx context.Context, key string) context.Context {
	return context.WithValue(ctx, idempotencyKey{}, key)
}

func leasePath(id string, rest ...string) []string {
	return append([]string{"leases", id}, rest...)
}

// fetch makes a call whose reply is JSON.
func fetch[T any](ctx context.Context, c *Client, call call) (T, error) {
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

// do makes a call whose reply is empty.
func (c *Client) do(ctx context.Context, call call) error {
	return c.send(ctx, call, func(resp *http.Response) error {
		_ = resp.Body.Close()
		return nil
	})
}

// open makes a call whose reply is a stream.
func (c *Client) open(ctx context.Context, call call) (io.ReadCloser, error) {
	var body io.ReadCloser
	err := c.send(ctx, call, func(resp *http.Response) error {
		body = &download{ReadCloser: resp.Body, ctx: ctx, client: c}
		return nil
	})
	return body, err
}

// send repeats call until accept, which owns the body, has taken a successful reply.
func (c *Client) send(ctx context.Context, call call, accept func(*http.Response) error) error {
	req, err := c.newRequest(ctx, call)
	if err != nil {
		return err
	}
	repeatable := !call.once && (req.Body == nil || req.GetBody != nil)
	patience := patience{left: c.retryFor}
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
		if again && CodeOf(err) == CodeUnavailable && patience.wait(ctx, began) {
			req = req.Clone(ctx)
			if req.GetBody != nil {
				req.Body, _ = req.GetBody() // ours cannot fail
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

func (c *Client) newRequest(ctx context.Context, call call) (*http.Request, error) {
	segments := []string{c.addr, "v1"}
	for _, segment := range call.path {
		// These would name another route.
		if segment == "" || segment == "." || segment == ".." {
			return nil, Errorf(CodeInvalid, "%q is not an id", segment)
		}
		segments = append(segments, url.PathEscape(segment))
	}
	target := strings.Join(segments, "/")
	if len(call.query) > 0 {
		target += "?" + call.query.Encode()
	}
	req, err := http.NewRequestWithContext(ctx, call.method, target, nil)
	if err != nil {
		return nil, Errorf(CodeInvalid, "making the request: %v", err)
	}
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	SendTrace(ctx, req.Header)
	if call.method == http.MethodPost && !call.once {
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

// patience is what remains of a call's time for outages.
type patience struct {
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
func (p *patience) wait(ctx context.Context, began time.Time) bool {
	if p.left <= 0 {
		return false
	}
	p.pause = min(max(2*p.pause, firstPause), longestPause)
	pause := p.pause/2 + mathrand.N(p.pause/2)
	p.left -= pause + min(time.Since(began), attemptCost)
	select {
	case <-time.After(pause):
		return true
	case <-ctx.Done():
		return false
	}
}
