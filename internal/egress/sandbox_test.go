package egress_test

import (
	"archive/tar"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// box is a gVisor sandbox on the base root.
type box struct {
	*guest.Client
	runtime sandbox.Runtime
	spec    sandbox.Spec
	sandbox sandbox.Sandbox
}

func newID() string { return strings.ToLower(rand.Text()) }

func boot(t testing.TB) *box {
	root, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	agent := filepath.Join(toolchaintest.Binaries(t, "paddock-guest"), "paddock-guest")
	config := gvisor.Config{Sentry: toolchaintest.Binary(t, "paddock-sentry"), Agent: agent, Dir: t.TempDir(), Logger: hclog.NewNullLogger()}
	runtime, err := gvisor.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, errors.Join(runtime.Close(), gvisor.Purge(context.Background(), config))) })
	b := &box{runtime: runtime, spec: sandbox.Spec{
		ID: newID(), Weight: 1000, Layers: []string{root},
		Shape: sandbox.Shape{VCPUs: 2, MemoryMB: 1024, DiskMB: 1024, Processes: 512},
	}}
	b.sandbox, err = runtime.Boot(t.Context(), b.spec)
	require.NoError(t, err)
	t.Cleanup(func() {
		if b.Client != nil {
			b.Close()
		}
		require.NoError(t, b.sandbox.Kill(context.Background()))
	})
	b.connect(t)
	return b
}

func (b *box) connect(t testing.TB) {
	channel, err := b.sandbox.Channel()
	require.NoError(t, err)
	b.Client, err = guest.Connect(t.Context(), channel)
	require.NoError(t, err)
}

// restore replaces the sandbox with a copy from a snapshot.
func (b *box) restore(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, b.sandbox.Snapshot(t.Context(), dir))
	require.NoError(t, errors.Join(b.Close(), b.sandbox.Kill(t.Context())))
	b.spec.ID = newID()
	restored, err := b.runtime.Restore(t.Context(), b.spec, dir)
	require.NoError(t, err)
	b.sandbox = restored
	b.connect(t)
}

func (b *box) try(t testing.TB, script string) (string, int) {
	t.Helper()
	result, err := b.Run(t.Context(), guest.Command{
		ID: newID(), Script: "set -e\n" + script, MaxOutput: 1 << 20, MergeStderr: true,
		Env: slices.Concat(toolchain.BaseEnv, guest.TrustEnv(), []string{"API_TOKEN=" + placeholder}),
	})
	require.NoError(t, err)
	return strings.TrimSpace(string(result.Stdout)), result.Exit.Code
}

func (b *box) sh(t testing.TB, script string) string {
	t.Helper()
	out, code := b.try(t, script)
	require.Zero(t, code, out)
	return out
}

// site has the sandbox's own tools make what they will later fetch.
func (b *box) site(t *testing.T) http.Handler {
	script, err := os.ReadFile("testdata/site.sh")
	require.NoError(t, err)
	b.sh(t, string(script))
	archive, err := b.ReadArchive(t.Context(), guest.File{Path: "/site"}, 1<<30)
	require.NoError(t, err)
	defer archive.Close()
	files := fstest.MapFS{}
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return http.FileServerFS(files)
		}
		require.NoError(t, err)
		if header.Typeflag == tar.TypeReg {
			data, err := io.ReadAll(entries)
			require.NoError(t, err)
			files[path.Clean(header.Name)] = &fstest.MapFile{Data: data}
		}
	}
}

// standIn returns a dialer that takes each port to a server of the test's, whatever the address.
func standIn(servers map[uint16]uint16) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		port, ok := servers[netip.MustParseAddrPort(address).Port()]
		if !ok {
			return nil, errors.New("no server there")
		}
		return new(net.Dialer).DialContext(ctx, network, at("127.0.0.1", port))
	}
}

// BenchmarkDownload is curl in a sandbox fetching from a server on the host.
func BenchmarkDownload(t *testing.B) {
	const size = 256 << 20
	port := servePlain(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", fmt.Sprint(size))
		block := make([]byte, 1<<20)
		for range size / len(block) {
			w.Write(block)
		}
	}))
	b := boot(t)
	b.ServeEgress(newGate(t, onLoopback(port), egress.Options{}, ""))
	t.SetBytes(size)
	for t.Loop() {
		b.sh(t, "curl -fsS -o /dev/null http://"+at("api.test", port))
	}
}
