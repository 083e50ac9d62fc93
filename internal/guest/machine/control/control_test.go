package control_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
)

// recorder is a machine that notes what it is asked.
type recorder struct {
	diff func(io.Writer) error

	mu     sync.Mutex
	calls  []string
	config control.Config
	now    time.Time
	seeds  map[string]bool
}

func (r *recorder) note(call string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	// A slow call to set the clock is repeated.
	if call != "refresh" || len(r.calls) == 0 || r.calls[len(r.calls)-1] != call {
		r.calls = append(r.calls, call)
	}
	return nil
}

func (r *recorder) take() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer func() { r.calls = nil }()
	return strings.Join(r.calls, " ")
}

func (r *recorder) Freeze() error          { return r.note("freeze") }
func (r *recorder) Unfreeze() error        { return r.note("unfreeze") }
func (r *recorder) Diff(w io.Writer) error { return r.diff(w) }

func (r *recorder) Changes(w io.Writer) error { return r.diff(w) }

func (r *recorder) Start(config control.Config) error {
	r.config = config
	if config.Processes < 0 {
		return errors.New("bad\n\x1b[2Jprocesses\xff" + strings.Repeat("!", 1<<20))
	}
	return r.note("start")
}

func (r *recorder) Refresh(now time.Time, seed []byte) error {
	if r.seeds[string(seed)] || len(seed) != 32 {
		return fmt.Errorf("the seed %x is not fresh", seed)
	}
	r.now, r.seeds[string(seed)] = now, true
	return r.note("refresh")
}

