package channel

import (
	"encoding/binary"
	"io"
	"log"
	"math"

	"github.com/hashicorp/yamux"
)

// These come from yamux's specification. The session looks at the headers because the library has
// no call to reset a stream, and trusts its peer: it starts a goroutine for every ping, for one.
const (
	muxHeaderSize = 12

	typeData   = 0
	typeWindow = 1

	flagSYN = 1
	flagFIN = 4
	flagRST = 8
)

// window bounds what a stream buffers for a reader that has stalled.
const window = 1 << 20

type muxHeader [muxHeaderSize]byte

func (h muxHeader) kind() byte           { return h[1] }
func (h muxHeader) has(flag uint16) bool { return binary.BigEndian.Uint16(h[2:])&flag != 0 }
func (h muxHeader) stream() uint32       { return binary.BigEndian.Uint32(h[4:]) }

func (h muxHeader) bodySize() int64 {
	if h.kind() != typeData {
		return 0
	}
	return int64(binary.BigEndian.Uint32(h[8:]))
}

func resetHeader(stream uint32) muxHeader {
	h := muxHeader{1: typeWindow, 3: flagRST}
	binary.BigEndian.PutUint32(h[4:], stream)
	return h
}

// muxConn is the connection that yamux sees. It is fed whole frames only and its writes never
// block, so yamux never waits for the peer while it holds a lock.
type muxConn struct {
	*io.PipeReader
	send func(muxHeader, []byte)
	head *muxHeader // a header whose body is the next write
}

// Write relies on yamux writing each header and each body with one call.
func (c *muxConn) Write(p []byte) (int, error) {
	if c.head != nil {
		c.send(*c.head, p)
		c.head = nil
	} else if h := muxHeader(p); h.bodySize() > 0 {
		c.head = &h
	} else {
		c.send(h, nil)
	}
	return len(p), nil
}

func newMux(conn *muxConn, host bool) *yamux.Session {
	start := yamux.Server
	if host {
		start = yamux.Client
	}
	mux, err := start(conn, &yamux.Config{
		AcceptBacklog:          MaxStreams,
		MaxStreamWindowSize:    window,
		KeepAliveInterval:      math.MaxInt64, // must be set, though keep-alive is off
		ConnectionWriteTimeout: math.MaxInt64,
		Logger:                 log.New(io.Discard, "", 0),
	})
	if err != nil {
		panic(err) // the configuration is constant
	}
	return mux
}
