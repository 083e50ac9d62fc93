package e2e_test

import (
	"archive/tar"
	"bytes"
	"context"
	"debug/elf"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

// layerEntry is an entry of a layer's tar.
type layerEntry struct {
	tar.Header
	content string
}

func layerFile(name, content string) layerEntry {
	return layerEntry{tar.Header{Name: name, Typeflag: tar.TypeReg, Mode: 0o755, Size: int64(len(content))}, content}
}

func layerLink(kind byte, name, target string) layerEntry {
	return layerEntry{Header: tar.Header{Name: name, Typeflag: kind, Linkname: target}}
}

func layerOf(t *testing.T, entries ...layerEntry) []byte {
	t.Helper()
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	for _, entry := range entries {
		require.NoError(t, w.WriteHeader(&entry.Header))
		_, err := io.WriteString(w, entry.content)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return layer.Bytes()
}

// baseFile reads the one file of the template base that a pattern matches.
func baseFile(t *testing.T, pattern string) string {
	t.Helper()
	root, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	matches, err := filepath.Glob(filepath.Join(root, pattern))
	require.NoError(t, err)
	require.Len(t, matches, 1, pattern)
	content, err := os.ReadFile(matches[0])
	require.NoError(t, err)
	return string(content)
}

// tinyRoot is a root of a few megabytes: cat, the named programs of base, and their libraries.
func tinyRoot(t *testing.T, programs ...string) (entries []layerEntry) {
	t.Helper()
	seen := map[string]bool{}
	var add func(name, pattern string)
	add = func(name, pattern string) {
		if seen[name] {
			return
		}
		seen[name] = true
		content := baseFile(t, pattern)
		entries = append(entries, layerFile(name, content))
		program, err := elf.NewFile(strings.NewReader(content))
		require.NoError(t, err)
		libraries, err := program.ImportedLibraries()
		require.NoError(t, err)
		for _, library := range libraries {
			add("lib/"+library, "usr/lib/*-linux-gnu/"+library)
		}
		if section := program.Section(".interp"); section != nil {
			loader, err := section.Data()
			require.NoError(t, err)
			name := strings.Trim(string(loader), "/\x00")
			add(name, "usr/lib/*-linux-gnu/"+path.Base(name))
		}
	}
	for _, program := range append(programs, "cat") {
		add("bin/"+program, "usr/bin/"+program)
	}
	return entries
}

func imageOf(t *testing.T, config v1.Config, layers ...[]byte) v1.Image {
	t.Helper()
	img := empty.Image
	for _, content := range layers {
		layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil })
		require.NoError(t, err)
		img, err = mutate.AppendLayers(img, layer)
		require.NoError(t, err)
	}
	img, err := mutate.Config(img, config)
	require.NoError(t, err)
	return img
}

// markedImage has cat, and the text in /mark. Such images share their first layer.
func markedImage(t *testing.T, text string) v1.Image {
	t.Helper()
	return imageOf(t, v1.Config{}, layerOf(t, tinyRoot(t)...), layerOf(t, layerFile("mark", text)))
}

// testRegistry is a real registry on loopback. It refuses every login for the repository "private".
type testRegistry struct {
	host string

	mu    sync.Mutex
	reads map[string]int
}

func newTestRegistry(t *testing.T) *testRegistry {
	r := &testRegistry{reads: map[string]int{}}
	serve := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if strings.HasPrefix(req.URL.Path, "/v2/private/") {
			http.Error(w, `{"errors":[{"code":"UNAUTHORIZED","message":"authentication required"}]}`, http.StatusUnauthorized)
			return
		}
		if req.Method == http.MethodGet {
			r.mu.Lock()
			r.reads[path.Base(req.URL.Path)]++
			r.mu.Unlock()
		}
		serve.ServeHTTP(w, req)
	}))
	t.Cleanup(server.Close)
	r.host = server.Listener.Addr().String()
	return r
}

// push returns the image's whole reference.
func (r *testRegistry) push(t *testing.T, repository string, img v1.Image) string {
	t.Helper()
	tag, err := name.NewTag(r.host + "/" + repository)
	require.NoError(t, err)
	require.NoError(t, remote.Write(tag, img))
	return tag.String()
}

// readsOf counts the downloads of a tag or a digest.
func (r *testRegistry) readsOf(object string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.reads[object]
}

// withTemplates returns the shared cluster, and deletes all templates but base when the test ends.
func withTemplates(t *testing.T) *cluster {
	t.Helper()
	c := shared(t)
	t.Cleanup(func() {
		templates, err := c.API.Templates(context.Background(), "")
		assert.NoError(t, err)
		for _, template := range templates {
			if template.Name != "base" {
				assert.NoError(t, c.API.DeleteTemplate(context.Background(), template.Name))
			}
		}
	})
	return c
}

// filesIn writes files into a new directory.
func filesIn(t *testing.T, files map[string]string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
	}
	return dir
}

// buildTemplate runs a build that has to succeed.
func (c *cluster) buildTemplate(t *testing.T, name string, flags ...string) (built api.Template, log string) {
	t.Helper()
	out := c.try(t, "paddock", append([]string{"template", "build", name, "--json"}, flags...)...)
	require.Zero(t, out.Code, out.Stderr)
	require.NoError(t, json.Unmarshal([]byte(out.Stdout), &built))
	return built, out.Stderr
}

func hclFile(t *testing.T, text string) string {
	t.Helper()
	return filepath.Join(filesIn(t, map[string]string{"t.hcl": text}), "t.hcl")
}

// markOf runs cat /mark in a new sandbox.
func (c *cluster) markOf(t *testing.T, template string) string {
	t.Helper()
	return c.must(t, "paddock", "run", "--template", template, "--", "cat", "/mark")
}
