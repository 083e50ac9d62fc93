package guest

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/internal/relay"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// maxEgressCalls bounds the guest's calls in progress. It is above any pool's max_connections,
// so that it is the Egress that refuses, with a reason.
const maxEgressCalls = 1536

// Egress decides what a guest may reach. Its arguments come from the guest, unchecked.
type Egress interface {
	// Lookup returns the ports on which the agent should take connections for name, or none.
	Lookup(name string) []uint16
	// Dial returns a connection that has CloseWrite. The guest may read the error.
	Dial(ctx context.Context, host string, port uint16) (net.Conn, error)
}

// egressServer answers the calls that the agent makes.
type egressServer struct {
	egress atomic.Pointer[Egress]
	// decided is closed once egress has been set.
	decided chan struct{}
	decide  sync.Once
	workers sync.WaitGroup
}

// ServeEgress sends the guest's lookups and new connections to e from now on. With nil, which is the default,
// they fail at once. Close ends the connections, and waits for calls of e.
func (c *Client) ServeEgress(e Egress) {
	c.egress.egress.Store(&e)
	c.egress.decide.Do(func() { close(c.egress.decided) })
}

// start serves until session ends.
func (s *egressServer) start(session *channel.Session) {
	s.workers.Go(func() {
		select {
		case <-s.decided:
		case <-session.Done():
		}
		for {
			stream, err := session.Accept()
			if err != nil {
				return
			}
			s.workers.Go(func() {
				defer stream.Close()
				if err := s.answer(stream); errors.Is(err, ErrProtocol) {
					session.Fail(err)
				}
			})
		}
	})
}

func (s *egressServer) answer(stream *channel.Stream) error {
	conn := wire.NewConn(stream)
	if err := conn.Expect(wire.TypeOp); err != nil {
		return err
	}
	op, err := conn.Payload(nil, wire.MaxOp)
	if err != nil {
		return err
	}
	var to wire.Endpoint
	if err := conn.Value(&to, wire.MaxEndpoint); err != nil {
		return err
	}
	var egress Egress = noEgress{}
	if e := s.egress.Load(); e != nil && *e != nil {
		egress = *e
	}
	switch wire.Op(op) {
	case wire.OpLookup:
		conn.PutJSON(wire.TypeValue, egress.Lookup(to.Host))
	case wire.OpConnect:
		upstream, err := egress.Dial(stream.Context(), to.Host, to.Port)
		if err == nil {
			conn.PutJSON(wire.TypeValue, struct{}{})
			_ = conn.Flush() // Join sees a failed stream
			relay.Join(upstream, stream)
			return nil
		}
		conn.PutJSON(wire.TypeError, wire.Error{Kind: string(KindDenied), Message: err.Error()})
	default:
		return wire.Malformed("a call of %q", op)
	}
	if err := conn.Flush(); err != nil {
		return err
	}
	// Closing before the agent does would discard the answer.
	_, err = stream.Read(make([]byte, 1))
	return err
}

type noEgress struct{}

func (noEgress) Lookup(string) []uint16 { return nil }

func (noEgress) Dial(context.Context, string, uint16) (net.Conn, error) {
	return nil, errors.New("refused: this sandbox has no egress")
}

// Conn is a connection to a server in the guest. Read gives io.EOF only after the server has closed its side in good
// order. Unless both sides have ended their output, Close gives the server a reset.
type Conn = channel.Stream

// Dial connects to a TCP port on the guest's loopback. If nothing listens there the error is an
// *Error of KindNotFound. ctx bounds only the making of the connection.
func (c *Client) Dial(ctx context.Context, port uint16) (*Conn, error) {
	call, err := c.rpc.begin(ctx, wire.OpDial, wire.Endpoint{Port: port})
	if err != nil {
		return nil, err
	}
	if err = call.Flush(); err == nil {
		err = call.Value(&struct{}{}, wire.MaxReply)
	}
	if err == nil && !call.unwatch() {
		err = ctx.Err()
	}
	if err != nil {
		err = call.explain(err)
		call.close()
		return nil, err
	}
	return call.stream, nil
}
