package channel_test

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest/channel"
)

// line is a pair of pipes that, like a sandbox's FIFOs, keep their contents when a host leaves.
type line struct {
	t           *testing.T
	read, write *os.File // the host's ends
}

// serve runs a guest that gives each stream to handle.
func serve(t *testing.T, handle func(*channel.Session, *channel.Stream)) *line {
	guestRead, write, err := os.Pipe()
	require.NoError(t, err)
	read, guestWrite, err := os.Pipe()
	require.NoError(t, err)
	var running sync.WaitGroup
	running.Go(func() {
		rw := struct {
			io.Reader
			io.Writer
		}{guestRead, guestWrite}
		channel.Serve(rw, channel.Config{Version: 1, MaxAccepted: channel.MaxStreams}, func(s *channel.Session) {
			running.Go(func() {
				for stream, err := s.Accept(); err == nil; stream, err = s.Accept() {
					running.Go(func() {
						defer stream.Close()
						handle(s, stream)
					})
				}
			})
		})
	})
	t.Cleanup(func() {
		for _, f := range []*os.File{guestRead, guestWrite, read, write} {
			f.Close()
		}
		running.Wait()
	})
	return &line{t: t, read: read, write: write}
}

func echo(_ *channel.Session, s *channel.Stream) {
	if _, err := io.Copy(s, s); err == nil {
		s.CloseWrite()
	}
}

// visit is one host's use of a line. It ends by itself after so many bytes in either direction.
type visit struct {
	*line
	mayRead, mayWrite int
	written           bytes.Buffer
}

const forever = 1 << 60

func (l *line) visit(mayRead, mayWrite int) *visit {
	l.read.SetDeadline(time.Time{})
	l.write.SetDeadline(time.Time{})
	return &visit{line: l, mayRead: mayRead, mayWrite: mayWrite}
}

func (v *visit) Read(p []byte) (int, error) {
	if v.mayRead == 0 {
		return 0, net.ErrClosed
	}
	n, err := v.read.Read(p[:min(len(p), v.mayRead)])
	v.mayRead -= n
	return n, err
}

func (v *visit) Write(p []byte) (int, error) {
	n, err := v.write.Write(p[:min(len(p), v.mayWrite)])
	v.written.Write(p[:n])
	if v.mayWrite -= n; err == nil && n < len(p) {
		err = net.ErrClosed
	}
	return n, err
}

func (v *visit) Close() error {
	v.read.SetDeadline(time.Unix(1, 0))
	return v.write.SetDeadline(time.Unix(1, 0))
}

func (l *line) connect(maxAccepted int) *channel.Session {
	s, err := channel.Connect(l.t.Context(), l.visit(forever, forever), channel.Config{Version: 1, MaxAccepted: maxAccepted})
	require.NoError(l.t, err)
	l.t.Cleanup(func() { s.Close() })
	return s
}

// exchange sends data on a new stream, and returns what comes back.
func exchange(ctx context.Context, s *channel.Session, data []byte) ([]byte, error) {
	stream, err := s.Open(ctx)
	if err != nil {
		return nil, err
	}
	var writer sync.WaitGroup
	defer writer.Wait()
	defer stream.Close()
	writer.Go(func() {
		if _, err := stream.Write(data); err == nil {
			stream.CloseWrite()
		}
	})
	return io.ReadAll(stream)
}

