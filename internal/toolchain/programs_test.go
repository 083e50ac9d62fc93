package toolchain_test

import (
	"archive/zip"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/armor"
	"github.com/ProtonMail/go-crypto/openpgp/packet"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

// site is a stand-in for HashiCorp's releases, with every version of every product.
type site struct {
	signer    *openpgp.Entity
	script    string
	serveZip  func(w http.ResponseWriter, archive []byte)
	downloads atomic.Int32
}

func newKey(t *testing.T) *openpgp.Entity {
	t.Helper()
	key, err := openpgp.NewEntity("test", "", "", &packet.Config{Algorithm: packet.PubKeyAlgoEdDSA})
	require.NoError(t, err)
	return key
}

func zipOf(name, text string) []byte {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	f, _ := w.Create(name)
	f.Write([]byte(text))
	w.Close()
	return archive.Bytes()
}

func (s *site) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	parts := strings.Split(r.URL.Path, "/")
	name, version, file := parts[1], parts[2], parts[3]
	archive := zipOf(name, "#!/bin/sh\n# released "+name+"\n"+s.script)
	zipName := fmt.Sprintf("%s_%s_linux_%s.zip", name, version, runtime.GOARCH)
	sums := fmt.Sprintf("%x  %s\n", sha256.Sum256(archive), zipName)
	switch file {
	case "index.json":
		w.Header().Set("Content-Type", "application/json")
		json.NewEncoder(w).Encode(map[string]any{
			"name": name, "version": version, "shasums": name + "_SHA256SUMS", "shasums_signature": name + "_SHA256SUMS.sig",
			"shasums_signatures": []string{name + "_SHA256SUMS.sig"},
			"builds": []map[string]string{{
				"name": name, "version": version, "os": "linux", "arch": runtime.GOARCH, "filename": zipName,
				"url": fmt.Sprintf("http://%s/%s/%s/%s", r.Host, name, version, zipName),
			}},
		})
	case name + "_SHA256SUMS":
		fmt.Fprint(w, sums)
	case name + "_SHA256SUMS.sig":
		openpgp.DetachSign(w, s.signer, strings.NewReader(sums), nil)
	case zipName:
		s.downloads.Add(1)
		w.Header().Set("Content-Type", "application/zip")
		if s.serveZip != nil {
			s.serveZip(w, archive)
		} else {
			w.Write(archive)
		}
	default:
		http.NotFound(w, r)
	}
}

// freshHost has an empty cache, an empty PATH and a release site that it trusts.
func freshHost(t *testing.T) (toolchain.Cache, *site) {
	t.Helper()
	t.Setenv("PATH", t.TempDir())
	s := &site{signer: newKey(t)}
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	var key strings.Builder
	w, err := armor.Encode(&key, openpgp.PublicKeyType, nil)
	require.NoError(t, err)
	require.NoError(t, s.signer.Serialize(w))
	require.NoError(t, w.Close())
	return toolchain.Cache{Dir: t.TempDir(), ReleasesURL: server.URL, ReleasesKey: key.String()}, s
}

func putOnPath(t *testing.T, name, script string) string {
	t.Helper()
	path := filepath.Join(os.Getenv("PATH"), name)
	require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\nPATH=/usr/bin:/bin\n"+script), 0o755))
	return path
}

func requireGets(t *testing.T, cache toolchain.Cache, name, text string) string {
	t.Helper()
	path, err := cache.Get(t.Context(), name)
	require.NoError(t, err)
	_, err = exec.LookPath(path)
	require.NoError(t, err)
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Contains(t, string(got), text)
	return path
}

func TestReleaseIsDownloadedOnceForManyCallers(t *testing.T) {
	cache, site := freshHost(t)
	var callers errgroup.Group
	for range 8 {
		for _, name := range []string{"nomad", "consul", "vault"} {
			callers.Go(func() error {
				_, err := cache.Get(t.Context(), name)
				return err
			})
		}
	}
	require.NoError(t, callers.Wait())
	requireGets(t, cache, "nomad", "released nomad")
	requireGets(t, cache, "consul", "released consul")
	requireGets(t, cache, "vault", "released vault")
	require.EqualValues(t, 3, site.downloads.Load())
}

func TestBadReleaseLeavesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*toolchain.Cache, *site)
		says  string
	}{
		"signed by another key":     {func(_ *toolchain.Cache, s *site) { s.signer = newKey(t) }, "signature"},
		"not signed by HashiCorp's": {func(c *toolchain.Cache, _ *site) { c.ReleasesKey = "" }, "signature"},
		"another archive": {func(_ *toolchain.Cache, s *site) {
			s.serveZip = func(w http.ResponseWriter, _ []byte) { w.Write(zipOf("nomad", "something else")) }
		}, "signed checksum"},
		"cut short": {func(_ *toolchain.Cache, s *site) {
			s.serveZip = func(w http.ResponseWriter, archive []byte) {
				w.Header().Set("Content-Length", fmt.Sprint(len(archive)))
				w.Write(archive[:len(archive)/2])
			}
		}, "cut short"},
		"a program that does not run": {func(_ *toolchain.Cache, s *site) { s.script = "exit 1" }, "does not run"},
	} {
		t.Run(name, func(t *testing.T) {
			cache, site := freshHost(t)
			spoiled, signer := cache, site.signer
			c.spoil(&spoiled, site)
			_, err := spoiled.Get(t.Context(), "nomad")
			require.ErrorContains(t, err, c.says)
			_, err = cache.Find("nomad")
			require.ErrorIs(t, err, toolchain.ErrMissing)

			site.signer, site.script, site.serveZip = signer, "", nil
			requireGets(t, cache, "nomad", "released nomad")
		})
	}
}

// fakeMamba writes its arguments to bin/nomad under the --prefix.
const fakeMamba = `all=$*; while [ "$1" != --prefix ]; do shift; done
mkdir -p "$2/bin"; echo "$all" >"$2/bin/nomad"; chmod +x "$2/bin/nomad"
`

func TestOrderOfSources(t *testing.T) {
	cache, site := freshHost(t)
	putOnPath(t, "micromamba", fakeMamba)
	cached := requireGets(t, cache, "nomad", "--override-channels --channel conda-forge nomad=1.11.3")

	putOnPath(t, "micromamba", "echo no such package >&2; exit 1")
	require.Equal(t, cached, requireGets(t, cache, "nomad", "conda-forge"))
	require.Zero(t, site.downloads.Load())
	requireGets(t, cache, "vault", "released vault")
	_, err := cache.Get(t.Context(), "weed")
	require.ErrorContains(t, err, "no such package")

	require.Equal(t, putOnPath(t, "nomad", "# mine"), requireGets(t, cache, "nomad", "mine"))
}

func TestDeletedProgramIsFetchedAgain(t *testing.T) {
	cache, _ := freshHost(t)
	require.NoError(t, os.Remove(requireGets(t, cache, "nomad", "released")))
	requireGets(t, cache, "nomad", "released")
}

func TestKilledDownloadIsNeverUsed(t *testing.T) {
	if os.Getenv("BE_KILLED") != "" {
		toolchain.FromEnv().Get(t.Context(), "nomad")
		return
	}
	cache, _ := freshHost(t)
	started := filepath.Join(t.TempDir(), "started")
	mamba := putOnPath(t, "micromamba", fakeMamba+`echo >"$STARTED"; exec sleep 600`)
	require.NoError(t, syscall.Mkfifo(started, 0o600))
	other := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	other.Env = append(os.Environ(), "BE_KILLED=1", "STARTED="+started, "PADDOCK_CACHE="+cache.Dir, "PADDOCK_RELEASES_URL="+cache.ReleasesURL)
	require.NoError(t, other.Start())
	_, err := os.ReadFile(started)
	require.NoError(t, err)

	// While the other process has the lock, a caller waits, and can give up.
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	waiting := cache
	waiting.Progress = writerFunc(func(line []byte) {
		require.Contains(t, string(line), "Waiting")
		cancel()
	})
	_, err = waiting.Get(ctx, "nomad")
	require.ErrorIs(t, err, context.Canceled)

	require.NoError(t, other.Process.Kill())
	other.Wait()
	_, err = cache.Find("nomad")
	require.ErrorIs(t, err, toolchain.ErrMissing)
	require.NoError(t, os.Remove(mamba))
	requireGets(t, cache, "nomad", "released nomad")
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}

func TestRunscSetting(t *testing.T) {
	cache, _ := freshHost(t)
	mine := putOnPath(t, "runsc", "# mine")
	_, err := cache.Get(t.Context(), "runsc")
	require.ErrorContains(t, err, "needs Go", "a runsc on PATH is not used unasked")

	cache.Runsc = mine
	requireGets(t, cache, "runsc", "mine")
	for _, cache.Runsc = range []string{mine + "-absent", t.TempDir()} {
		_, err = cache.Get(t.Context(), "runsc")
		require.ErrorContains(t, err, "PADDOCK_RUNSC must name a program")
	}
}

func TestUnusableCacheNamesTheSetting(t *testing.T) {
	cache, _ := freshHost(t)
	cache.Dir = putOnPath(t, "file", "")
	_, err := cache.Get(t.Context(), "nomad")
	require.ErrorContains(t, err, "PADDOCK_CACHE")
}
