package egress_test

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/coder/websocket"
	"github.com/hashicorp/go-hclog"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress"
)

var (
	placeholder = egress.Placeholder("API_TOKEN")
	stars       = strings.Repeat("*", len(token))
)

// mirror notes each request's Authorization, and gives it back in as many ways as it can.
type mirror struct{ got atomic.Value }

func (m *mirror) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	auth := r.Header.Get("Authorization")
	m.got.Store(auth)
	w.Header().Set("X-Echo", auth)
	flusher := http.NewResponseController(w)
	switch name := r.URL.Path[1:]; name {
	case "gzip", "deflate", "zstd", "br":
		w.Header().Set("Content-Encoding", name)
		var packer io.WriteCloser = gzip.NewWriter(w)
		switch name {
		case "deflate":
			packer = zlib.NewWriter(w)
		case "zstd":
			packer, _ = zstd.NewWriter(w)
		}
		io.WriteString(packer, auth)
		packer.Close()
	case "duplex":
		flusher.EnableFullDuplex()
		flusher.Flush()
		for lines := bufio.NewScanner(r.Body); lines.Scan(); flusher.Flush() {
			fmt.Fprintln(w, lines.Text(), auth)
		}
	case "socket":
		conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover, CompressionThreshold: 1})
		for err == nil {
			conn.SetReadLimit(-1)
			var message []byte
			if _, message, err = conn.Read(r.Context()); err == nil {
				conn.Write(r.Context(), websocket.MessageText, append([]byte(auth), message...))
			}
		}
	case "garbage":
		conn, _, _ := flusher.Hijack()
		fmt.Fprintf(conn, "%s\r\n\r\n", auth)
		conn.Close()
	default:
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Trailer", "X-After")
		for _, c := range auth {
			fmt.Fprintf(w, "%c", c)
			flusher.Flush()
		}
		w.Header().Set("X-After", auth)
		w.Header().Set(http.TrailerPrefix+"X-Surprise", auth)
	}
}

func get(t *testing.T, client *http.Client, url string, edit func(*http.Request)) (*http.Response, string) {
	t.Helper()
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(_ int, h textproto.MIMEHeader) error {
		if strings.Contains(fmt.Sprint(h), token) {
			t.Error("an informational reply holds the secret")
		}
		return nil
	}})
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	require.NoError(t, err)
	request.Header.Set("Authorization", "Bearer "+placeholder)
	if edit != nil {
		edit(request)
	}
	reply, err := client.Do(request)
	require.NoError(t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	require.NotContains(t, fmt.Sprint(reply.Header, reply.Trailer, string(body)), token)
	return reply, string(body)
}

