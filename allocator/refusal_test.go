package allocator_test

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/store"
)

func TestARefusalReachesEveryKindOfClient(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 2)
	a := c.addAllocator(allocator.Config{})
	live, released := "/v1/leases/"+a.lease(``).ID, a.lease(``).ID
	a.release(released)
	n.change(func() {
		n.guest = func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Connection", "close")
			httpio.Fail(w, api.Errorf(api.CodeTooLarge, "the disk is full%s", strings.Repeat(".", 5000)))
		}
	})
	const mebibytes = 24
	block := make([]byte, 1<<20)
	// send writes so many MiB of the body before it reads anything, as Python's urllib does with all of it.
	send := func(route, token string, chunked bool, blocks int) (*http.Response, error) {
		conn, err := net.Dial("tcp", strings.TrimPrefix(a.url, "http://"))
		require.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		framing, body := fmt.Sprint("Content-Length: ", max(blocks, mebibytes)<<20), io.Writer(conn)
		if chunked {
			framing, body = "Transfer-Encoding: chunked", httputil.NewChunkedWriter(conn)
		}
		fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: x\r\nConnection: close\r\nAuthorization: Bearer %s\r\n%s\r\n\r\n", route, token, framing)
		for range blocks {
			if _, err := body.Write(block); err != nil {
				return nil, err
			}
		}
		return http.ReadResponse(bufio.NewReader(conn), nil)
	}
	for route, code := range map[string]api.Code{
		"PUT " + live + "/files?path=f":                api.CodeTooLarge,
		"PUT " + live + "/files?paht=f":                api.CodeInvalid,
		"PUT /v1/leases/" + released + "/files?path=f": api.CodeLeaseEnded,
		"PUT /v1/leases/neverwas/archive?path=f":       api.CodeNotFound,
		"PUT /v1/nowhere":                              api.CodeNotFound,
	} {
		for _, chunked := range []bool{false, true} {
			a.collect(send(route, ownToken, chunked, mebibytes)).fails(code, "")
			a.collect(send(route, ownToken, chunked, 1)).fails(code, "")
		}
	}
	for _, chunked := range []bool{false, true} {
		a.collect(send("POST /v1/leases", ownToken, chunked, mebibytes)).fails(api.CodeTooLarge, "limit")
		require.Equal(t, 405, a.collect(send("PUT /v1/pools", ownToken, chunked, mebibytes)).status)
		a.collect(send("PUT "+live+"/files?path=f", "wrong", chunked, 3)).fails(api.CodeUnauthorized, "")
		_, err := send("PUT "+live+"/files?path=f", "wrong", chunked, 256)
		require.Error(t, err, "a stranger's body is not read to its end")
	}
}

func TestPublicRoutesAnswerHEAD(t *testing.T) {
	a := newCluster(t).addAllocator(allocator.Config{}).withToken("")
	for _, path := range []string{"/healthz", "/metrics", "/v1/openapi.yaml"} {
		require.Equal(t, 200, a.do("HEAD", path, "").status, path)
	}
}

func TestAFullStoreIsNamedAndRecovers(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	w := newWorkshop(t)
	var err error
	w.store, err = store.Open(t.Context(), filepath.Join(dir, "store"))
	require.NoError(t, err)
	a := w.openWithPool(templates.Config{})
	w.push("app:1", "one")
	w.push("app:2", "two")
	a.build(api.TemplateRequest{Name: "first", Image: w.hub + "/app:1"})

	filler := filepath.Join(dir, "filler")
	require.ErrorIs(t, os.WriteFile(filler, make([]byte, 1<<20), 0o600), unix.ENOSPC)
	requests := []api.TemplateRequest{
		{Name: "x", Image: w.hub + "/app:2"},
		{Name: "x", From: "first", Setup: []string{"step"}},
		{Name: "x", Dockerfile: &api.Dockerfile{Text: "FROM first\nRUN other"}},
	}
	for _, request := range requests {
		a.failsToBuild(request, api.CodeTemplateFailed, "the store's disk is full")
	}
	layer := tarOf("layer")
	a.do("PUT", fmt.Sprintf("/v1/layers/sha256:%x", sha256.Sum256(layer)), string(layer)).fails(api.CodeTooLarge, "the store's disk is full")
	a.do("GET", "/v1/templates/x", "").fails(api.CodeNotFound, "")

	require.NoError(t, os.Remove(filler))
	for _, request := range requests {
		a.build(request)
	}
}
