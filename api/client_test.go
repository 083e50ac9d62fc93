package api_test

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func clientOf(t *testing.T, retryFor time.Duration, handler http.HandlerFunc) (*api.Client, *httptest.Server) {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client, err := api.NewClient(api.Config{Addr: server.URL + "/", Token: "secret", RetryFor: retryFor})
	require.NoError(t, err)
	return client, server
}

func TestClientRepeatsACallUnderOneKey(t *testing.T) {
	var mu sync.Mutex
	var keys, bodies []string
	client, _ := clientOf(t, 0, func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		body, _ := io.ReadAll(r.Body)
		keys, bodies = append(keys, r.Header.Get("Idempotency-Key")), append(bodies, r.Header.Get("Authorization")+" "+string(body))
		switch len(keys) {
		case 1:
			panic(http.ErrAbortHandler)
		case 2:
			httpio.Fail(w, api.Errorf(api.CodeUnavailable, "restarting"))
		case 3:
			http.Error(w, "<html>", http.StatusBadGateway)
		case 4:
			w.Header().Set("Content-Length", "100")
			_, _ = io.WriteString(w, `{"stdout"`)
		default:
			httpio.Reply(w, http.StatusOK, api.ExecResult{Stdout: "hi"})
		}
	})
	for range 2 {
		result, err := client.Exec(t.Context(), "l", api.ExecRequest{Program: api.Program{Command: "x"}})
		require.NoError(t, err)
		require.Equal(t, "hi", result.Stdout)
	}
	require.Len(t, keys, 6)
	for i, key := range keys {
		require.Equal(t, i < 5, key == keys[0])
		require.Equal(t, `Bearer secret {"command":"x"}`, bodies[i])
	}
}

func TestClientRepeatsAnUploadOnlyIfItCanBeSentWhole(t *testing.T) {
	var calls atomic.Int32
	var last atomic.Value
	client, _ := clientOf(t, 0, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		last.Store(r.URL.RawQuery + " " + string(body))
		if calls.Add(1)%2 == 1 {
			httpio.Fail(w, api.Errorf(api.CodeUnavailable, "restarting"))
		}
	})
	content := strings.NewReader("skip,rest")
	_, _ = content.Seek(5, io.SeekStart)
	require.NoError(t, client.WriteFile(t.Context(), "l", "/a&b", content, api.WriteOptions{Mode: 0o755, User: "u"}))
	require.Equal(t, "mode=755&path=%2Fa%26b&user=u rest", last.Load())

	err := client.WriteFile(t.Context(), "l", "/a", io.MultiReader(strings.NewReader("once")), api.WriteOptions{})
	require.Equal(t, api.CodeUnavailable, api.CodeOf(err))
	calls.Store(0)
	require.Equal(t, api.CodeUnavailable, api.CodeOf(client.Input(t.Context(), "l", "p", strings.NewReader("keys"), false)))

	err = client.WriteFile(t.Context(), "l", "/a", iotest.ErrReader(errors.New("bad sector")), api.WriteOptions{})
	require.Equal(t, api.CodeInvalid, api.CodeOf(err))
	require.ErrorContains(t, err, "bad sector")
}

func TestClientNeverRepeatsACallThatWouldActTwice(t *testing.T) {
	ctx := t.Context()
	for name, call := range map[string]func(*api.Client) error{
		"a signal":                          func(c *api.Client) error { return c.Signal(ctx, "l", "p", "SIGINT") },
		"the end of input, a terminal's ^D": func(c *api.Client) error { return c.Input(ctx, "l", "p", nil, true) },
		"a recorded signal": func(c *api.Client) error {
			body, err := c.Repeat(ctx, "l", api.Call{Method: "POST", Route: "/processes/p/signal", Content: `{"signal":"INT"}`})
			if err != nil {
				return err
			}
			return body.Close()
		},
		"a rename": func(c *api.Client) error {
			_, err := c.Move(ctx, "l", api.MoveRequest{})
			return err
		},
		"taking a watch's next events": func(c *api.Client) error {
			_, err := c.WatchEvents(ctx, "l", "w", -1, 0)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			var arrived atomic.Int32
			client, _ := clientOf(t, 0, func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path != "/v1/pools" && arrived.Add(1) == 1 {
					panic(http.ErrAbortHandler)
				}
				_, _ = io.WriteString(w, "{}")
			})
			// net/http has repeats of its own, on a connection that was used before.
			_, err := client.Pools(ctx)
			require.NoError(t, err)
			require.Equal(t, api.CodeUnavailable, api.CodeOf(call(client)))
			require.EqualValues(t, 1, arrived.Load())
			require.NoError(t, call(client))
		})
	}
}

