package nodeapi

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
)

const (
	// recordBytes is the most that one TLS record carries.
	recordBytes = 16 << 10
	// batchBytes is the most that a bulkConn moves in one system call, but for the records' own overhead.
	batchBytes = 16 * recordBytes
)

var batches = sync.Pool{New: func() any { return new([batchBytes + recordBytes]byte) }}

// bulkConn is a TLS connection that moves a file's records in batches. crypto/tls makes a system call for
// each record, and returns from Read after each, so that whoever relays it makes another.
type bulkConn struct {
	*tls.Conn
	under *batcher
}

func newBulkConn(raw net.Conn, secure func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) *bulkConn {
	under := &batcher{Conn: raw}
	return &bulkConn{Conn: secure(under, config), under: under}
}

func (c *bulkConn) Write(p []byte) (written int, err error) {
	for len(p)-written > recordBytes && err == nil {
		batch := p[written:min(len(p), written+batchBytes)]
		last := (len(batch) - 1) / recordBytes * recordBytes
		c.under.holding.Store(true)
		_, err = c.Conn.Write(batch[:last])
		c.under.holding.Store(false)
		// The last record takes the others with it, inside a call that Close knows how to interrupt.
		if err == nil {
			if _, err = c.Conn.Write(batch[last:]); err == nil {
				written += len(batch)
			}
		}
	}
	if err != nil || written == len(p) {
		return written, err
	}
	n, err := c.Conn.Write(p[written:])
	return written + n, err
}

// Read waits for one record, and adds those that have already arrived.
func (c *bulkConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n < recordBytes/2 || err != nil {
		return n, err
	}
	c.under.nonblocking = true
	defer func() { c.under.nonblocking = false }()
	for more := 0; n < len(p) && err == nil; n += more {
		more, err = c.Conn.Read(p[n:])
	}
	if errors.Is(err, syscall.EAGAIN) {
		err = nil // crypto/tls keeps its place after a temporary error
	}
	return n, err
}

// batcher is the TCP connection under a bulkConn. It has buffers only while they hold something.
// crypto/tls makes one call at a time in each direction.
type batcher struct {
	net.Conn
	// While holding is set, Write only adds to held.
	holding atomic.Bool
	held    []byte
	// While nonblocking is set, Read does not wait, and takes in all that has arrived.
	nonblocking bool
	buffer      *[batchBytes + recordBytes]byte
	ahead       []byte
}

func (b *batcher) Write(p []byte) (int, error) {
	holding := b.holding.Load()
	if b.held == nil && !holding {
		return b.Conn.Write(p)
	}
	if b.held == nil {
		b.held = batches.Get().(*[batchBytes + recordBytes]byte)[:0]
	}
	b.held = append(b.held, p...)
	if holding {
		return len(p), nil
	}
	_, err := b.Conn.Write(b.held)
	batches.Put((*[batchBytes + recordBytes]byte)(b.held[:cap(b.held)]))
	b.held = nil
	if err != nil {
		return 0, err
	}
	return len(p), nil
}

func (b *batcher) Read(p []byte) (n int, err error) {
	if b.buffer == nil && !b.nonblocking {
		return b.Conn.Read(p)
	}
	if b.buffer == nil {
		b.buffer = batches.Get().(*[batchBytes + recordBytes]byte)
		n, err = readAtOnce(b.Conn, b.buffer[:])
		b.ahead = b.buffer[:n]
	}
	n = copy(p, b.ahead)
	b.ahead = b.ahead[n:]
	if len(b.ahead) == 0 {
		batches.Put(b.buffer)
		b.buffer = nil
	}
	return n, err
}

// readAtOnce fails with EAGAIN where Read would wait.
func readAtOnce(conn net.Conn, p []byte) (n int, err error) {
	raw, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return 0, err
	}
	failed := raw.Read(func(fd uintptr) bool {
		n, err = syscall.Read(int(fd), p)
		return true
	})
	if failed != nil {
		return 0, failed
	}
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return max(n, 0), err
}

// NewListener returns a node's side of the connections that listener accepts, which must be TCP.
func NewListener(listener net.Listener, config *tls.Config) net.Listener {
	return bulkListener{listener, config}
}

type bulkListener struct {
	net.Listener
	config *tls.Config
}

func (l bulkListener) Accept() (net.Conn, error) {
	raw, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return newBulkConn(raw, tls.Server, l.config), nil
}