// serve returns the host's end of a port that holds nothing, so each side blocks the other at once.
func serve(t *testing.T) (*recorder, net.Conn) {
	host, guest := net.Pipe()
	r := &recorder{seeds: map[string]bool{}}
	var server sync.WaitGroup
	server.Go(func() { control.Serve(guest, r) })
	t.Cleanup(func() {
		host.Close()
		server.Wait()
	})
	return r, host
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func noise(seed byte, n int) []byte {
	data := make([]byte, n)
	rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func TestCalls(t *testing.T) {
	r, conn := serve(t)
	c, ctx := control.NewClient(conn), patient(t)
	config := control.Config{MemoryMB: 256, Processes: 9, LayerDisks: 2, Mounts: []control.Mount{{Target: "/a\n\"b\"", ReadOnly: true}}}
	require.NoError(t, c.Start(ctx, config))
	require.Equal(t, config, r.config)
	require.NoError(t, c.Freeze(ctx))
	before := time.Now()
	require.NoError(t, c.Thaw(ctx))
	require.WithinRange(t, r.now, before, time.Now())
	require.Equal(t, "refresh start freeze refresh unfreeze", r.take())

	var refusal *control.Refusal
	require.ErrorAs(t, c.Start(ctx, control.Config{Processes: -1}), &refusal)
	require.Regexp(t, `^bad  \[2Jprocesses\?!{100,500}$`, refusal.Message)
	config.Mounts[0].Target = strings.Repeat("x", 40<<10)
	require.ErrorContains(t, c.Start(ctx, config), "at most 32768")

	conn.Close()
	err := c.Ping(ctx)
	require.ErrorIs(t, err, control.ErrBroken)
	require.NotErrorIs(t, err, io.EOF)
}

func TestDiff(t *testing.T) {
	r, conn := serve(t)
	c, ctx := control.NewClient(conn), patient(t)
	for _, size := range []int{0, 1, 256<<10 - 1, 256 << 10, 256<<10 + 1, 1 << 20} {
		layer := noise(1, size)
		r.diff = func(w io.Writer) error {
			_, err := w.Write(layer)
			return err
		}
		var got bytes.Buffer
		require.NoError(t, c.Diff(ctx, &got, int64(size)))
		require.True(t, bytes.Equal(layer, got.Bytes()), size)
	}

	r.diff = func(io.Writer) error { return io.ErrUnexpectedEOF }
	require.ErrorContains(t, c.Diff(ctx, io.Discard, 1<<20), "unexpected EOF")

	r.diff = func(w io.Writer) error {
		_, err := io.Copy(w, rand.NewChaCha8([32]byte{}))
		return err
	}
	var got bytes.Buffer
	require.ErrorContains(t, c.Diff(ctx, &got, 1<<20), "more than 1048576 bytes")
	require.LessOrEqual(t, got.Len(), 1<<20)
	require.ErrorIs(t, c.Diff(ctx, writerFunc(func() error { return io.ErrShortWrite }), 1<<20), io.ErrShortWrite)
	// Other calls go on while a diff waits for its writer.
	require.ErrorIs(t, c.Diff(ctx, writerFunc(func() error { return errors.Join(c.Freeze(ctx), io.ErrNoProgress) }), 1<<20), io.ErrNoProgress)
	require.Equal(t, "freeze", r.take())
}

type writerFunc func() error

func (f writerFunc) Write([]byte) (int, error) { return 0, f() }

// cutConn is a host that dies once it has moved so many bytes.
type cutConn struct {
	net.Conn
	toRead, toWrite int
}

func (c *cutConn) Read(p []byte) (int, error) {
	if c.toRead == 0 {
		return 0, io.ErrClosedPipe
	}
	n, err := c.Conn.Read(p[:min(len(p), c.toRead)])
	c.toRead -= n
	return n, err
}

func (c *cutConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p[:min(len(p), c.toWrite)])
	if c.toWrite -= n; n < len(p) {
		return n, io.ErrClosedPipe
	}
	return n, err
}

func TestHostsLeaveAtAnyByte(t *testing.T) {
	r, conn := serve(t)
	ctx, random := patient(t), rand.New(rand.NewPCG(1, 2))
	layer := noise(2, 300<<10)
	r.diff = func(w io.Writer) error {
		_, err := w.Write(layer)
		return err
	}
	for range 300 {
		for range 1 + random.IntN(3) {
			c := control.NewClient(&cutConn{conn, random.IntN(1 << random.IntN(19)), random.IntN(200)})
			if random.IntN(2) == 0 {
				c.Thaw(ctx)
			} else {
				c.Diff(ctx, io.Discard, 1<<20)
			}
		}
		c := control.NewClient(conn)
		require.NoError(t, c.Ping(ctx))
		r.take()
		var got bytes.Buffer
		require.NoError(t, errors.Join(c.Freeze(ctx), c.Diff(ctx, &got, 1<<20)))
		require.True(t, bytes.Equal(layer, got.Bytes()))
		require.Equal(t, "freeze", r.take(), "something of an earlier host's ran late")
	}
}

func TestInitPassesOverNoise(t *testing.T) {
	r, conn := serve(t)
	for _, data := range [][]byte{noise(3, 1<<20), bytes.Repeat([]byte("02"), 1<<18), []byte("\n\n00\n" + strings.Repeat("03", 21) + "\n")} {
		require.NoError(t, conn.SetDeadline(time.Time{}))
		_, err := conn.Write(data)
		require.NoError(t, err)
		require.NoError(t, control.NewClient(conn).Ping(patient(t)))
	}
	require.Empty(t, r.take())
}

func TestCancelledCall(t *testing.T) {
	r, conn := serve(t)
	c := control.NewClient(conn)
	ctx, cancel := context.WithCancel(t.Context())
	release := make(chan struct{})
	r.diff = func(io.Writer) error {
		cancel()
		<-release
		return errors.New("too late")
	}
	require.ErrorIs(t, c.Diff(ctx, io.Discard, 1), context.Canceled)
	require.ErrorIs(t, c.Freeze(ctx), context.Canceled)
	close(release)
	require.NoError(t, c.Thaw(patient(t)))
	require.Equal(t, "refresh unfreeze", r.take())
}

func TestMalformedReplies(t *testing.T) {
	for name, test := range map[string]struct {
		afterNonce []byte
		want       error
	}{
		"unknown status": {[]byte{7, 0, 0, 0, 0}, control.ErrProtocol},
		"too long":       {[]byte{0, 255, 255, 255, 255}, control.ErrProtocol},
		"cut short":      {[]byte{0, 0, 0, 0, 9, 1}, control.ErrBroken},
		"no nonce":       {nil, control.ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			host, guest := net.Pipe()
			var peer sync.WaitGroup
			defer peer.Wait()
			defer host.Close()
			peer.Go(func() {
				defer guest.Close()
				line := make([]byte, 256)
				guest.Read(line)
				var nonce []byte
				fmt.Sscanf(string(line[1:33]), "%x", &nonce)
				if test.afterNonce == nil {
					io.Copy(guest, rand.NewChaCha8([32]byte{}))
				}
				guest.Write(append(nonce, test.afterNonce...))
			})
			require.ErrorIs(t, control.NewClient(host).Ping(patient(t)), test.want)
		})
	}
}

func TestLastWords(t *testing.T) {
	const panicked = "[ 2.1] Kernel panic - not syncing: Out of memory\r\n[ 2.2] CPU: 0 PID: 1\r\n"
	for console, want := range map[string]string{
		"":                 "",
		"booting\n":        "",
		control.StopPrefix: "",
		panicked:           "the guest's kernel panicked: Out of memory",
		"x\r\n" + control.StopPrefix + "the agent exited\r\nreboot\r\n": "the agent exited",
		control.StopPrefix + "first\n" + panicked:                       "the guest's kernel panicked: Out of memory",
		control.StopPrefix + "a\x1b[0m\rb\xff":                          "a [0m b?",
		control.StopPrefix + strings.Repeat("x", 1<<16):                 strings.Repeat("x", 512),
	} {
		got, ok := control.StopReason([]byte(console))
		require.Equal(t, want, got)
		require.Equal(t, want != "", ok)
	}
}
