package leaseio_test

import (
	"archive/tar"
	"bytes"
	"context"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/leaseio"
)

func leaseAgainst(t *testing.T, handler http.HandlerFunc) leaseio.Lease {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client, err := api.NewClient(api.Config{Addr: server.URL, RetryFor: -1})
	require.NoError(t, err)
	return leaseio.Lease{Client: client, ID: "l1"}
}

func TestHostileArchiveStaysInTheTarget(t *testing.T) {
	archives := make(chan []tar.Header, 2)
	lease := leaseAgainst(t, func(w http.ResponseWriter, _ *http.Request) {
		archive := tar.NewWriter(w)
		for _, header := range <-archives {
			_ = archive.WriteHeader(&header)
			_, _ = archive.Write(make([]byte, header.Size))
		}
		_ = archive.Close()
	})
	top := t.TempDir()
	outside, target := filepath.Join(top, "outside"), filepath.Join(top, "target")
	victim := filepath.Join(outside, "victim")
	require.NoError(t, os.Mkdir(outside, 0o755))
	require.NoError(t, os.WriteFile(victim, []byte("mine"), 0o600))

	random := rand.New(rand.NewPCG(8, 9))
	names := []string{"a", "a", "b", "b", "a/victim", "b/victim", "a/new", "a/b", ".", "..", "../outside", "../outside/victim", outside, victim}
	kinds := []byte{tar.TypeReg, tar.TypeReg, tar.TypeSymlink, tar.TypeSymlink, tar.TypeLink, tar.TypeDir, tar.TypeFifo}
	for round := range 80 {
		headers := []tar.Header{{Name: "./", Typeflag: tar.TypeDir, Mode: 0o755}}
		for range 3 {
			header := tar.Header{Typeflag: kinds[random.IntN(len(kinds))], Mode: 0o6777}
			header.Name = names[min(random.IntN(len(names)), random.IntN(len(names)))]
			header.Linkname = names[max(random.IntN(len(names)), random.IntN(len(names)))]
			if header.Typeflag == tar.TypeReg {
				header.Size = 7
			}
			headers = append(headers, header)
		}
		if round%4 == 0 { // the other rounds meet what earlier ones left
			require.NoError(t, os.RemoveAll(target))
		}
		archives <- headers
		archives <- headers
		_ = lease.Download(t.Context(), "/x/"+[]string{".", ".", "a"}[random.IntN(3)], target+"/")

		require.NoError(t, filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
			require.NoError(t, err)
			require.Zero(t, info.Mode()&(fs.ModeSetuid|fs.ModeSetgid|fs.ModeNamedPipe), path)
			require.True(t, path == top || path == outside || path == victim || strings.HasPrefix(path, target), "%s: %v", path, headers)
			if path == victim {
				require.Equal(t, []any{int64(4), fs.FileMode(0o600)}, []any{info.Size(), info.Mode()}, headers)
			}
			return nil
		}))
	}
}

func TestDirectorySurvivesARoundTrip(t *testing.T) {
	var stored bytes.Buffer
	lease := leaseAgainst(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			_, _ = stored.ReadFrom(r.Body)
			w.WriteHeader(http.StatusNoContent)
			return
		}
		// The sandbox's archive begins with the directory itself.
		_ = tar.NewWriter(w).WriteHeader(&tar.Header{Name: "./", Typeflag: tar.TypeDir, Mode: 0o755})
		_, _ = w.Write(stored.Bytes())
	})
	source, target := t.TempDir(), t.TempDir()
	require.NoError(t, os.Mkdir(source+"/sub", 0o755))
	require.NoError(t, os.WriteFile(source+"/sub/run", []byte("text"), 0o700))
	require.NoError(t, os.Symlink("sub/run", source+"/link"))

	require.NoError(t, lease.Upload(t.Context(), source+"/.", "/work/", ""))
	require.NoError(t, lease.Download(t.Context(), "/work", target))
	text, err := os.ReadFile(target + "/work/link")
	require.NoError(t, err)
	require.Equal(t, "text", string(text))
	info, err := os.Lstat(target + "/work/sub/run")
	require.NoError(t, err)
	require.Equal(t, fs.FileMode(0o700), info.Mode())
}

func TestForwardingEndsWithTheLeaseOrQuietlyWithItsContext(t *testing.T) {
	var ended atomic.Bool
	lease := leaseAgainst(t, func(w http.ResponseWriter, _ *http.Request) {
		if ended.Load() {
			httpio.Fail(w, api.Errorf(api.CodeLeaseEnded, "ended"))
			return
		}
		httpio.Reply(w, http.StatusOK, api.Lease{State: api.StateRunning})
	})
	forwards := []leaseio.Forward{{Local: "127.0.0.1:0", Port: 80}}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	require.NoError(t, lease.ForwardPorts(ctx, forwards, func(listening []leaseio.Forward) error {
		require.Regexp(t, `^127.0.0.1:[1-9]`, listening[0].Local)
		cancel()
		return nil
	}))
	err := lease.ForwardPorts(t.Context(), forwards, func([]leaseio.Forward) error {
		ended.Store(true)
		return nil
	})
	require.Equal(t, api.CodeLeaseEnded, api.CodeOf(err))
}