func TestClientErrors(t *testing.T) {
	client, server := clientOf(t, 100*time.Millisecond, func(w http.ResponseWriter, r *http.Request) {
		switch strings.TrimPrefix(r.URL.EscapedPath(), "/v1/leases/") {
		case "a%2Ffiles":
			httpio.Fail(w, api.Errorf(api.CodeNotFound, "no lease"))
		case "down":
			httpio.Fail(w, api.Errorf(api.CodeUnavailable, "down"))
		case "cut/files":
			w.Header().Set("Content-Length", "100")
		default:
			http.NotFound(w, r)
		}
	})
	for id, want := range map[string]api.Error{
		"a/files": {Code: api.CodeNotFound},
		"down":    {Code: api.CodeUnavailable, Fault: api.FaultPlatform},
		"proxy":   {Code: api.CodeInvalid, Fault: api.FaultPlatform},
		"":        {Code: api.CodeInvalid},
		"..":      {Code: api.CodeInvalid},
	} {
		var got *api.Error
		require.ErrorAs(t, client.Release(t.Context(), id), &got)
		require.Equal(t, want, api.Error{Code: got.Code, Fault: got.Fault}, id)
	}
	require.ErrorContains(t, client.ReleaseByLabel(t.Context(), nil), "at least one label")

	file, err := client.ReadFile(t.Context(), "cut", "/a")
	require.NoError(t, err)
	_, err = io.ReadAll(file)
	require.Equal(t, api.CodeUnavailable, api.CodeOf(err))
	require.NoError(t, file.Close())

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, client.Release(ctx, "down"), context.Canceled)

	server.Close()
	patient, err := api.NewClient(api.Config{Addr: server.Listener.Addr().String(), RetryFor: time.Hour})
	require.NoError(t, err)
	_, err = patient.Pools(t.Context())
	require.ErrorContains(t, err, "cannot reach Paddock at "+server.URL)

	for _, addr := range []string{"", "ftp://host", "http://", "host:port", "http://host?x"} {
		_, err := api.NewClient(api.Config{Addr: addr})
		require.ErrorContains(t, err, "address", addr)
	}
}

func TestClientTunnelHalfCloses(t *testing.T) {
	client, _ := clientOf(t, 0, func(w http.ResponseWriter, r *http.Request) {
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: "+r.Header.Get("Upgrade")+"\r\n\r\n"+r.URL.Path)
		_, _ = io.Copy(conn, buffered)
	})
	tunnel, err := client.Dial(t.Context(), "l", 80)
	require.NoError(t, err)
	defer tunnel.Close()
	_, err = io.WriteString(tunnel, " ping")
	require.NoError(t, err)
	require.NoError(t, tunnel.CloseWrite())
	reply, err := io.ReadAll(tunnel)
	require.NoError(t, err)
	require.Equal(t, "/v1/leases/l/tunnels/80 ping", string(reply))
}

func TestClientReadsEveryPage(t *testing.T) {
	client, _ := clientOf(t, 0, func(w http.ResponseWriter, r *http.Request) {
		at := r.URL.Query().Get("next")
		httpio.Reply(w, http.StatusOK, api.LeaseList{
			Leases: []api.Lease{{ID: at + r.URL.Query().Get("label")}},
			Next:   map[string]string{"": "2"}[at],
		})
	})
	leases, err := client.Leases(t.Context(), map[string]string{"k": "v=&"})
	require.NoError(t, err)
	require.Equal(t, []api.Lease{{ID: "k=v=&"}, {ID: "2k=v=&"}}, leases)
}

func TestClientOutputIsExactAcrossBreaks(t *testing.T) {
	streams := map[string]string{"stdout": strings.Repeat("\x00\xffout", 20), "stderr": strings.Repeat("err\n", 20)}
	var attaches atomic.Uint64
	client, _ := clientOf(t, 0, func(w http.ResponseWriter, r *http.Request) {
		random := rand.New(rand.NewPCG(7, attaches.Add(1)))
		for name, all := range streams {
			at, _ := strconv.Atoi(r.URL.Query().Get(name))
			for ; at < len(all); at += 5 {
				line, _ := json.Marshal(api.OutputEvent{Stream: name, Offset: int64(at), Data: []byte(all[at : at+5])})
				switch random.IntN(10) {
				case 0:
					_, _ = w.Write(line[:random.IntN(len(line))])
					return
				case 1:
					_ = json.NewEncoder(w).Encode(api.OutputEvent{Error: api.Errorf(api.CodeUnavailable, "restarting")})
					return
				}
				_, _ = w.Write(append(line, '\n'))
			}
		}
		_ = json.NewEncoder(w).Encode(api.OutputEvent{Exit: &api.ProcessExit{ExitCode: 3}})
	})
	got := map[string]string{}
	exit, err := client.Output(t.Context(), "l", "p", api.Offsets{}, func(event api.OutputEvent) error {
		got[event.Stream] += string(event.Data)
		return nil
	})
	require.NoError(t, err)
	require.Equal(t, 3, exit.ExitCode)
	require.Equal(t, streams, got)
	require.Greater(t, attaches.Load(), uint64(2))
}
