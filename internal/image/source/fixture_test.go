package source_test

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/store"
)

var config = v1.Config{
	Env: []string{"PATH=/opt/x:/bin", "UNSET"}, WorkingDir: "/app", User: "nobody",
	Shell: []string{"bash", "-lc"}, Entrypoint: []string{"run"}, Cmd: []string{"-v"},
}

// tarOf holds one file, whose content does not compress.
func tarOf(name string) []byte {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	w.WriteHeader(&tar.Header{Name: name, Size: 100_000, Mode: 0o644})
	io.CopyN(w, rand.NewChaCha8([32]byte{}), 100_000)
	w.Close()
	return b.Bytes()
}

// build makes an image with a layer for each file.
func build(t *testing.T, arch string, how compression.Compression, files ...string) v1.Image {
	img, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: arch, Config: config})
	require.NoError(t, err)
	for _, name := range files {
		layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(tarOf(name))), nil }, tarball.WithCompression(how))
		require.NoError(t, err)
		img, err = mutate.AppendLayers(img, layer)
		require.NoError(t, err)
	}
	return img
}

func native(t *testing.T, files ...string) v1.Image {
	return build(t, runtime.GOARCH, compression.GZip, files...)
}

// expected is the manifest of what build makes.
func expected(files ...string) image.Manifest {
	m := image.Manifest{
		Env: []string{"PATH=/opt/x:/bin"}, WorkDir: "/app", User: "nobody",
		Shell: []string{"bash", "-lc"}, Entrypoint: []string{"run"}, Cmd: []string{"-v"},
	}
	for _, name := range files {
		m.Layers = append(m.Layers, image.Layer{Digest: fmt.Sprintf("sha256:%x", sha256.Sum256(tarOf(name))), Size: int64(len(tarOf(name)))})
	}
	return m
}

// platforms makes an index with an image for each platform, whose one file is named for it.
func platforms(t *testing.T, names ...string) v1.ImageIndex {
	var index v1.ImageIndex = empty.Index
	for _, name := range names {
		p, err := v1.ParsePlatform(name)
		require.NoError(t, err)
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: build(t, p.Architecture, compression.GZip, name), Descriptor: v1.Descriptor{Platform: p}})
	}
	return index
}

func newImporter(t *testing.T) (*source.Importer, *store.Store) {
	s, err := store.Open(t.Context(), t.TempDir())
	require.NoError(t, err)
	return source.NewImporter(s), s
}
