package channel

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/yamux"
)

// MaxStreams is how many streams one side can have opened at once. Open waits past that.
const MaxStreams = 2048

// Session is the streams between one handshake and the next. It is safe for concurrent use.
type Session struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	host    bool
	config  Config
	out     *outbox
	mux     *yamux.Session
	toMux   *io.PipeWriter
	slots   chan struct{} // one for each stream that this side opened
	workers sync.WaitGroup

	mu       sync.Mutex
	streams  map[uint32]*Stream // from the frame that opens each until its Close
	accepted int                // how many of streams the peer opened
}

func newSession(w io.Writer, tag uint64, config Config, host bool) *Session {
	s := &Session{
		host:    host,
		config:  config,
		out:     newOutbox(tag),
		slots:   make(chan struct{}, MaxStreams),
		streams: map[uint32]*Stream{},
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	conn := &muxConn{send: s.send}
	conn.PipeReader, s.toMux = io.Pipe()
	s.mux = newMux(conn, host)
	if host {
		s.out.open()
	}
	s.workers.Go(func() {
		if err := s.out.run(s.ctx, w); err != nil {
			s.Fail(fmt.Errorf("%w: %w", ErrBroken, err))
		}
	})
	s.workers.Go(func() {
		select {
		case <-s.Done():
		case <-s.mux.CloseChan():
			s.Fail(errMux)
		}
		_ = s.mux.Close()
	})
	return s
}

// errMux is why yamux gives up, since its connection cannot fail.
var errMux = fmt.Errorf("%w: a frame overran its stream's window or did not fit its state", ErrProtocol)

// Done is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.ctx.Done() }

// Err is nil until the session has ended, and then wraps ErrProtocol or ErrBroken.
func (s *Session) Err() error { return context.Cause(s.ctx) }

// Fail ends the session with err, unless it has ended already.
func (s *Session) Fail(err error) { s.cancel(err) }

// Close ends the session and waits for its goroutines.
func (s *Session) Close() error {
	s.Fail(ErrBroken)
	s.workers.Wait()
	return nil
}

// Open starts a stream. It does not wait for the peer.
func (s *Session) Open(ctx context.Context) (*Stream, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if err := s.Err(); err != nil {
		return nil, err
	}
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-s.Done():
		return nil, s.Err()
	}
	raw, err := s.mux.OpenStream()
	if err != nil {
		if !s.mux.IsClosed() {
			s.Fail(fmt.Errorf("%w: %w", ErrBroken, err))
		}
		<-s.Done()
		return nil, s.Err()
	}
	return s.attach(raw), nil
}

// Accept returns the next stream that the peer opened, or an error once the session has ended.
func (s *Session) Accept() (*Stream, error) {
	raw, err := s.mux.AcceptStream()
	if err != nil {
		<-s.Done()
		return nil, s.Err()
	}
	return s.attach(raw), nil
}

func (s *Session) attach(raw *yamux.Stream) *Stream {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream := s.streams[raw.StreamID()]
	stream.raw = raw
	return stream
}

// isLocal reports whether id is one that this side would choose. The host's are odd.
func (s *Session) isLocal(id uint32) bool { return (id%2 == 1) == s.host }

// send takes a frame from yamux.
func (s *Session) send(h muxHeader, body []byte) {
	if h.kind() > typeWindow {
		return // yamux's "go away" follows an error, which ends the session anyway.
	}
	if h.has(flagSYN) {
		s.mu.Lock()
		s.streams[h.stream()] = newStream(s)
		s.mu.Unlock()
	}
	s.out.add(h, body)
}

// receive takes a frame's payload from the peer.
func (s *Session) receive(payload []byte) {
	wanted, err := s.screen(payload)
	if err != nil {
		s.Fail(err)
	} else if wanted {
		_, _ = s.toMux.Write(payload) // fails only once yamux has shut down
	}
}

