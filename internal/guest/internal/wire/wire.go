// Package wire frames the messages that the host and the guest agent exchange on a stream. Package guest
// declares the ops that the host calls, each beside its method.
//
// A call is one stream. The caller sends an Op, its arguments, and for some ops a body. The other
// side sends a reply, which for some ops has data before or after it. An Error may take the place
// of any message of the answer. The caller ends the call by closing the stream.
package wire

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/paddock-rl/paddock/internal/guest/channel"
)

// Type is the first byte of a message. A length of four bytes and the payload follow.
type Type byte

// The types.
const (
	TypeOp     Type = iota + 1 // the name of an Op
	TypeValue                  // arguments or a reply, as JSON
	TypeError                  // an Error, as JSON
	TypeData                   // a piece of a body
	TypeEnd                    // the end of a body
	TypeStdout                 // an offset of eight bytes, and the output that starts there
	TypeStderr
)

const (
	headerSize = 5
	bufferSize = 64 << 10
	// MaxData bounds a piece of a body or of output.
	MaxData = bufferSize - headerSize - 8
	// MaxValue bounds JSON. It fits the longest command with every byte escaped.
	MaxValue = 8 << 20
	// MaxReply bounds the JSON of errors, and of replies that are not lists.
	MaxReply = 64 << 10
)

// Op names a call.
type Op string

// MaxOp bounds the name of an Op.
const MaxOp = 64

