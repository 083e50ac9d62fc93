// Package share serves directories of the host to a microVM. 9p and virtiofs would keep QEMU from taking
// snapshots, so the guest mounts them by FUSE, and asks for each file over a serial port.
//
// The guest is hostile, and the server is root. Whatever it is sent, the server touches nothing outside
// the mounts, changes nothing in a read-only one, follows no symbolic link, and opens no device, pipe or
// socket. It holds wire.MaxStreams requests at most, and no file between two.
package share

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// Server answers one guest.
type Server struct {
	trees []*tree
	full  func(size int64)
	waits waits
	stop  context.CancelFunc
	done  chan struct{}
	err   error // set before done is closed
}

// Start serves mounts on conn, whatever state an earlier server left that in, and does not wait for the
// guest. The guest knows a mount by its index. Start owns conn, whose Close must unblock its reads and writes.
//
// full is called before the guest is told that a mount has no room, with the size that a write would have given its file.
func Start(conn io.ReadWriteCloser, mounts []sandbox.Mount, full func(size int64)) (*Server, error) {
	s := &Server{full: full, waits: waits{began: map[*wire.Request]time.Time{}}, done: make(chan struct{})}
	for _, m := range mounts {
		t, err := openTree(m, mounts)
		if err != nil {
			s.closeTrees()
			_ = conn.Close()
			return nil, fmt.Errorf("mount at %q: %w", m.Target, err)
		}
		s.trees = append(s.trees, t)
	}
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	go func() {
		defer close(s.done)
		defer s.closeTrees()
		s.err = s.serve(ctx, conn)
	}()
	return s, nil
}

// Done is closed when the server has stopped, and will change no more files.
func (s *Server) Done() <-chan struct{} { return s.done }

// Err is nil until Done is closed. It then wraps channel.ErrProtocol if the guest was at fault.
func (s *Server) Err() error {
	select {
	case <-s.done:
		return s.err
	default:
		return nil
	}
}

// Close stops the server and waits for Done. The guest's calls wait for the next server.
func (s *Server) Close() error {
	s.stop()
	<-s.done
	return nil
}

func (s *Server) closeTrees() {
	for _, t := range s.trees {
		t.close()
	}
}

func (s *Server) serve(ctx context.Context, conn io.ReadWriteCloser) error {
	session, err := channel.Connect(ctx, conn, channel.Config{Version: wire.Version, MaxAccepted: wire.MaxStreams})
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { session.Fail(channel.ErrBroken) })()
	var streams sync.WaitGroup
	defer streams.Wait()
	defer session.Close()
	for {
		stream, err := session.Accept()
		if err != nil {
			return err
		}
		streams.Go(func() {
			defer stream.Close()
			if err := s.answer(stream); errors.Is(err, channel.ErrProtocol) {
				session.Fail(err)
			}
		})
	}
}

func (s *Server) answer(stream *channel.Stream) error {
	codec := wire.Codec{Stream: stream}
	var buf []byte
	for stream.Context().Err() == nil {
		request, err := codec.ReadRequest()
		if err != nil {
			return err
		}
		if int(request.Mount) >= len(s.trees) {
			return fmt.Errorf("%w: it asks for mount %d of %d", channel.ErrProtocol, request.Mount, len(s.trees))
		}
		s.waits.begin(&request)
		reply := s.trees[request.Mount].answer(&request, buf)
		s.waits.end(&request)
		if reply.Errno == uint32(unix.ENOSPC) {
			s.full(request.Offset + int64(len(request.Data)))
		}
		if err := codec.WriteReply(&reply); err != nil {
			return err
		}
		buf = reply.Data
	}
	return nil
}

// waits has the time at which the host began each request that it has yet to finish.
type waits struct {
	mu    sync.Mutex
	began map[*wire.Request]time.Time
}

func (w *waits) begin(request *wire.Request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.began[request] = time.Now()
}

func (w *waits) end(request *wire.Request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.began, request)
}

// LongestWait returns how long the host's file systems have had the oldest request that is still under way.
func (s *Server) LongestWait() (longest time.Duration) {
	s.waits.mu.Lock()
	defer s.waits.mu.Unlock()
	for _, began := range s.waits.began {
		longest = max(longest, time.Since(began))
	}
	return longest
}