// screen checks a payload, notes what it means for its stream, and reports whether yamux should see it.
func (s *Session) screen(payload []byte) (bool, error) {
	if len(payload) < muxHeaderSize {
		return false, fmt.Errorf("%w: a frame of %d bytes", ErrProtocol, len(payload))
	}
	h := muxHeader(payload)
	if h.kind() > typeWindow || h.bodySize() != int64(len(payload)-muxHeaderSize) {
		return false, fmt.Errorf("%w: a frame of the wrong type or length", ErrProtocol)
	}
	if s.out.flooded() {
		return false, fmt.Errorf("%w: it sends but does not read", ErrProtocol)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	id := h.stream()
	stream := s.streams[id]
	if h.has(flagSYN) {
		if stream != nil || s.isLocal(id) {
			return false, fmt.Errorf("%w: stream %d is not the peer's to open", ErrProtocol, id)
		}
		if s.accepted >= min(s.config.MaxAccepted, MaxStreams) {
			s.out.add(resetHeader(id), nil)
			return false, nil
		}
		s.accepted++
		stream = newStream(s)
		s.streams[id] = stream
	}
	if stream == nil {
		return false, nil // it was on its way when the stream was closed
	}
	if h.has(flagFIN) {
		stream.gotEnd.Store(true)
	}
	if h.has(flagRST) {
		stream.cancel(ErrReset)
	}
	return true, nil
}

// drop forgets a stream, so that whatever the peer does it holds no memory.
func (s *Session) drop(id uint32, tellPeer bool) {
	reset := resetHeader(id)
	_, _ = s.toMux.Write(reset[:])
	s.mu.Lock()
	delete(s.streams, id)
	if s.isLocal(id) {
		<-s.slots
	} else {
		s.accepted--
	}
	s.mu.Unlock()
	if tellPeer {
		s.out.add(reset, nil)
	}
}

// Stream is a two-way byte stream within a session. One goroutine may read while another writes,
// and any may close. Every stream must be closed.
type Stream struct {
	session *Session
	raw     *yamux.Stream
	ctx     context.Context
	cancel  context.CancelCauseFunc
	gotEnd  atomic.Bool
	sentEnd atomic.Bool
	closing sync.Once
}

func newStream(session *Session) *Stream {
	s := &Stream{session: session}
	s.ctx, s.cancel = context.WithCancelCause(session.ctx)
	return s
}

// Context is done once the stream is closed or reset, or its session has ended. That happens before
// anything that the peer sent later is seen on any stream.
func (s *Stream) Context() context.Context { return s.ctx }

// Read returns io.EOF only after the peer's CloseWrite. Other errors are ErrReset or the session's.
func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.raw.Read(p)
	if err == nil || errors.Is(err, io.EOF) && s.gotEnd.Load() {
		return n, err
	}
	<-s.ctx.Done()
	return n, context.Cause(s.ctx)
}

// Write waits while the peer's reader is a window behind.
func (s *Stream) Write(p []byte) (int, error) {
	if s.sentEnd.Load() {
		return 0, io.ErrClosedPipe
	}
	written := 0
	for written < len(p) {
		if err := s.session.out.waitForRoom(s.ctx); err != nil {
			return written, err
		}
		n, err := s.raw.Write(p[written:min(written+maxData, len(p))])
		written += n
		if err != nil {
			if s.sentEnd.Load() {
				return written, io.ErrClosedPipe
			}
			<-s.ctx.Done()
			return written, context.Cause(s.ctx)
		}
	}
	return written, nil
}

// CloseWrite makes the peer read io.EOF after all that was written. Reading goes on.
func (s *Stream) CloseWrite() error {
	err := s.raw.Close()
	s.sentEnd.Store(true)
	return err
}

// Close frees the stream and unblocks its reads and writes, without waiting for the peer. Unless
// both sides have called CloseWrite it is a reset, and the peer loses what it has not read.
func (s *Stream) Close() error {
	s.closing.Do(func() {
		tellPeer := s.ctx.Err() == nil && (!s.sentEnd.Load() || !s.gotEnd.Load())
		s.cancel(ErrReset)
		s.session.drop(s.raw.StreamID(), tellPeer)
	})
	return nil
}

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
