package allocator_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

func TestForwarding(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 1)
	a := c.addAllocator(allocator.Config{})
	id := a.lease(``).ID
	lease := "/v1/leases/" + id
	guest := func(handler http.HandlerFunc) { n.change(func() { n.guest = handler }) }
	// silentUpload sends a few bytes and then nothing, as an idle terminal does.
	silentUpload := func(t *testing.T, path string) reply {
		body, feed := io.Pipe()
		t.Cleanup(func() { feed.Close() })
		go feed.Write([]byte("abc"))
		return a.collect(a.open("POST", path+"/processes/p/stdin", body))
	}

	t.Run("no credential reaches the node", func(t *testing.T) {
		seen := make(chan *http.Request, 1)
		guest(func(w http.ResponseWriter, r *http.Request) { seen <- r; w.WriteHeader(204) })
		require.Equal(t, 204, a.withKey("k").do("DELETE", lease+"/files?path=a%20b%26c", "").status)
		r := <-seen
		require.NotContains(t, fmt.Sprint(r.Header), ownToken[4:])
		require.Equal(t, []string{"k", "a b&c"}, []string{r.Header.Get("Idempotency-Key"), r.URL.Query().Get("path")})
	})

	t.Run("a call to a port arrives as it was sent, less the token", func(t *testing.T) {
		seen := make(chan *http.Request, 1)
		guest(func(w http.ResponseWriter, r *http.Request) { seen <- r; w.WriteHeader(http.StatusTeapot) })
		for _, rest := range []string{"", "/", "//a/../b%2Fc/?x=%zz;y&x"} {
			request, err := http.NewRequest("PROPFIND", a.url+lease+"/ports/80"+rest, nil)
			require.NoError(t, err)
			request.Header = http.Header{"Authorization": {"Bearer " + ownToken}, "Cookie": {"a=b"}, "Paddock-Tenant": {"other"}}
			require.Equal(t, http.StatusTeapot, a.collect(a.client.Do(request)).status)
			r := <-seen
			require.Equal(t, []string{lease + "/ports/80" + rest, "a=b"}, []string{r.RequestURI, r.Header.Get("Cookie")})
			require.NotContains(t, fmt.Sprint(r.Header), ownToken[4:])
		}
		a.withToken("").do("GET", lease+"/ports/80", "").fails(api.CodeUnauthorized, "")
	})

	t.Run("an upgrade passes, with half-close", func(t *testing.T) {
		guest(func(w http.ResponseWriter, r *http.Request) {
			conn, buffered, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", r.Header.Get("Upgrade"))
			all, _ := io.ReadAll(buffered)
			fmt.Fprintf(conn, "got %s", all)
		})
		for _, route := range []string{"/tunnels/80", "/ports/80/socket"} {
			request, err := http.NewRequest("POST", a.url+lease+route, nil)
			require.NoError(t, err)
			request.Header = http.Header{"Authorization": {"Bearer " + ownToken}, "Connection": {"Upgrade"}, "Upgrade": {api.TunnelProtocol}}
			response, err := a.client.Do(request)
			require.NoError(t, err)
			require.Equal(t, http.StatusSwitchingProtocols, response.StatusCode)
			fmt.Fprint(response.Body.(io.Writer), "abc")
			require.NoError(t, response.Body.(interface{ CloseWrite() error }).CloseWrite())
			require.Equal(t, "got abc", a.collect(response, nil).body)
		}
	})

	t.Run("a download comes as it is sent, and a cut one looks cut", func(t *testing.T) {
		cut := make(chan struct{})
		guest(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/octet-stream")
			fmt.Fprint(w, "abc")
			http.NewResponseController(w).Flush()
			<-cut
			panic(http.ErrAbortHandler)
		})
		response, err := a.open("GET", lease+"/files?path=f", nil)
		require.NoError(t, err)
		_, err = io.ReadFull(response.Body, make([]byte, 3))
		require.NoError(t, err)
		close(cut)
		_, err = io.ReadAll(response.Body)
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	})

	t.Run("an upload comes as it is sent, and a cut one looks cut", func(t *testing.T) {
		body, feed := io.Pipe()
		result := make(chan error, 1)
		guest(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.ReadFull(r.Body, make([]byte, 3))
			feed.CloseWithError(io.ErrClosedPipe)
			_, err := io.ReadAll(r.Body)
			result <- err
		})
		go feed.Write([]byte("abc"))
		require.Zero(t, a.collect(a.open("PUT", lease+"/files?path=f", body)).status)
		require.Error(t, <-result)
	})

	t.Run("a silent upload hears of an error", func(t *testing.T) {
		guest(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Connection", "close")
			httpio.Fail(w, api.Errorf(api.CodeConflict, "it has exited"))
		})
		silentUpload(t, lease).fails(api.CodeConflict, "exited")
		guest(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.ReadFull(r.Body, make([]byte, 3))
			conn, _, _ := http.NewResponseController(w).Hijack()
			conn.Close()
		})
		silentUpload(t, lease).fails(api.CodeUnavailable, id)
		silentUpload(t, "/v1/leases/neverwas").fails(api.CodeNotFound, "")
	})

	t.Run("a body over the limit is refused unsent", func(t *testing.T) {
		for route, size := range map[string]int64{
			"PUT " + lease + "/files?path=f": api.MaxFileBytes + 1, "POST " + lease + "/exec": api.MaxRequestBytes + 1,
		} {
			conn, err := net.Dial("tcp", strings.TrimPrefix(a.url, "http://"))
			require.NoError(t, err)
			fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n", route, ownToken, size)
			a.collect(http.ReadResponse(bufio.NewReader(conn), nil)).fails(api.CodeTooLarge, "limit")
			conn.Close()
		}
	})

	t.Run("a thousand calls run at once, and their connections are used again", func(t *testing.T) {
		const calls = 1000
		burst := func() {
			var arrived atomic.Int64
			all := make(chan struct{})
			guest(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				arrived.Add(1)
				<-all
				w.WriteHeader(204)
			})
			answer := sync.OnceFunc(func() { close(all) })
			defer answer()
			var replies []<-chan reply
			for i := range calls {
				replies = append(replies, a.start("PUT", lease+"/files?path=f", "x"))
				if i%50 == 49 {
					// Opened all together, the handshakes could time out on a busy machine.
					eventually(t, func() bool { return arrived.Load() > int64(i) })
				}
			}
			answer()
			for _, done := range replies {
				r := <-done
				require.Equal(t, 204, r.status, r.body)
			}
		}
		burst()
		before := n.conns.Load()
		burst()
		require.Less(t, n.conns.Load()-before, int64(calls/2))
	})
}
