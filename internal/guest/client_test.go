package guest_test

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/channel"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// impostor connects to an agent that answers every call with answer. Package agent tests the real one.
func impostor(t *testing.T, answer func(*wire.Conn, *channel.Stream)) *guest.Client {
	hostEnd, guestEnd := net.Pipe()
	config := channel.Config{Version: uint32(guest.Version), MaxAccepted: channel.MaxStreams}
	go channel.Serve(guestEnd, config, func(s *channel.Session) {
		go func() {
			for stream, err := s.Accept(); err == nil; stream, err = s.Accept() {
				conn := wire.NewConn(stream)
				answer(conn, stream)
				conn.Flush()
			}
		}()
	})
	client, err := guest.Connect(t.Context(), hostEnd)
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

var calls = map[string]func(context.Context, *guest.Client) error{
	"run": func(ctx context.Context, c *guest.Client) error {
		_, err := c.Run(ctx, guest.Command{ID: "a", MaxOutput: 4})
		return err
	},
	"output": func(ctx context.Context, c *guest.Client) error {
		_, err := c.Output(ctx, "a", wiretypes.Offsets{Stdout: 5}, func(guest.Chunk) error { return nil })
		return err
	},
	"start": func(ctx context.Context, c *guest.Client) error {
		_, err := c.Start(ctx, guest.Command{ID: "a"})
		return err
	},
	"processes": func(ctx context.Context, c *guest.Client) error {
		_, err := c.Processes(ctx)
		return err
	},
	"read": func(ctx context.Context, c *guest.Client) error {
		body, _, err := c.ReadFile(ctx, guest.File{}, 4)
		if err != nil {
			return err
		}
		defer body.Close()
		_, err = io.ReadAll(body)
		return err
	},
	"write": func(ctx context.Context, c *guest.Client) error {
		r, w := io.Pipe()
		defer w.Close()
		return c.WriteFile(ctx, guest.File{}, r)
	},
	"stat": func(ctx context.Context, c *guest.Client) error {
		_, err := c.Stat(ctx, guest.File{})
		return err
	},
	"list": func(ctx context.Context, c *guest.Client) error {
		_, err := c.List(ctx, guest.File{}, 1)
		return err
	},
	"events": func(ctx context.Context, c *guest.Client) error {
		_, err := c.WatchEvents(ctx, "a", 0, 0)
		return err
	},
	"kill": func(ctx context.Context, c *guest.Client) error { return c.KillAll(ctx) },
}

func requireBlame(t *testing.T, call string, answer func(*wire.Conn, *channel.Stream)) {
	client := impostor(t, answer)
	require.ErrorIs(t, calls[call](t.Context(), client), guest.ErrProtocol)
	<-client.Done()
	require.ErrorIs(t, client.Err(), guest.ErrProtocol)
}

func TestMalformedAnswersEndTheClient(t *testing.T) {
	for name, answer := range map[string]func(*wire.Conn, *channel.Stream){
		"nothing":  func(_ *wire.Conn, s *channel.Stream) { s.CloseWrite() },
		"a reset":  func(_ *wire.Conn, s *channel.Stream) { s.Close() },
		"4 GiB":    func(_ *wire.Conn, s *channel.Stream) { s.Write([]byte{byte(wire.TypeValue), 255, 255, 255, 255}) },
		"not JSON": func(c *wire.Conn, _ *channel.Stream) { c.Put(wire.TypeValue, []byte("{")) },
		"a long error": func(c *wire.Conn, _ *channel.Stream) {
			c.PutJSON(wire.TypeError, wire.Error{Message: strings.Repeat("a", 1<<17)})
		},
		"no such type": func(c *wire.Conn, _ *channel.Stream) { c.Put(99, nil) },
	} {
		for call := range calls {
			t.Run(call+"/"+name, func(t *testing.T) { requireBlame(t, call, answer) })
		}
	}
}

func TestVictimsNamesAreBoundedAndPrintable(t *testing.T) {
	client := impostor(t, func(c *wire.Conn, _ *channel.Stream) {
		c.PutJSON(wire.TypeValue, guest.Outcome{OOMVictims: []string{"a\x1b\n" + strings.Repeat("b", 1000)}})
	})
	result, err := client.Run(t.Context(), guest.Command{ID: "a"})
	require.NoError(t, err)
	require.Equal(t, []string{"a??" + strings.Repeat("b", guest.MaxVictimName-3)}, result.OOMVictims)
}

func TestAnswersPastABoundEndTheClient(t *testing.T) {
	value := func(json string) func(*wire.Conn) { return func(c *wire.Conn) { c.Put(wire.TypeValue, []byte(json)) } }
	file := func(size int, text string) func(*wire.Conn) {
		return func(c *wire.Conn) {
			c.PutJSON(wire.TypeValue, size)
			c.Put(wire.TypeData, []byte(text))
			c.Put(wire.TypeEnd, nil)
		}
	}
	many := func(first, each string) func(*wire.Conn) {
		return func(c *wire.Conn) {
			value(first)(c)
			for c.Spill() == nil {
				value(each)(c)
			}
		}
	}
	long := strings.Repeat("a", 60_000)
	for name, answer := range map[string]func(*wire.Conn){
		"run/victims":         value(`{"oom_victims": [` + strings.Repeat(`"a",`, guest.MaxVictims) + `"a"]}`),
		"stat/type":           value(`{"type": "door"}`),
		"stat/size":           value(`{"type": "file", "size": -1}`),
		"list/endless":        many(`{"type": "file"}`, `{"type": "file", "path": "`+long+`"}`),
		"events/endless":      many("1000000000", `{"change": "write", "path": "`+long+`"}`),
		"events/change":       many("1", `{"change": "melt"}`),
		"start/long note":     value(`{"id": "a", "note": "` + long + `"}`),
		"run/too much":        func(c *wire.Conn) { c.PutOutput(wire.TypeStderr, 0, []byte("12345")) },
		"run/empty output":    func(c *wire.Conn) { c.PutOutput(wire.TypeStdout, 0, nil) },
		"run/exit code":       value(`{"exit": {"code": 256}}`),
		"output/going back":   func(c *wire.Conn) { c.PutOutput(wire.TypeStdout, 4, []byte("1")) },
		"output/signal":       value(`{"code": 0, "signal": 9}`),
		"start/another id":    value(`{"id": "b"}`),
		"start/long argv":     value(`{"id": "a", "argv": [` + strings.Repeat(`"",`, 5000) + `""]}`),
		"processes/too many":  value("1000000"),
		"read/past the limit": file(5, "12345"),
		"read/unknown size":   file(-1, "12345"),
		"read/long":           file(2, "123"),
		"read/short":          file(2, "1"),
		"read/empty piece":    file(0, ""),
	} {
		t.Run(name, func(t *testing.T) {
			call, _, _ := strings.Cut(name, "/")
			requireBlame(t, call, func(c *wire.Conn, _ *channel.Stream) { answer(c) })
		})
	}
}

func TestSilenceIsNotTheGuestsFault(t *testing.T) {
	for name, call := range calls {
		t.Run(name, func(t *testing.T) {
			then := make(chan func(), 1)
			client := impostor(t, func(*wire.Conn, *channel.Stream) { (<-then)() })
			ctx, cancel := context.WithCancel(t.Context())
			then <- cancel
			require.ErrorIs(t, call(ctx, client), context.Canceled)
			require.NoError(t, client.Err())

			then <- func() { client.Close() }
			require.ErrorIs(t, call(t.Context(), client), guest.ErrBroken)
		})
	}
}

func TestRefusalsArePlainText(t *testing.T) {
	client := impostor(t, func(c *wire.Conn, _ *channel.Stream) {
		c.PutJSON(wire.TypeError, wire.Error{Kind: "platform", Message: "a\x1b[2J\nb"})
	})
	for _, call := range calls {
		require.Equal(t, &guest.Error{Kind: guest.KindOther, Message: "a?[2J?b"}, call(t.Context(), client))
	}
	require.NoError(t, client.Err())
}

// Agents live on in running sandboxes and in snapshots, so these bytes must not change.
func TestMessagesAreThoseOfEarlierReleases(t *testing.T) {
	const stat = `{"path":"/a","type":"file","size":3,"mode":420,"user":"u","group":"g","modified":1700000000500000000}`
	const status = `{"id":"a","pid":7,"argv":["x"],"written":{"stdout":1,"stderr":2}}`
	asked := make(chan string, 1)
	client := impostor(t, func(conn *wire.Conn, _ *channel.Stream) {
		conn.Expect(wire.TypeOp)
		op, _ := conn.Payload(nil, wire.MaxOp)
		var args json.RawMessage
		conn.Value(&args, wire.MaxValue)
		asked <- string(op) + " " + string(args)
		conn.Put(wire.TypeValue, []byte(map[string]string{"set-attributes": stat, "start": status}[string(op)]))
	})

	info, err := client.SetAttributes(t.Context(), guest.File{Path: "/a"}, map[string]string{"user.k": "v"})
	require.NoError(t, err)
	require.Equal(t, `set-attributes {"path":"L2E=","values":{"user.k":"v"}}`, <-asked)
	require.Equal(t, time.Unix(1700000000, 5e8).UTC(), info.ModifiedAt)
	again, err := json.Marshal(guest.StatReply{FileInfo: info, Modified: info.ModifiedAt.UnixNano()})
	require.NoError(t, err)
	require.JSONEq(t, stat, string(again))

	started, err := client.Start(t.Context(), guest.Command{ID: "a", Timeout: 1, Login: true})
	require.NoError(t, err)
	require.Equal(t, `start {"id":"a","max_output":0,"timeout":1,"login":true}`, <-asked)
	require.Equal(t, wiretypes.Offsets{Stdout: 1, Stderr: 2}, started.Written)
}
