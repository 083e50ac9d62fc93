package control

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/changes"
)

const (
	// A guest's clock lags by up to the time that setting it took. The first call after a restore
	// may be slow, so one that took longer than clockSlack is repeated.
	clockSlack = 200 * time.Millisecond
	clockTries = 3
	// diffStall is how long init may take over one piece of a diff.
	diffStall = 2 * time.Minute
)

// Conn is the host's end of the control port. Sockets and pollable files will do.
type Conn interface {
	io.ReadWriter
	SetDeadline(time.Time) error
}

// Client calls init. It is safe for concurrent use, and stays usable after any error of a call.
// A call that was given up may still be carried out, but before any that follows it.
type Client struct {
	conn Conn
	// turn is held for one exchange, and guards in.
	turn chan struct{}
	in   *bufio.Reader
	// diffing is held for a whole diff.
	diffing chan struct{}
}

// NewClient says nothing to the guest, and has nothing to close but conn.
func NewClient(conn Conn) *Client {
	return &Client{conn: conn, turn: make(chan struct{}, 1), in: bufio.NewReader(conn), diffing: make(chan struct{}, 1)}
}

// Ping returns once init is running. It needs no disk, and no Start.
func (c *Client) Ping(ctx context.Context) error {
	_, err := c.call(ctx, opPing, nil)
	return err
}

// Start waits for a new machine to boot, and has it mount the root and start the agent.
func (c *Client) Start(ctx context.Context, config Config) error {
	payload, err := json.Marshal(config)
	if err != nil {
		return err
	}
	if len(payload) > maxRequest {
		return fmt.Errorf("the %d mounts take %d bytes to describe, and a microVM takes at most %d", len(config.Mounts), len(payload), maxRequest)
	}
	if err := c.Ping(ctx); err != nil {
		return err
	}
	if err := c.refresh(ctx); err != nil {
		return err
	}
	_, err = c.call(ctx, opStart, payload)
	return err
}

// Freeze keeps the agent and every command from running until Thaw. Init itself goes on.
func (c *Client) Freeze(ctx context.Context) error {
	_, err := c.call(ctx, opFreeze, nil)
	return err
}

// Thaw sets the guest's clock, reseeds its kernel's random generator, and only then undoes any Freeze.
func (c *Client) Thaw(ctx context.Context) error {
	if err := c.refresh(ctx); err != nil {
		return err
	}
	_, err := c.call(ctx, opUnfreeze, nil)
	return err
}

func (c *Client) refresh(ctx context.Context) error {
	for range clockTries {
		payload, now := make([]byte, 8+seedSize), time.Now()
		binary.BigEndian.PutUint64(payload, uint64(now.UnixNano()))
		_, _ = rand.Read(payload[8:]) // never fails
		if _, err := c.call(ctx, opRefresh, payload); err != nil || time.Since(now) < clockSlack {
			return err
		}
	}
	return nil
}

// Diff writes what init says is an uncompressed OCI layer of the guest's changes, and fails past
// maxBytes. The guest runs meanwhile, and other calls may come between the pieces.
func (c *Client) Diff(ctx context.Context, w io.Writer, maxBytes int64) error {
	left := maxBytes
	return c.stream(ctx, opDiff, func(piece []byte) error {
		left -= int64(len(piece))
		if left < 0 {
			return fmt.Errorf("the guest's changes make a layer of more than %d bytes", maxBytes)
		}
		_, err := w.Write(piece)
		return err
	})
}

// Changes returns what init says are the guest's changes, as Sandbox.Changes does.
func (c *Client) Changes(ctx context.Context) ([]sandbox.Change, error) {
	r, w := io.Pipe()
	var streaming sync.WaitGroup
	streaming.Go(func() {
		_ = w.CloseWithError(c.stream(ctx, opChanges, func(piece []byte) error {
			_, err := w.Write(piece)
			return err
		}))
	})
	var list changes.List
	err := list.Decode(r)
	_ = r.Close()
	streaming.Wait()
	if errors.Is(err, changes.ErrMalformed) {
		return nil, fmt.Errorf("%w: %s", ErrProtocol, err.Error())
	} else if err != nil {
		return nil, err
	}
	return list.Sorted(), nil
}

// stream begins a diff of either kind, and hands each of its pieces to write.
func (c *Client) stream(ctx context.Context, begin op, write func([]byte) error) error {
	if err := take(ctx, c.diffing); err != nil {
		return err
	}
	defer func() { <-c.diffing }()
	stalled := fmt.Errorf("%w: no more of the diff for %v", ErrProtocol, diffStall)
	for next := begin; ; next = opRead {
		step, cancel := context.WithTimeoutCause(ctx, diffStall, stalled)
		piece, err := c.call(step, next, nil)
		cancel()
		switch {
		case err != nil && errors.Is(context.Cause(step), stalled):
			return stalled
		case err != nil:
			return err
		case len(piece) == 0 && next == opRead:
			return nil
		case len(piece) > 0:
			if err := write(piece); err != nil {
				return err
			}
		}
	}
}

func take(ctx context.Context, lock chan struct{}) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case lock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *Client) call(ctx context.Context, op op, payload []byte) ([]byte, error) {
	if err := take(ctx, c.turn); err != nil {
		return nil, err
	}
	defer func() { <-c.turn }()
	if err := c.conn.SetDeadline(time.Time{}); err != nil {
		return nil, broken(err)
	}
	interrupt := func() { _ = c.conn.SetDeadline(time.Unix(1, 0)) }
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		interrupt()
		close(interrupted)
	})

	r := request{nonce: make([]byte, nonceSize), op: op, payload: payload}
	_, _ = rand.Read(r.nonce) // never fails
	// Init does not read until its answer to an abandoned call has been taken, so write and read at once.
	written := make(chan struct{})
	go func() {
		defer close(written)
		if _, err := c.conn.Write(r.encode()); err != nil {
			interrupt()
		}
	}()
	reply, err := readReply(c.in, r.nonce)
	interrupt()
	<-written

	if !stop() {
		<-interrupted
		if err != nil {
			return nil, ctx.Err()
		}
	}
	if _, refused := errors.AsType[*Refusal](err); err == nil || refused || errors.Is(err, ErrProtocol) {
		return reply, err
	}
	return nil, broken(err)
}

// broken must match neither io.EOF nor a timeout, which callers would misread.
func broken(err error) error { return fmt.Errorf("%w: %s", ErrBroken, err.Error()) }
