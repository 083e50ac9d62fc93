package source_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/store"
)

// hub is a registry that wants a login, and a Paddock that pulls from it.
type hub struct {
	t          *testing.T
	host       string
	real       http.Handler
	registries *source.Registries
	importer   *source.Importer
	store      *store.Store

	mu   sync.Mutex
	gets map[string]int // by the last part of the path
	// fault may answer the nth GET of a path in the registry's place.
	fault func(w http.ResponseWriter, r *http.Request, nth int) (answered bool)
}

func newHub(t *testing.T) *hub {
	h := &hub{t: t, real: registry.New(registry.Logger(log.New(io.Discard, "", 0))), gets: make(map[string]int)}
	server := httptest.NewUnstartedServer(h)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Start()
	t.Cleanup(server.Close)
	h.host = server.Listener.Addr().String()
	h.login("user:right")
	var err error
	h.registries, err = source.NewRegistries(source.RegistryConfig{Allow: []string{h.host}})
	require.NoError(t, err)
	h.importer, h.store = newImporter(t)
	return h
}

func (h *hub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if _, password, _ := r.BasicAuth(); password != "right" {
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
		return
	}
	if r.Method == http.MethodGet {
		h.mu.Lock()
		h.gets[filepath.Base(r.URL.Path)]++
		nth, fault := h.gets[filepath.Base(r.URL.Path)], h.fault
		h.mu.Unlock()
		if fault != nil && fault(w, r, nth) {
			return
		}
	}
	h.real.ServeHTTP(w, r)
}

func (h *hub) inject(fault func(http.ResponseWriter, *http.Request, int) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.fault = fault
}