func TestSecrets(t *testing.T) {
	w, upstream := newWorld(t), &mirror{}
	var log bytes.Buffer
	w.options.Logger = hclog.New(&hclog.LoggerOptions{Output: &log, Level: hclog.Trace})
	port, plainPort := w.serveTLS(t, upstream), servePlain(t, upstream)
	api, root := "https://"+at("api.test", port), w.options.Authority.Root()
	open := func(t *testing.T, policy egress.Policy) *gate {
		upstream.got.Store("nothing")
		g := newGate(t, policy, w.options, w.tokenFile)
		t.Cleanup(func() {
			g.Close()
			records, _ := g.seen()
			require.NotContains(t, fmt.Sprint(records, log.String()), token)
		})
		return g
	}

	for major := 1; major <= 2; major++ {
		t.Run(fmt.Sprintf("HTTP%d", major), func(t *testing.T) {
			g := open(t, w.policy(port))
			client := g.client(root, major == 2)
			reply, body := get(t, client, api, nil)
			require.Equal(t, major, reply.ProtoMajor)
			require.Equal(t, "Bearer "+token, upstream.got.Load())
			for _, echoed := range []string{body, reply.Header.Get("X-Echo"), reply.Trailer.Get("X-After")} {
				require.Equal(t, "Bearer "+stars, echoed)
			}

			_, body = get(t, client, api, func(r *http.Request) { r.SetBasicAuth("git", placeholder) })
			basic := base64.StdEncoding.EncodeToString([]byte("git:" + token))
			require.Equal(t, "Basic "+basic, upstream.got.Load())
			require.Equal(t, "Basic "+strings.Repeat("*", len(basic)), body)

			for _, encoding := range []string{"gzip", "deflate", "zstd"} {
				_, body = get(t, client, api+"/"+encoding, nil)
				require.Equal(t, "Bearer "+stars, body)
			}
			reply, _ = get(t, client, api+"/br", nil)
			require.Equal(t, http.StatusBadGateway, reply.StatusCode)

			// Each line must come back before the next is sent.
			in, out := io.Pipe()
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, api+"/duplex", in)
			request.Header.Set("Authorization", placeholder)
			go fmt.Fprintln(out, 0)
			reply, err := client.Do(request)
			require.NoError(t, err)
			lines := bufio.NewScanner(reply.Body)
			for i := range 3 {
				require.True(t, lines.Scan())
				require.Equal(t, fmt.Sprint(i, " ", stars), lines.Text())
				fmt.Fprintln(out, i+1)
			}
			g.SetAllow(list(t))
			out.Close()
			_, err = io.ReadAll(reply.Body)
			require.Error(t, err)
			require.Equal(t, egress.VerdictCut, g.last().Verdict)
			require.Equal(t, []string{"API_TOKEN"}, g.last().Secrets)
		})

		t.Run(fmt.Sprintf("HTTP%d for another host is refused", major), func(t *testing.T) {
			client := open(t, w.policy(port)).client(root, major == 2)
			for _, host := range []string{at("other.test", port), "api.test:1"} {
				reply, _ := get(t, client, api, func(r *http.Request) { r.Host = host })
				require.Equal(t, http.StatusMisdirectedRequest, reply.StatusCode)
			}
			require.Equal(t, "nothing", upstream.got.Load())
		})
	}

	t.Run("WebSocket", func(t *testing.T) {
		conn, _, err := websocket.Dial(t.Context(), api+"/socket", &websocket.DialOptions{
			HTTPClient: open(t, w.policy(port)).client(root, false), HTTPHeader: http.Header{"Authorization": {placeholder}},
			CompressionMode: websocket.CompressionContextTakeover,
		})
		require.NoError(t, err)
		conn.SetReadLimit(-1)
		// A message that ends like the start of the secret must not wait for the next.
		for _, text := range []string{token[:3], strings.Repeat("a", 200), strings.Repeat("a", 100_000)} {
			require.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte(text)))
			_, message, err := conn.Read(t.Context())
			require.NoError(t, err)
			require.Equal(t, stars+text, string(message))
		}
		require.NoError(t, conn.Close(websocket.StatusNormalClosure, ""))
	})

	t.Run("other hosts get the placeholder under their own certificate", func(t *testing.T) {
		get(t, open(t, w.policy(port)).client(w.upstreams.Root(), true), "https://"+at("other.test", port), nil)
		require.Equal(t, "Bearer "+placeholder, upstream.got.Load())
	})

	t.Run("a secret stays with its own hosts", func(t *testing.T) {
		policy := w.policy(port)
		policy.Secrets = append(policy.Secrets, egress.Secret{Env: "B", Path: "secret/data/api", Field: "token", Hosts: []string{"other.test"}})
		get(t, open(t, policy).client(root, true), "https://"+at("other.test", port), nil)
		require.Equal(t, "Bearer "+placeholder, upstream.got.Load())
	})

	t.Run("the upstream is verified", func(t *testing.T) {
		policy := w.policy(port)
		policy.Egress.CAFile = ""
		g := open(t, policy)
		_, body := get(t, g.client(root, true), api, nil)
		require.Contains(t, body, "certificate")
		require.Equal(t, "nothing", upstream.got.Load())
		_, disturbed := g.seen()
		require.Empty(t, disturbed)
	})

	t.Run("roots that cannot be read yet are our fault", func(t *testing.T) {
		policy, options := w.policy(port), w.options
		policy.Egress.CAFile = filepath.Join(t.TempDir(), "ca.pem")
		options.LazyRoots = true
		g := newGate(t, policy, options, w.tokenFile)
		_, err := g.client(root, true).Get(api)
		require.Error(t, err)
		_, disturbed := g.seen()
		require.Equal(t, []string{egress.DisturbedSecretUnavailable}, disturbed)

		require.NoError(t, os.Symlink(w.upstreamCA, policy.Egress.CAFile))
		reply, _ := get(t, g.client(root, true), api, nil)
		require.Equal(t, "Bearer "+token, upstream.got.Load(), reply.Status)
	})

	t.Run("plain HTTP only if asked", func(t *testing.T) {
		policy, url := w.policy(plainPort), "http://"+at("api.test", plainPort)
		get(t, open(t, policy).client(nil, false), url, nil)
		require.Equal(t, "Bearer "+placeholder, upstream.got.Load())
		policy.Secrets[0].AllowPlainHTTP = true
		g := open(t, policy)
		get(t, g.client(nil, false), url, nil)
		require.Equal(t, "Bearer "+token, upstream.got.Load())
		_, body := get(t, g.client(nil, false), url+"/garbage", nil)
		require.Contains(t, body, "malformed")
	})

	t.Run("other protocols pass, whoever speaks first", func(t *testing.T) {
		greeter := serveTCP(t, func(conn *net.TCPConn) { io.WriteString(conn, "220") })
		echoer := serveTCP(t, echo)
		policy := w.policy(greeter, echoer)
		policy.Secrets[0].AllowPlainHTTP = true
		g := open(t, policy)
		conn, err := g.Dial(context.Background(), "api.test", greeter)
		require.NoError(t, err)
		greeting, err := io.ReadAll(conn)
		require.NoError(t, err)
		require.Equal(t, "220", string(greeting))
		require.Equal(t, "SSH-2.0 "+placeholder, converse(t, g, "api.test", echoer, "SSH-2.0 "+placeholder))
	})

	t.Run("Vault is down", func(t *testing.T) {
		w.vault.Stop()
		g := open(t, w.policy(port))
		reply, _ := get(t, g.client(root, true), api, nil)
		_, disturbed := g.seen()
		require.Equal(t, []string{egress.DisturbedSecretUnavailable}, disturbed)
		require.Equal(t, http.StatusBadGateway, reply.StatusCode)
		require.Contains(t, reply.Header.Get(egress.ReasonHeader), "API_TOKEN is unavailable")
		require.Equal(t, "nothing", upstream.got.Load())

		_, body := get(t, g.client(root, true), api, func(r *http.Request) { r.Header.Set("Authorization", "none") })
		require.Equal(t, "none", body, "a request without a placeholder needs no Vault")
	})
}