// Error is a refusal as it travels.
type Error struct {
	Kind    string `json:"kind"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// Conn reads and writes messages. It reads no further than asked, so a call can hand its stream on.
// One goroutine may read while another writes.
type Conn struct {
	rw      io.ReadWriter
	pending []byte // messages not yet written
	unread  int    // bytes left of the current message
}

// NewConn wraps a stream.
func NewConn(rw io.ReadWriter) *Conn { return &Conn{rw: rw} }

// Malformed returns an error that blames the peer.
func Malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", channel.ErrProtocol, fmt.Sprintf(format, args...))
}

// Put queues a message for Flush.
func (c *Conn) Put(t Type, payload []byte) {
	c.pending = append(appendHeader(c.pending, t, len(payload)), payload...)
}

// PutJSON queues a message that holds v, which must be able to be marshalled.
func (c *Conn) PutJSON(t Type, v any) {
	payload, err := json.Marshal(v)
	if err != nil {
		panic(err)
	}
	c.Put(t, payload)
}

// PutOutput queues a piece of output of at most MaxData bytes.
func (c *Conn) PutOutput(t Type, offset int64, data []byte) {
	c.pending = appendHeader(c.pending, t, 8+len(data))
	c.pending = append(binary.BigEndian.AppendUint64(c.pending, uint64(offset)), data...)
}

func appendHeader(dst []byte, t Type, size int) []byte {
	return binary.BigEndian.AppendUint32(append(dst, byte(t)), uint32(size))
}

// Flush writes what is queued.
func (c *Conn) Flush() error {
	_, err := c.rw.Write(c.pending)
	c.pending = c.pending[:0]
	return err
}

// Write sends p as pieces of a body. The last stays queued while it is small.
func (c *Conn) Write(p []byte) (int, error) {
	for at := 0; at < len(p); at += MaxData {
		c.Put(TypeData, p[at:min(at+MaxData, len(p))])
		if err := c.Spill(); err != nil {
			return at, err
		}
	}
	return len(p), nil
}

// Spill flushes if much is queued.
func (c *Conn) Spill() error {
	if len(c.pending) < bufferSize/2 {
		return nil
	}
	return c.Flush()
}

// ReadFrom sends each read of r at once, as a piece of a body.
func (c *Conn) ReadFrom(r io.Reader) (total int64, err error) {
	if err := c.Flush(); err != nil {
		return 0, err
	}
	buf := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buf)
	for {
		n, err := r.Read(buf[headerSize : headerSize+MaxData])
		if n > 0 {
			appendHeader(buf[:0], TypeData, n)
			if _, err := c.rw.Write(buf[:headerSize+n]); err != nil {
				return total, err
			}
			total += int64(n)
		}
		if err == io.EOF {
			return total, nil
		} else if err != nil {
			return total, err
		}
	}
}

// Next reads the header of the next message, whose payload the caller must then read. A message of
// TypeError is returned as an *Error.
func (c *Conn) Next() (Type, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(c.rw, header[:]); err != nil {
		return 0, cutShort(err)
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > MaxValue {
		return 0, Malformed("a message of %d bytes", size)
	}
	c.unread = int(size)
	if t := Type(header[0]); t != TypeError {
		return t, nil
	}
	refusal := new(Error)
	if err := c.Decode(refusal, MaxReply); err != nil {
		return 0, err
	}
	return 0, refusal
}

// Expect is Next for a message that must be of the given type.
func (c *Conn) Expect(want Type) error {
	got, err := c.Next()
	if err == nil && got != want {
		return Malformed("a message of type %d, not %d", got, want)
	}
	return err
}

// Payload reads the current message, of at most limit bytes, into buf if it fits there.
func (c *Conn) Payload(buf []byte, limit int) ([]byte, error) {
	if c.unread > limit {
		return nil, Malformed("a message of %d bytes, past the limit of %d", c.unread, limit)
	}
	if cap(buf) < c.unread {
		buf = make([]byte, c.unread)
	}
	buf, c.unread = buf[:c.unread], 0
	_, err := io.ReadFull(c.rw, buf)
	return buf, cutShort(err)
}

// Decode reads the current message as JSON of at most limit bytes.
func (c *Conn) Decode(into any, limit int) error {
	payload, err := c.Payload(nil, limit)
	if err != nil {
		return err
	}
	if json.Unmarshal(payload, into) != nil {
		return Malformed("a message that is not the JSON expected")
	}
	return nil
}

// Value reads the next message, which must be JSON of at most limit bytes.
func (c *Conn) Value(into any, limit int) error {
	if err := c.Expect(TypeValue); err != nil {
		return err
	}
	return c.Decode(into, limit)
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return Malformed("a stream ended in mid-call")
	}
	return err
}

// Body returns a reader of the body that comes next. It gives io.EOF only for a whole body.
func (c *Conn) Body() io.Reader { return &body{conn: c} }

type body struct {
	conn *Conn
	err  error
}

func (b *body) Read(p []byte) (n int, _ error) {
	c := b.conn
	if b.err == nil && c.unread == 0 {
		b.err = b.advance()
	}
	if b.err == nil {
		n, b.err = c.rw.Read(p[:min(len(p), c.unread)])
		c.unread -= n
		b.err = cutShort(b.err)
	}
	return n, b.err
}

func (b *body) advance() error {
	switch t, err := b.conn.Next(); {
	case err != nil:
		return err
	case t == TypeEnd && b.conn.unread == 0:
		return io.EOF
	case t != TypeData || b.conn.unread == 0:
		return Malformed("a message of type %d and %d bytes in a body", t, b.conn.unread)
	}
	return nil
}

// The network's calls. After the reply to OpDial or OpConnect the stream carries the connection's
// own bytes.
const (
	OpDial Op = "dial" // by the host: Endpoint without a host

	OpLookup  Op = "lookup"  // by the agent: Endpoint without a port → the ports, none if refused
	OpConnect Op = "connect" // by the agent: Endpoint
)

// ProxyAddress is where the agent is an HTTP proxy. The port is below the ephemeral range.
const ProxyAddress = "127.0.0.2:15128"

// MaxEndpoint bounds the JSON of an Endpoint.
const MaxEndpoint = 2 << 10

// Endpoint is one end of a TCP connection.
type Endpoint struct {
	Host string `json:"host,omitempty"`
	Port uint16 `json:"port,omitempty"`
}
