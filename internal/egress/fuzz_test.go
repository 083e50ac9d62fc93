package egress_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/egress/secret"
)

func firstOfTLS() []byte {
	near, far := net.Pipe()
	defer far.Close()
	go tls.Client(near, &tls.Config{ServerName: "api.test"}).Handshake()
	hello := make([]byte, 16<<10)
	n, _ := far.Read(hello)
	return hello[:n]
}

// poolOfOneSecret sends every connection to upstream. Its Vault is a stand-in, since each of the
// fuzzer's processes would start a real one, and be killed before it could stop it.
func poolOfOneSecret(f *testing.F, upstream http.HandlerFunc) *egress.Pool {
	dir := f.TempDir()
	socket, tokenFile := filepath.Join(dir, "s"), filepath.Join(dir, "token")
	require.NoError(f, os.WriteFile(tokenFile, []byte("any"), 0o600))
	listener, err := net.Listen("unix", socket) // TCP would run out of ports
	require.NoError(f, err)
	server := &http.Server{Handler: upstream, ErrorLog: log.New(io.Discard, "", 0)}
	go server.Serve(listener)
	f.Cleanup(func() { server.Close() })
	vault := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"data": {"token": %q}}`, token)
	}))
	f.Cleanup(vault.Close)

	policy := onLoopback(80)
	policy.Secrets = []egress.Secret{{Env: "API_TOKEN", Path: "secret/api", Field: "token", Hosts: []string{"api.test"}, AllowPlainHTTP: true}}
	options := egress.Options{Vault: secret.Config{Address: vault.URL}, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}}
	options.Authority, _ = newAuthority(f)
	pool, err := egress.NewPool(policy, options, tokenFile)
	require.NoError(f, err)
	f.Cleanup(func() { pool.Close(context.Background()) })
	return pool
}

func startsWithWholeRequest(sent []byte) bool {
	r, err := http.ReadRequest(bufio.NewReader(bytes.NewReader(sent)))
	if err == nil {
		_, err = io.Copy(io.Discard, r.Body)
	}
	return err == nil
}

// FuzzFirstBytes sends anything to a secret's host, which echoes it. The secret goes to no other
// Host and never comes back, the platform gets no blame, and the connection ends with one record.
func FuzzFirstBytes(f *testing.F) {
	bearer := "Authorization: Bearer " + egress.Placeholder("API_TOKEN") + "\r\n"
	sound := "GET /a?b HTTP/1.1\r\nHost: api.test\r\n" + bearer + "\r\n"
	for _, seed := range []string{
		sound,
		"POST / HTTP/1.1\r\nHost: API.test.:80\r\nTransfer-Encoding: chunked\r\nTrailer: A\r\n" + bearer + "\r\n1\r\nx\r\n0\r\nA: b\r\n\r\n",
		"GET http://other.test/ HTTP/1.1\r\nHost: api.test\r\n" + bearer + "\r\n",
		"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n" + bearer + "\r\n",
		"CONNECT api.test:80 HTTP/1.1\r\nHost: api.test\r\n\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "SSH-2.0-x\r\n", "GE", "", string(firstOfTLS()),
	} {
		f.Add([]byte(seed))
	}
	var misled atomic.Bool
	pool := poolOfOneSecret(f, func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		seen := fmt.Sprint(r.RequestURI, r.Header, r.Trailer)
		if strings.Contains(seen, token) && !strings.HasPrefix(strings.ToLower(strings.TrimPrefix(r.Host, "[")), "api.test") {
			misled.Store(true)
		}
		w.Header().Set("Seen", r.Header.Get("Authorization"))
		io.WriteString(w, seen)
	})
	f.Fuzz(func(t *testing.T, sent []byte) {
		sent = sent[:min(len(sent), 16<<10)] // which the sockets hold while nothing is read
		var records atomic.Int32
		g := pool.NewGate(pool.Ceiling(), egress.Hooks{
			Record:    func(egress.Record) { records.Add(1) },
			Disturbed: func(code string) { t.Errorf("the platform was blamed: %s", code) },
		})
		defer g.Close()
		conn, err := g.Dial(t.Context(), "api.test", 80)
		require.NoError(t, err)
		conn.Write(sent)
		var got bytes.Buffer
		replies := bufio.NewReader(io.TeeReader(conn, &got))
		if startsWithWholeRequest(sent) {
			replies.Peek(1) // an end of input would cancel the request
		}
		conn.(interface{ CloseWrite() error }).CloseWrite()
		io.Copy(io.Discard, replies)
		conn.Close()

		if string(sent) == sound {
			require.Contains(t, got.String(), "Seen: Bearer "+strings.Repeat("*", len(token)))
		}
		require.NotContains(t, got.String(), token)
		require.False(t, misled.Swap(false), "the secret went to another Host")
		require.EqualValues(t, 1, records.Load())
		require.Zero(t, g.Open())
	})
}