func TestHostMayLeaveAtAnyByte(t *testing.T) {
	const helloBytes = 65_624 // with its padding
	random := rand.New(rand.NewPCG(1, 2))
	noise := make([]byte, 300_000)
	rand.NewChaCha8([32]byte{}).Read(noise)

	// The guest checks what it gets, for nothing stale may reach a stream even in a session that is lost.
	var mu sync.Mutex
	payloads := [][]byte{noise, make([]byte, len(noise)), bytes.Repeat([]byte("\xf5pdk"), 500)}
	opened := 0
	l := serve(t, func(_ *channel.Session, s *channel.Stream) {
		var got bytes.Buffer
		_, err := io.Copy(s, io.TeeReader(s, &got))
		mu.Lock()
		defer mu.Unlock()
		opened++
		for _, p := range payloads {
			if bytes.HasPrefix(p, got.Bytes()) && (err != nil || len(p) == got.Len()) {
				if err == nil {
					s.CloseWrite()
				}
				return
			}
		}
		t.Errorf("the guest read %d bytes that no host sent (%v)", got.Len(), err)
	})
	attempt := func(v *visit, data []byte) error {
		s, err := channel.Connect(t.Context(), v, channel.Config{Version: 1})
		if err != nil {
			return err
		}
		defer s.Close()
		got, err := exchange(t.Context(), s, data)
		require.True(t, bytes.HasPrefix(data, got) && (err != nil || len(got) == len(data)))
		return err
	}

	// One payload is a whole earlier conversation, so that a cut frame holds frames that are valid.
	recorded := l.visit(forever, forever)
	require.NoError(t, attempt(recorded, payloads[2]))
	conversation := recorded.written.Bytes()
	mu.Lock()
	payloads = append(payloads, bytes.Repeat(append(conversation[:100:100], conversation[helloBytes:]...), 100))
	mu.Unlock()

	var cuts [][2]int
	for i := range 70 {
		cuts = append(cuts, [2]int{i, forever}, [2]int{forever, i}, [2]int{forever, helloBytes + i})
	}
	for range 60 {
		cuts = append(cuts, [2]int{random.IntN(len(noise)), forever}, [2]int{forever, random.IntN(helloBytes + len(noise))})
	}
	random.Shuffle(len(cuts), func(i, j int) { cuts[i], cuts[j] = cuts[j], cuts[i] })
	attempts := 1
	for _, cut := range cuts {
		data := payloads[random.IntN(len(payloads))]
		attempts++
		if err := attempt(l.visit(cut[0], cut[1]), data); err != nil {
			require.ErrorIs(t, err, channel.ErrBroken, cut)
		}
		if random.IntN(2) == 0 {
			attempts++
			require.NoError(t, attempt(l.visit(forever, forever), data), cut)
		}
	}
	mu.Lock()
	defer mu.Unlock()
	require.LessOrEqual(t, opened, attempts)
}

func TestStalledStreamHoldsUpNoOther(t *testing.T) {
	s := serve(t, echo).connect(0)
	stalled, err := s.Open(t.Context())
	require.NoError(t, err)
	stopped := make(chan error)
	go func() {
		_, err := stalled.Write(make([]byte, 16<<20))
		stopped <- err
	}()
	var callers sync.WaitGroup
	for i := range 20 {
		callers.Go(func() {
			data := bytes.Repeat([]byte{byte(i)}, i*100_000)
			if got, err := exchange(t.Context(), s, data); err != nil || !bytes.Equal(got, data) {
				t.Errorf("stream %d: %d bytes, %v", i, len(got), err)
			}
		})
	}
	callers.Wait()
	stalled.Close()
	require.ErrorIs(t, <-stopped, channel.ErrReset)
}

func TestStreamsThatTheGuestOpensAreBounded(t *testing.T) {
	for _, limit := range []int{0, 3} {
		s := serve(t, func(s *channel.Session, report *channel.Stream) {
			for i := range limit + 1 {
				stream, _ := s.Open(t.Context())
				defer stream.Close()
				if i == limit {
					_, err := stream.Read(make([]byte, 1))
					report.Write([]byte(err.Error()))
				}
			}
			io.Copy(io.Discard, report)
			report.CloseWrite()
		}).connect(limit)
		got, err := exchange(t.Context(), s, nil)
		require.NoError(t, err)
		require.Equal(t, channel.ErrReset.Error(), string(got))
	}
}

func TestVersionsMustMatch(t *testing.T) {
	l := serve(t, echo)
	_, err := channel.Connect(t.Context(), l.visit(forever, forever), channel.Config{Version: 2})
	require.ErrorContains(t, err, "version 1, not 2")
	require.NotErrorIs(t, err, channel.ErrProtocol)
	l.connect(0)
}
