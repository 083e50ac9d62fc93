package guest_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// say sends each line as a message whose type is the line's first byte, then raw as it is, and ends the stream.
func say(stream *channel.Stream, lines string, raw []byte) {
	conn := wire.NewConn(stream)
	for line := range strings.FieldsFuncSeq(lines, func(r rune) bool { return r == '\n' }) {
		conn.Put(wire.Type(line[0]), []byte(line[1:]))
	}
	conn.Flush()
	stream.Write(raw)
	stream.CloseWrite()
}

// boundedCalls has a sound answer to each kind of call, and what must hold of any that the client takes.
var boundedCalls = []struct {
	answer string
	call   func(*testing.T, *guest.Client) error
}{
	{"\x06\x00\x00\x00\x00\x00\x00\x00\x00out\n\x07\x00\x00\x00\x00\x00\x00\x00\x00e\n\x02" + `{"exit":{"code":137,"signal":9}}`, func(t *testing.T, c *guest.Client) error {
		r, err := c.Run(t.Context(), guest.Command{ID: "a", MaxOutput: 4})
		require.LessOrEqual(t, max(len(r.Stdout), len(r.Stderr)), 4)
		require.True(t, err != nil || 0 <= r.Exit.Code && r.Exit.Code <= 255, r.Exit)
		return err
	}},
	{"\x06\x00\x00\x00\x00\x00\x00\x00\x05ab\n\x06\x7f\x00\x00\x00\x00\x00\x00\x00c\n\x02" + `{"code":1}`, func(t *testing.T, c *guest.Client) error {
		next := map[bool]int64{false: 5}
		_, err := c.Output(t.Context(), "a", wiretypes.Offsets{Stdout: 5}, func(chunk guest.Chunk) error {
			require.GreaterOrEqual(t, chunk.Offset, next[chunk.Stderr])
			next[chunk.Stderr] = chunk.Offset + int64(len(chunk.Data))
			require.Greater(t, next[chunk.Stderr], chunk.Offset)
			return nil
		})
		return err
	}},
	{"\x021\n\x02" + `{"id":"a","pid":2,"argv":["sh"],"exit":{"code":0},"written":{"stdout":1}}`, func(t *testing.T, c *guest.Client) error {
		list, err := c.Processes(t.Context())
		for _, p := range list {
			require.GreaterOrEqual(t, min(int64(p.PID), p.Written.Stdout, p.Written.Stderr), int64(0))
			require.LessOrEqual(t, len(strings.Join(p.Argv, " ")), guest.MaxListedArgv)
		}
		return err
	}},
	{"\x023\n\x04a\n\x04bc\n\x05", func(t *testing.T, c *guest.Client) error {
		body, size, err := c.ReadFile(t.Context(), guest.File{}, 4)
		if err != nil {
			return err
		}
		defer body.Close()
		content, err := io.ReadAll(body)
		require.LessOrEqual(t, len(content), 4)
		require.True(t, err != nil || size == -1 || size == int64(len(content)), "%d bytes of %d", len(content), size)
		return err
	}},
	{"\x02" + `{"type":"symlink","size":1,"mode":420,"target_type":"file","attributes":{"a":"b"}}` + "\n\x05", func(t *testing.T, c *guest.Client) error {
		list, err := c.List(t.Context(), guest.File{}, 1)
		for _, info := range list {
			require.Contains(t, []wiretypes.FileType{wiretypes.FileRegular, wiretypes.FileDirectory, wiretypes.FileSymlink, wiretypes.FileOther}, info.Type)
			require.True(t, info.Size >= 0 && info.Mode <= 0o7777, info)
		}
		return err
	}},
	{"\x021\n\x02" + `{"change":"write","path":"a"}` + "\n\x021", func(t *testing.T, c *guest.Client) error {
		got, err := c.WatchEvents(t.Context(), "a", 0, 0)
		for _, event := range got.Events {
			require.Regexp(t, "^(create|write|remove|rename|chmod|overflow)$", string(event.Change))
		}
		return err
	}},
	{"\x02{}", func(t *testing.T, c *guest.Client) error {
		return c.WriteFile(t.Context(), guest.File{}, strings.NewReader("text"))
	}},
}

// FuzzAnswers has a call end in a result within its bounds, in a refusal that is safe to print, or in
// ErrProtocol. Only the last ends the client.
func FuzzAnswers(f *testing.F) {
	for i, c := range boundedCalls {
		f.Add(uint8(i), c.answer, []byte{})
	}
	f.Add(uint8(0), "\x03"+`{"kind":"denied","message":"no\u001b"}`, []byte{})
	f.Add(uint8(3), "\x02-1", []byte("\x04\x00\x00\x00\x09cut"))
	f.Fuzz(func(t *testing.T, call uint8, lines string, raw []byte) {
		client := impostor(t, func(_ *wire.Conn, s *channel.Stream) { say(s, lines, raw) })
		c := boundedCalls[int(call)%len(boundedCalls)]
		err := c.call(t, client)
		if lines == c.answer {
			require.NoError(t, err)
		}
		if refusal, ok := errors.AsType[*guest.Error](err); ok {
			require.False(t, strings.ContainsFunc(refusal.Message, unicode.IsControl), "%q", refusal.Message)
		} else if err != nil {
			require.ErrorIs(t, err, guest.ErrProtocol)
			require.ErrorIs(t, client.Err(), guest.ErrProtocol)
			return
		}
		require.NoError(t, client.Err())
	})
}

// wall refuses everything, and checks that what it is asked is bounded.
type wall struct{ t *testing.T }

func (w wall) Lookup(name string) []uint16 {
	assert.LessOrEqual(w.t, len(name), 3*wire.MaxEndpoint) // a byte that is not UTF-8 arrives as three
	return nil
}

func (w wall) Dial(_ context.Context, host string, _ uint16) (net.Conn, error) {
	w.Lookup(host)
	return nil, errors.New("refused")
}

// FuzzCallsOfTheGuest has the host close every call that the guest has ended, or else end the client with ErrProtocol.
func FuzzCallsOfTheGuest(f *testing.F) {
	f.Add("\x01lookup\n\x02"+`{"host":"a.test"}`, []byte{})
	f.Add("\x01connect\n\x02"+`{"host":"a.test","port":80}`, []byte("more"))
	f.Add("\x01run\n\x02{}", []byte{})
	f.Add("\x01lookup", []byte("\x02\x00\x7f\xff\xff"))
	f.Fuzz(func(t *testing.T, lines string, raw []byte) {
		hostEnd, guestEnd := net.Pipe()
		sessions := make(chan *channel.Session, 1)
		go channel.Serve(guestEnd, channel.Config{Version: uint32(guest.Version)}, func(s *channel.Session) { sessions <- s })
		client, err := guest.Connect(t.Context(), hostEnd)
		require.NoError(t, err)
		defer client.Close()
		client.ServeEgress(wall{t})

		stream, err := (<-sessions).Open(t.Context())
		require.NoError(t, err)
		defer stream.Close()
		say(stream, lines, raw)
		_, err = io.ReadAll(stream)
		if errors.Is(err, channel.ErrReset) && client.Err() == nil {
			return
		}
		require.ErrorIs(t, client.Err(), guest.ErrProtocol)
	})
}
