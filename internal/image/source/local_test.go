package source_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/image/source"
)

func importLocal(t *testing.T, reference, arch string) (image.Manifest, error) {
	img, err := source.OpenLocal(t.Context(), reference, arch)
	if err != nil {
		return image.Manifest{}, err
	}
	importer, _ := newImporter(t)
	return importer.Import(t.Context(), img, source.ImportOptions{})
}

func requireImports(t *testing.T, reference string, want image.Manifest) {
	t.Helper()
	m, err := importLocal(t, reference, "")
	require.NoError(t, err)
	require.Equal(t, want, m)
}

func requireRefused(t *testing.T, reference string, kind error, want string) {
	t.Helper()
	_, err := importLocal(t, reference, "")
	require.ErrorIs(t, err, kind)
	require.ErrorContains(t, err, want)
}

func TestLayout(t *testing.T) {
	dir, own := t.TempDir(), "linux/"+runtime.GOARCH
	requireRefused(t, "oci:"+dir, image.ErrInvalid, "no index.json")
	path, err := layout.Write(dir, empty.Index)
	require.NoError(t, err)
	requireRefused(t, "oci:"+dir, source.ErrNotFound, "none is named")
	named := func(name string) layout.Option {
		return layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": name})
	}
	one := native(t, "a", "b")
	require.NoError(t, path.AppendImage(one, named("one")))
	requireImports(t, "oci:"+dir, expected("a", "b"))

	require.NoError(t, path.AppendIndex(platforms(t, "linux/s390x", own), named("app:two")))
	requireImports(t, "oci:"+dir+":app:two", expected(own))
	m, err := importLocal(t, "oci:"+dir+":app:two", "s390x")
	require.NoError(t, err)
	require.Equal(t, expected("linux/s390x"), m)
	requireRefused(t, "oci:"+dir, image.ErrInvalid, `["one" "app:two"]`)
	requireRefused(t, "oci:"+dir+":three", source.ErrNotFound, "three")

	blob := func(digest string) string { return filepath.Join(dir, "blobs", "sha256", digest[7:]) }
	require.NoError(t, os.Remove(blob(blobOf(t, one, 1))))
	requireRefused(t, "oci:"+dir+":one", image.ErrInvalid, "lacks its part")
	config, _ := one.ConfigName()
	require.NoError(t, os.WriteFile(blob(config.String()), []byte("{}"), 0o600))
	requireRefused(t, "oci:"+dir+":one", image.ErrInvalid, "has the digest")
}

func TestArchiveOfSeveralImages(t *testing.T) {
	file := filepath.Join(t.TempDir(), "with:colon.tar")
	require.NoError(t, tarball.WriteToFile(file, name.MustParseReference("one"), native(t, "a", "b")))
	requireImports(t, "docker-archive:"+file, expected("a", "b"))

	file = filepath.Join(t.TempDir(), "images.tar")
	require.NoError(t, tarball.MultiRefWriteToFile(file, map[name.Reference]v1.Image{
		name.MustParseReference("one:v1"): native(t, "a"), name.MustParseReference("two:latest"): native(t, "a", "b"),
	}))
	requireImports(t, "docker-archive:"+file+":two", expected("a", "b"))
	requireImports(t, "docker-archive:"+file+":docker.io/library/one:v1", expected("a"))
	requireRefused(t, "docker-archive:"+file, image.ErrInvalid, "holds 2 images")
}

// Docker writes plain layers, and a symlink for one that comes twice.
func TestArchiveAsDockerWritesIt(t *testing.T) {
	config, err := native(t, "a", "a").RawConfigFile()
	require.NoError(t, err)
	save := func(link string) []byte {
		var b bytes.Buffer
		w := tar.NewWriter(&b)
		w.WriteHeader(&tar.Header{Typeflag: tar.TypeSymlink, Name: "2/layer.tar", Linkname: link})
		for _, member := range [][2]string{
			{"config.json", string(config)},
			{"manifest.json", `[{"Config": "config.json", "Layers": ["1/layer.tar", "2/layer.tar"]}]`},
			{"1/layer.tar", string(tarOf("a"))},
		} {
			w.WriteHeader(&tar.Header{Name: member[0], Size: int64(len(member[1]))})
			w.Write([]byte(member[1]))
		}
		w.Close()
		return b.Bytes()
	}
	written := func(content []byte) string {
		file := filepath.Join(t.TempDir(), "image")
		require.NoError(t, os.WriteFile(file, content, 0o600))
		return "docker-archive:" + file
	}
	good := save("../1/layer.tar")
	var gzipped bytes.Buffer
	z := gzip.NewWriter(&gzipped)
	z.Write(good)
	z.Close()
	requireImports(t, written(good), expected("a", "a"))
	requireImports(t, written(gzipped.Bytes()), expected("a", "a"))
	requireRefused(t, written(good[:len(good)/2]), image.ErrInvalid, "not a whole tar")
	requireRefused(t, written(tarOf("etc/passwd")), image.ErrInvalid, "docker export")

	for link, want := range map[string]string{"layer.tar": "loop", "../../outside": "no member"} {
		img, err := source.OpenLocal(t.Context(), written(save(link)), "")
		require.NoError(t, err)
		_, err = img.Layers[1].Open(t.Context())
		require.ErrorContains(t, err, want)
	}
}

func TestRootDirectory(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "f")
	require.NoError(t, os.WriteFile(file, []byte("one"), 0o600))
	importer, s := newImporter(t)
	img, err := source.OpenLocal(t.Context(), "rootfs:"+dir, "")
	require.NoError(t, err)
	m, err := importer.Import(t.Context(), img, source.ImportOptions{})
	require.NoError(t, err)
	saved, err := m.Save(t.Context(), s)
	require.NoError(t, err)
	direct, err := image.ImportDir(t.Context(), s, dir, image.Manifest{})
	require.NoError(t, err)
	require.Equal(t, direct, saved)

	requireRefused(t, "rootfs:"+dir+"/absent", source.ErrNotFound, "does not exist")
	requireRefused(t, "rootfs:"+file, image.ErrInvalid, "not a directory")
	requireRefused(t, "docker-archive:"+dir, image.ErrInvalid, "not a regular file")
	requireRefused(t, "rootfs:", image.ErrInvalid, "give oci:DIR")
}
