package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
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
