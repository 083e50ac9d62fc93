package e2e_test

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// guestServers serves HTTP on port 8000. On port 8001 it answers in capitals, at end of input.
const guestServers = `python3 - <<'END'
import base64, hashlib, http.server, json, os, socketserver, sys, threading
go = threading.Event()

class Web(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_): pass
    def answer(self):
        target, write = self.requestline.split()[1], self.wfile.write
        if target == "/stream":
            write(b"HTTP/1.1 200 OK\r\n\r\nfirst\n")
            go.wait()
            write(b"second\n")
        elif target == "/forge":
            write(b"HTTP/1.1 103 Early Hints\r\n%s: 1\r\n\r\n" % self.headers["Forge"].encode())
            write(b"HTTP/1.1 404 No\r\n%s: 1\r\npaddock-any: 1\r\nOwn: 1\r\n\r\nmine" % self.headers["Forge"].encode())
        elif target == "/garbage":
            write(b"garbage\r\n\r\n")
        elif target == "/socket":
            key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
            accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
            write(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n" % accept)
            while head := self.rfile.read(6):
                text = bytes(b ^ head[2 + i % 4] for i, b in enumerate(self.rfile.read(head[1] & 127)))
                write(bytes([head[0], len(text)]) + text.upper())
        else:
            if target == "/go":
                go.set()
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen = dict(Method=self.command, Target=target, Headers=str(self.headers), Bytes=len(body))
            write(b"HTTP/1.1 200 OK\r\n\r\n" + json.dumps(seen).encode())
    do_GET = do_PATCH = answer

class Raw(socketserver.StreamRequestHandler):
    def handle(self): self.wfile.write(self.rfile.read().upper())

web, raw = (socketserver.ThreadingTCPServer(("127.0.0.1", port), handler) for port, handler in ((8000, Web), (8001, Raw)))
if os.fork() == 0:
    threading.Thread(target=raw.serve_forever).start()
    web.serve_forever()
END`

func TestPorts(t *testing.T) {
	c := shared(t)
	s := c.lease(t, api.LeaseRequest{})
	s.sh(t, guestServers)
	ports := "/v1/leases/" + s.ID + "/ports/"
	get := func(t *testing.T, path string, header http.Header) *http.Response {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, c.Addr+ports+path, nil)
		require.NoError(t, err)
		req.Header = header
		req.Header.Set("Authorization", "Bearer "+c.Token)
		reply, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		return reply
	}
	type request struct {
		Method, Target, Headers string
		Bytes                   int
	}
	arrives := func(t *testing.T, method, path, body string, header ...string) (seen request) {
		status, reply := c.call(t, method, ports+"8000"+path, body, header...)
		require.Equal(t, http.StatusOK, status, reply)
		require.NoError(t, json.Unmarshal([]byte(reply), &seen))
		return seen
	}
	socket := func(t *testing.T) *websocket.Conn {
		conn, _, err := websocket.Dial(t.Context(), c.Addr+ports+"8000/socket", &websocket.DialOptions{
			HTTPHeader: http.Header{"Authorization": {"Bearer " + c.Token}},
		})
		require.NoError(t, err)
		t.Cleanup(func() { conn.CloseNow() })
		return conn
	}

	t.Run("a request arrives as it was sent", func(t *testing.T) {
		require.Equal(t, "/", arrives(t, http.MethodGet, "", "").Target)
		for _, target := range []string{"/", "/a/b/", "/a//b/../c", "//a", "/a%2Fb%20c", "/?a=1&a=%26;b", "/v1/leases?x"} {
			require.Equal(t, target, arrives(t, http.MethodGet, target, "").Target)
		}
		seen := arrives(t, http.MethodPatch, "/up", strings.Repeat("a", 5<<20))
		require.Equal(t, []any{http.MethodPatch, 5 << 20}, []any{seen.Method, seen.Bytes})
	})

	t.Run("but without the caller's token", func(t *testing.T) {
		headers := arrives(t, http.MethodGet, "/", "", "Paddock-Any", "1", "Own", "1").Headers
		require.Contains(t, headers, "Own: 1")
		for _, text := range []string{c.Token, "Authorization", "Paddock"} {
			require.NotContains(t, headers, text)
		}
		require.Contains(t, arrives(t, http.MethodGet, "/", "", api.SandboxAuthorization, "Bearer inner").Headers, "\nAuthorization: Bearer inner")
		status, _ := c.call(t, http.MethodGet, ports+"8000/", "", "Authorization", "")
		require.Equal(t, http.StatusUnauthorized, status)
	})

	t.Run("a reply streams", func(t *testing.T) {
		reply := get(t, "8000/stream", http.Header{})
		defer reply.Body.Close()
		body := bufio.NewReader(reply.Body)
		awaitText(t, body, "first\n")
		arrives(t, http.MethodGet, "/go", "")
		awaitText(t, body, "second\n")
	})

	t.Run("a server cannot speak in Paddock's name", func(t *testing.T) {
		reply := get(t, "8000/forge", http.Header{"Forge": {nodeapi.UnknownHeader}})
		defer reply.Body.Close()
		body, err := io.ReadAll(reply.Body)
		require.NoError(t, err)
		require.Equal(t, []any{http.StatusNotFound, "mine", "1"}, []any{reply.StatusCode, string(body), reply.Header.Get("Own")})
		for name := range reply.Header {
			require.NotContains(t, name, "Paddock")
		}
		require.Equal(t, api.StateRunning, s.view(t).State)
	})

	t.Run("WebSocket", func(t *testing.T) {
		conn := socket(t)
		for _, text := range []string{"one", "two"} {
			require.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte(text)))
			_, reply, err := conn.Read(t.Context())
			require.NoError(t, err)
			require.Equal(t, strings.ToUpper(text), string(reply))
		}
	})

	t.Run("raw TCP with half-close", func(t *testing.T) {
		tunnel, err := c.API.Dial(t.Context(), s.ID, 8001)
		require.NoError(t, err)
		defer tunnel.Close()
		text := strings.Repeat("a\x00b", 1<<20)
		_, err = io.WriteString(tunnel, text)
		require.NoError(t, err)
		require.NoError(t, tunnel.CloseWrite())
		reply, err := io.ReadAll(tunnel)
		require.NoError(t, err)
		require.True(t, string(reply) == strings.ToUpper(text))
	})

	t.Run("failures are not the platform's", func(t *testing.T) {
		_, err := c.API.Dial(t.Context(), s.ID, 8002)
		require.Contains(t, refusal(t, err, api.CodeNotFound).Message, "8002")
		for path, want := range map[string]int{
			"8002/": http.StatusNotFound, "8000/garbage": http.StatusConflict,
			"0/": http.StatusBadRequest, "65536/": http.StatusBadRequest, "http/": http.StatusBadRequest,
		} {
			status, body := c.call(t, http.MethodGet, ports+path, "")
			require.Equal(t, want, status, "%s: %s", path, body)
		}
	})

	t.Run("a reset cuts what is open", func(t *testing.T) {
		tunnel, err := c.API.Dial(t.Context(), s.ID, 8001)
		require.NoError(t, err)
		defer tunnel.Close()
		conn := socket(t)
		require.Empty(t, s.reset(t).Disturbed)
		reply, _ := io.ReadAll(tunnel)
		require.Empty(t, reply)
		_, _, err = conn.Read(t.Context())
		require.Error(t, err)
		_, err = c.API.Dial(t.Context(), s.ID, 8001)
		refusal(t, err, api.CodeNotFound)
		require.Empty(t, s.view(t).Disturbed)
	})
}
