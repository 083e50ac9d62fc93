package channel

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/yamux"
)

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
