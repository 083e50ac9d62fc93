package channel

import (
	"context"
	"fmt"
	"io"
	"sync"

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
		return // a farewell after an error, which ends the session anyway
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