// login writes Docker's credential file.
func (h *hub) login(userAndPassword string) {
	dir, auths := h.t.TempDir(), ""
	if userAndPassword != "" {
		auths = fmt.Sprintf(`%q: {"auth": %q}`, h.host, base64.StdEncoding.EncodeToString([]byte(userAndPassword)))
	}
	require.NoError(h.t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"auths": {`+auths+`}}`), 0o600))
	h.t.Setenv("DOCKER_CONFIG", dir)
}

func (h *hub) push(repo string, what remote.Taggable) {
	ref, err := name.ParseReference(h.host + "/" + repo)
	require.NoError(h.t, err)
	require.NoError(h.t, remote.Push(ref, what, remote.WithAuth(&authn.Basic{Username: "user", Password: "right"})))
}

func (h *hub) pull(ctx context.Context, repo string, options source.ImportOptions) (image.Manifest, error) {
	img, err := h.registries.Open(ctx, h.host+"/"+repo)
	if err != nil {
		return image.Manifest{}, err
	}
	return h.importer.Import(ctx, img, options)
}

func (h *hub) requirePulls(repo string, want image.Manifest) {
	h.t.Helper()
	m, err := h.pull(h.t.Context(), repo, source.ImportOptions{})
	require.NoError(h.t, err)
	require.Equal(h.t, want, m)
	_, err = m.Save(h.t.Context(), h.store)
	require.NoError(h.t, err)
}

func (h *hub) downloads(img v1.Image, layer int) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.gets[blobOf(h.t, img, layer)]
}

func blobOf(t *testing.T, img v1.Image, layer int) string {
	m, err := img.Manifest()
	require.NoError(t, err)
	return m.Layers[layer].Digest.String()
}

func TestAStoredLayerIsNotDownloadedAgainInAnyCompression(t *testing.T) {
	h := newHub(t)
	first, second := native(t, "base", "one", "base"), build(t, runtime.GOARCH, compression.ZStd, "base", "two")
	h.push("first", first)
	h.push("second:v2", second)
	digest, _ := first.Digest()
	h.requirePulls("first@"+digest.String(), expected("base", "one", "base"))

	last := make(map[int]source.Progress)
	m, err := h.pull(t.Context(), "second:v2", source.ImportOptions{Progress: func(p source.Progress) { last[p.Layer] = p }})
	require.NoError(t, err)
	require.Equal(t, expected("base", "two"), m)
	require.Equal(t, []int{1, 0, 1}, []int{h.downloads(first, 0), h.downloads(second, 0), h.downloads(second, 1)})
	described, _ := second.Manifest()
	require.Equal(t, map[int]source.Progress{
		0: {Layer: 0, Bytes: described.Layers[0].Size, Done: true, Reused: true},
		1: {Layer: 1, Bytes: described.Layers[1].Size, Done: true},
	}, last)

	_, err = h.pull(t.Context(), "second:v2", source.ImportOptions{Again: true})
	require.NoError(t, err)
	require.Equal(t, 1, h.downloads(second, 0))
}

func TestImportsShareADownloadAndNotACancellation(t *testing.T) {
	h, img := newHub(t), native(t, "base")
	h.push("app", img)
	blob, arrived := blobOf(t, img, 0), make(chan struct{})
	h.inject(func(_ http.ResponseWriter, r *http.Request, nth int) bool {
		if !strings.HasSuffix(r.URL.Path, blob) || nth > 1 {
			return false
		}
		close(arrived)
		<-r.Context().Done()
		return true
	})
	ctx, cancel := context.WithCancel(t.Context())
	var first, others errgroup.Group
	first.Go(func() error {
		_, err := h.pull(ctx, "app", source.ImportOptions{})
		return err
	})
	<-arrived
	for range 20 {
		others.Go(func() error {
			_, err := h.pull(t.Context(), "app", source.ImportOptions{})
			return err
		})
	}
	cancel()
	require.ErrorIs(t, first.Wait(), context.Canceled)
	require.NoError(t, others.Wait())
	require.Equal(t, 2, h.downloads(img, 0))
}

func TestRetries(t *testing.T) {
	h, img := newHub(t), native(t, "a")
	h.push("app", img)
	blob := blobOf(t, img, 0)
	h.inject(func(w http.ResponseWriter, r *http.Request, nth int) bool {
		switch {
		case nth == 1:
			w.WriteHeader(http.StatusBadGateway)
		case nth <= 4:
			w.Header().Set("Retry-After", "0")
			w.WriteHeader(http.StatusTooManyRequests)
		case nth <= 6 && strings.HasSuffix(r.URL.Path, blob):
			whole := httptest.NewRecorder()
			h.real.ServeHTTP(whole, r)
			w.Write(whole.Body.Bytes()[:50_000])
			panic(http.ErrAbortHandler)
		default:
			return false
		}
		return true
	})
	h.requirePulls("app", expected("a"))
	require.Equal(t, 7, h.downloads(img, 0))

	for status, want := range map[int]string{http.StatusTooManyRequests: "limits the rate", http.StatusServiceUnavailable: "503"} {
		h.inject(func(w http.ResponseWriter, _ *http.Request, _ int) bool {
			w.Header().Set("Retry-After", "0")
			http.Error(w, "\x1b[2J", status)
			return true
		})
		_, err := h.pull(t.Context(), "app", source.ImportOptions{})
		require.ErrorIs(t, err, source.ErrUnavailable)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "\x1b")
	}
}

func TestIndexes(t *testing.T) {
	h, own := newHub(t), "linux/"+runtime.GOARCH
	index := platforms(t, "unknown/unknown", "windows/"+runtime.GOARCH, "linux/s390x", own+"/v9", own)
	h.push("flat", index)
	h.push("nested", mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: index}))
	h.requirePulls("flat", expected(own))
	h.requirePulls("nested", expected(own))
}

func TestEachFailureHasItsOwnMessage(t *testing.T) {
	h := newHub(t)
	h.push("app", native(t, "a"))
	h.push("foreign", build(t, "s390x", compression.GZip, "a"))
	h.push("foreign-index", platforms(t, "linux/s390x", "unknown/unknown"))
	h.push("hostile", native(t, "../a"))
	h.push("chart", mutate.ConfigMediaType(native(t), "application/vnd.cncf.helm.config.v1+json"))
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(string(tarOf("b")))), nil })
	require.NoError(t, err)
	liar, err := mutate.AppendLayers(native(t), misnamed{layer})
	require.NoError(t, err)
	h.push("liar", liar)

	for _, c := range []struct {
		repo, login string
		kind        error
		want        string
	}{
		{"absent", "user:right", source.ErrNotFound, "check its name and tag"},
		{"app:absent", "user:right", source.ErrNotFound, "app:absent"},
		{"app", "user:wrong", source.ErrLogin, "login for " + h.host + " is wrong"},
		{"app", "", source.ErrLogin, "has no login"},
		{"foreign", "user:right", source.ErrPlatform, `has "linux/s390x"`},
		{"foreign-index", "user:right", source.ErrPlatform, `has "linux/s390x"`},
		{"hostile", "user:right", image.ErrInvalid, "outside the root"},
		{"chart", "user:right", image.ErrInvalid, "not a container image"},
		{"liar", "user:right", image.ErrInvalid, "was promised"},
		{"App", "user:right", image.ErrInvalid, "lower case"},
	} {
		h.login(c.login)
		_, err := h.pull(t.Context(), c.repo, source.ImportOptions{})
		require.ErrorIs(t, err, c.kind, c.repo)
		require.ErrorContains(t, err, c.want)
	}
	_, err = image.FindLayer(t.Context(), h.store, expected("a").Layers[0].Digest)
	require.ErrorIs(t, err, store.ErrNotFound)
}

// misnamed claims the digest of another layer.
type misnamed struct{ v1.Layer }

func (misnamed) DiffID() (v1.Hash, error) { return v1.NewHash(expected("a").Layers[0].Digest) }

func TestAPathIsNotTakenForARegistry(t *testing.T) {
	registries, err := source.NewRegistries(source.RegistryConfig{})
	require.NoError(t, err)
	for _, reference := range []string{"./layout", "../app.tar", "/data/app.tar", "."} {
		_, err := registries.Canonical(reference)
		require.ErrorIs(t, err, image.ErrInvalid, reference)
		require.ErrorContains(t, err, "docker-archive:FILE", reference)
	}
}

func TestTheAllowList(t *testing.T) {
	registries, err := source.NewRegistries(source.RegistryConfig{Allow: []string{"docker.io/library", "Registry.test:5000/", "team.test/a/b"}})
	require.NoError(t, err)
	for reference, want := range map[string]string{
		"python":                        "index.docker.io/library/python:latest",
		"docker.io/library/python:3":    "index.docker.io/library/python:3",
		"registry.test:5000/any/app:v1": "registry.test:5000/any/app:v1",
		"team.test/a/b":                 "team.test/a/b:latest",
		"team.test/a/b/c":               "team.test/a/b/c:latest",
	} {
		got, err := registries.Canonical(reference)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	for want, references := range map[error][]string{
		source.ErrNotAllowed: {"someone/python", "registry.test/app", "registry.test:50001/app", "team.test/a/bc", "team.test.other.test/a/b"},
		image.ErrInvalid:     {"", "team.test/a/b/../../c", "team.test/a/b:..", "a b", "rootfs:/", "oci:dir", "docker-archive:file.tar"},
	} {
		for _, reference := range references {
			_, err := registries.Canonical(reference)
			require.ErrorIs(t, err, want, reference)
		}
	}
	for _, entry := range []string{"", "https://team.test", "*.test", "team.test/app:v1"} {
		_, err := source.NewRegistries(source.RegistryConfig{Allow: []string{entry}})
		require.ErrorContains(t, err, "must be HOST", entry)
	}

	h := newHub(t)
	h.registries = registries
	_, err = h.pull(t.Context(), "app", source.ImportOptions{})
	require.ErrorIs(t, err, source.ErrNotAllowed)
	require.Empty(t, h.gets)
}
