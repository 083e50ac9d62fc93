// Package guest is the host's side of the conversation with the agent in a sandbox.
//
// The guest is hostile: every call bounds what it reads, and returns promptly when its context is
// done. A cancelled call never kills a command. Commands and their output outlive a Client.
package guest

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"unicode"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// Version is the protocol's. Connect refuses an agent of another.
const Version int = 1

// Client calls one agent. It is safe for concurrent use.
type Client struct {
	session *channel.Session
	rpc     rpc
	egress  *egressServer
}

// Option changes what Connect does.
type Option int

// AwaitEgress makes the guest's lookups and connections wait for the first ServeEgress. A guest that
// has run before repeats the ones that were under way as soon as it is connected.
const AwaitEgress Option = iota + 1

// Connect resynchronises with the agent at the other end of stream, and ends the calls of any
// earlier client. It owns stream. When it returns, the agent has re-applied what a restore loses.
func Connect(ctx context.Context, stream io.ReadWriteCloser, options ...Option) (*Client, error) {
	session, err := channel.Connect(ctx, stream, channel.Config{Version: uint32(Version), MaxAccepted: maxEgressCalls})
	if err != nil {
		return nil, err
	}
	c := &Client{session: session, rpc: rpc{session: session}, egress: &egressServer{decided: make(chan struct{})}}
	if !slices.Contains(options, AwaitEgress) {
		c.ServeEgress(nil)
	}
	c.egress.start(session)
	return c, nil
}

// Close ends all calls with ErrBroken, and closes the stream. The guest carries on.
func (c *Client) Close() error {
	defer c.egress.workers.Wait()
	return c.session.Close()
}

// Done is closed when the client can make no more calls.
func (c *Client) Done() <-chan struct{} { return c.session.Done() }

// Err is nil until Done is closed, and then wraps ErrProtocol or ErrBroken.
func (c *Client) Err() error { return c.session.Err() }

// rpc makes calls of the agent, each on a stream of its own. It frames them, ties them to their contexts
// and decides whom an error blames. What an op means is the Client's concern.
type rpc struct {
	session *channel.Session
	// prefix comes before the name of each op.
	prefix wire.Op
}

// opStream is one call in progress.
type opStream struct {
	*wire.Conn
	ctx     context.Context
	session *channel.Session
	stream  *channel.Stream
	unwatch func() bool
}

// begin opens a call and queues its op and arguments. The call must be closed.
func (c rpc) begin(ctx context.Context, op wire.Op, args any) (*opStream, error) {
	stream, err := c.session.Open(ctx)
	if err != nil {
		return nil, err
	}
	call := &opStream{Conn: wire.NewConn(stream), ctx: ctx, session: c.session, stream: stream}
	call.unwatch = context.AfterFunc(ctx, func() { _ = stream.Close() })
	call.Put(wire.TypeOp, []byte(c.prefix+op))
	call.PutJSON(wire.TypeValue, args)
	return call, nil
}

func (call *opStream) close() {
	call.unwatch()
	_ = call.stream.Close()
}

// explain turns an error of the stream or of its messages into the one that the caller sees, and
// ends the client if the guest is to blame.
func (call *opStream) explain(err error) error {
	if err == nil {
		return nil
	}
	if refused, ok := errors.AsType[*wire.Error](err); ok {
		return refusal(refused)
	}
	if errors.Is(err, channel.ErrReset) && call.ctx.Err() == nil {
		err = wire.Malformed("it reset a call")
	}
	if errors.Is(err, ErrProtocol) {
		call.session.Fail(err)
	} else if call.ctx.Err() != nil {
		return call.ctx.Err()
	}
	return err
}

// exchange makes a call whose request is queued by put and whose answer is read by get.
func (c rpc) exchange(ctx context.Context, op wire.Op, args any, put, get func(*wire.Conn) error) error {
	call, err := c.begin(ctx, op, args)
	if err != nil {
		return err
	}
	defer call.close()
	if put != nil {
		if err := put(call.Conn); err != nil {
			return call.explain(err)
		}
	}
	if err := call.Flush(); err != nil {
		return call.explain(err)
	}
	return call.explain(get(call.Conn))
}

// query makes a call whose answer is one value.
func query[Reply any](ctx context.Context, c rpc, op wire.Op, args any) (reply Reply, err error) {
	err = c.exchange(ctx, op, args, nil, func(conn *wire.Conn) error { return conn.Value(&reply, wire.MaxReply) })
	return reply, err
}

// do makes a call that has nothing to return.
func (c rpc) do(ctx context.Context, op wire.Op, args any) error {
	_, err := query[struct{}](ctx, c, op, args)
	return err
}

// upload makes a call with r as its body. If the call ends early while a Read of r is blocked, that
// Read is left to finish by itself and is the last.
func (c rpc) upload(ctx context.Context, op wire.Op, args any, r io.Reader) error {
	sending, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	call, err := c.begin(sending, op, args)
	if err != nil {
		return err
	}
	defer call.close()
	go func() {
		source := &source{r: r, ctx: call.stream.Context()}
		if _, err := call.ReadFrom(source); err == nil {
			call.Put(wire.TypeEnd, nil)
			_ = call.Flush() // a failed stream fails the read below too
		} else if source.err != nil {
			abort(source.err)
		}
	}()
	err = call.explain(call.Value(&struct{}{}, wire.MaxReply))
	if ctx.Err() == nil && errors.Is(err, context.Canceled) {
		return context.Cause(sending)
	}
	return err
}

// source tells the errors of a caller's reader from those of the stream.
type source struct {
	r   io.Reader
	ctx context.Context
	err error
}

func (s *source) Read(p []byte) (n int, _ error) {
	if err := s.ctx.Err(); err != nil {
		return 0, err
	}
	n, s.err = s.r.Read(p)
	return n, s.err
}

var (
	// ErrProtocol means that the guest sent something malformed or past a bound. It ends the client.
	ErrProtocol = channel.ErrProtocol
	// ErrBroken means that the channel closed under the call.
	ErrBroken = channel.ErrBroken
)

// Kind says why the agent refused a call.
type Kind string

// The kinds.
const (
	KindNotFound Kind = "not_found"
	KindInvalid  Kind = "invalid"
	KindNoSpace  Kind = "no_space"
	KindTooLarge Kind = "too_large"
	KindConflict Kind = "conflict"
	KindDenied   Kind = "denied"
	KindOther    Kind = "other"
)

// Error is the agent's refusal of a well-formed call.
type Error struct {
	Kind Kind
	// Message comes from the guest. It is one bounded line of printable text.
	Message string
}

func (e *Error) Error() string { return e.Message }

// IsRefusal reports whether the agent turned a call down, as it does for a file that is gone or too large.
func IsRefusal(err error) bool {
	_, refused := errors.AsType[*Error](err)
	return refused
}

// UnknownOp begins the refusal of an op that came after the agent's release.
const UnknownOp = "the agent has no op"

// IsUnknownOp reports whether err is such a refusal.
func IsUnknownOp(err error) bool {
	refused, ok := errors.AsType[*Error](err)
	return ok && strings.HasPrefix(refused.Message, UnknownOp)
}

const maxMessage = 8 << 10

func refusal(e *wire.Error) *Error {
	kind := Kind(e.Kind)
	switch kind {
	case KindNotFound, KindInvalid, KindNoSpace, KindTooLarge, KindConflict, KindDenied:
	default:
		kind = KindOther
	}
	return &Error{Kind: kind, Message: printable(e.Message, maxMessage)}
}

// printable makes one line of the first limit bytes of a guest's text.
func printable(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text[:min(len(text), limit)])
}
