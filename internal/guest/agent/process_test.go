package agent_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

func TestBackgroundProcesses(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		b.start(guest.Command{Script: "true", Service: true})
		cat := b.start(guest.Command{Argv: []string{"cat"}, OpenStdin: true, Stdin: []byte("a")})
		sleep := b.start(script("sleep 900; : " + strings.Repeat("é", 5000)))
		require.NoError(t, b.Input(b.ctx, cat, strings.NewReader("b"), false))
		b.reconnect()
		require.NoError(t, b.Input(b.ctx, cat, strings.NewReader("c"), true))
		out, exit := b.follow(cat, 1)
		require.Equal(t, "bc", out)
		require.Zero(t, exit)
		for _, id := range []string{cat, sleep} {
			requireKind(t, guest.KindConflict, b.Input(b.ctx, id, strings.NewReader("d"), false))
			requireKind(t, guest.KindConflict, b.Resize(b.ctx, id, guest.Size{}))
		}

		list, err := b.Processes(b.ctx)
		require.NoError(t, err)
		require.Len(t, list, 2)
		require.Equal(t, guest.Status{ID: cat, PID: list[0].PID, Argv: []string{"cat"}, Exit: &guest.Exit{}, Written: wiretypes.Offsets{Stdout: 3}}, list[0])
		require.Nil(t, list[1].Exit)

		requireKind(t, guest.KindInvalid, b.Signal(b.ctx, sleep, 99))
		require.NoError(t, b.Signal(b.ctx, sleep, syscall.SIGTERM))
		_, exit = b.follow(sleep, 0)
		require.Equal(t, guest.Exit{Code: 143, Signal: 15}, exit)
	})
}

func TestOldOutputIsDropped(t *testing.T) {
	b := inNamespaces(t)
	id := b.start(guest.Command{Script: "head -c 5000000 /dev/zero; printf end", MaxOutput: 3})
	b.follow(id, 1<<40)
	_, err := b.Output(b.ctx, id, wiretypes.Offsets{}, func(c guest.Chunk) error {
		require.Equal(t, guest.Chunk{Offset: 5000000, Data: []byte("end")}, c)
		return io.ErrShortWrite
	})
	require.Equal(t, io.ErrShortWrite, err)
}

func TestBackpressureLosesNothing(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		id := b.start(guest.Command{Script: "seq 3000000", MaxOutput: 4 << 20, Backpressure: true})
		var got []byte
		enough := errors.New("enough")
		for err := enough; errors.Is(err, enough); b.reconnect() {
			from := len(got)
			_, err = b.Output(b.ctx, id, wiretypes.Offsets{Stdout: int64(from)}, func(c guest.Chunk) error {
				require.EqualValues(t, len(got), c.Offset)
				if got = append(got, c.Data...); len(got) > from+1<<20 {
					return enough
				}
				return nil
			})
		}
		require.Len(t, got, 22888896)

		id = b.start(guest.Command{Script: "head -c 9M /dev/zero; touch /done", Backpressure: true})
		require.NoError(t, b.Forget(b.ctx, id))
		b.await("[ -e /done ]")
	})
}

func TestAbandonedInputBlocksNobody(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		id := b.start(guest.Command{Script: "until [ -e /go ]; do sleep 0.02; done; tail -c 3", OpenStdin: true})
		ctx, cancel := context.WithCancel(b.ctx)
		r, w := io.Pipe()
		defer w.Close()
		go func() {
			w.Write(make([]byte, 512<<10))
			cancel()
		}()
		require.ErrorIs(t, b.Input(ctx, id, r, true), context.Canceled)
		b.sh("touch /go")
		require.NoError(t, b.Input(b.ctx, id, strings.NewReader("end"), true))
		out, _ := b.follow(id, 0)
		require.Equal(t, "end", out)
	})
}

func TestTerminal(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		size := &guest.Size{Rows: 24, Cols: 80}
		id := b.start(guest.Command{Script: "stty size >&2; touch /tmp/began; read x; stty size; cat; echo $x $TERM", TTY: size, User: "user"})
		b.await("[ -e /tmp/began ]")
		require.NoError(t, b.Resize(b.ctx, id, guest.Size{Rows: 50, Cols: 132}))
		require.NoError(t, b.Input(b.ctx, id, strings.NewReader("hi\n"), true))
		out, exit := b.follow(id, 0)
		require.Equal(t, "24 80\r\nhi\r\n50 132\r\nhi xterm\r\n", out)
		require.Zero(t, exit)

		id = b.start(guest.Command{Argv: []string{"sleep", "900"}, TTY: size})
		require.NoError(t, b.Input(b.ctx, id, strings.NewReader("\x03"), false))
		_, exit = b.follow(id, 0)
		require.Equal(t, guest.Exit{Code: 130, Signal: 2}, exit)

		out, _ = b.follow(b.start(guest.Command{Script: "seq 20000", TTY: size}), 0)
		require.Len(t, out, 128894)
		b.await(`[ "$(ls /dev/pts)" = ptmx ]`)
	})
}
