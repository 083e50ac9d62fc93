package image_test

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/store"
)

// smuggle puts a template in the store without any examination.
func (n *node) smuggle(tars ...[]byte) string {
	m := image.Manifest{Version: image.Version}
	for _, content := range tars {
		blob, err := n.store.Put(n.t.Context(), bytes.NewReader(content))
		require.NoError(n.t, err)
		m.Layers = append(m.Layers, image.Layer{Digest: blob.Digest, Size: blob.Size})
	}
	encoded, _ := json.Marshal(m)
	blob, err := n.store.Put(n.t.Context(), bytes.NewReader(encoded))
	require.NoError(n.t, err)
	return blob.Digest
}

// bystander makes a directory that no layer may touch, and returns it and a way up to it.
func bystander(t *testing.T) (abs, relative string) {
	abs = t.TempDir()
	victim := filepath.Join(abs, "victim")
	require.NoError(t, os.WriteFile(victim, []byte("safe"), 0o600))
	before := *lstat(t, victim)
	t.Cleanup(func() {
		after := lstat(t, victim)
		require.Equal(t, []any{before.Ctim, before.Nlink}, []any{after.Ctim, after.Nlink})
		require.Equal(t, map[string]string{"victim": "600 0 = safe"}, listing(t, abs))
	})
	return abs, strings.Repeat("../", 30) + abs[1:]
}

func TestHostileLayersAreRefusedAtImportAndAtUnpack(t *testing.T) {
	host, up := bystander(t)
	huge := file("huge", "")
	huge.Size = image.MaxLayerBytes + 1
	whole := layer{file("f", strings.Repeat("x", 2000))}.tar(t)
	for name, c := range map[string]struct {
		tar  []byte
		want string
	}{
		"path up":                   {layer{file(up+"/victim", "x")}.tar(t), "outside the root"},
		"path down and up":          {layer{file("a/"+up+"/victim", "x")}.tar(t), "outside the root"},
		"absolute path up":          {layer{file("/"+up+"/victim", "x")}.tar(t), "outside the root"},
		"whiteout up":               {layer{file(up+"/.wh.victim", "")}.tar(t), "outside the root"},
		"symlink up":                {layer{symlink("l", up)}.tar(t), "outside the root"},
		"through absolute symlink":  {layer{symlink("l", host), file("l/victim", "x")}.tar(t), "outside the root"},
		"whiteout through symlink":  {layer{symlink("l", host), file("l/.wh.victim", "")}.tar(t), "outside the root"},
		"directory become symlink":  {layer{dir("l"), file("l/a", ""), symlink("l", host), file("l/victim", "x")}.tar(t), "outside the root"},
		"symlinks that add up":      {layer{symlink("here", "."), symlink("l", "here/.."), file("l/x", "x")}.tar(t), "outside the root"},
		"symlink under a hard link": {layer{symlink("a/l", ".."), hardlink("l", "a/l"), file("l/x", "x")}.tar(t), "outside the root"},
		"symlink loop":              {layer{symlink("l", "l"), file("l/x", "x")}.tar(t), "loop"},
		"symlink to nothing":        {layer{symlink("l", "")}.tar(t), "target"},
		"hard link up":              {layer{hardlink("l", up+"/victim")}.tar(t), "inside the root"},
		"hard link to the host":     {layer{hardlink("l", host+"/victim")}.tar(t), "no file of this layer"},
		"hard link through symlink": {layer{symlink("s", host), hardlink("l", "s/victim")}.tar(t), "outside the root"},
		"hard link to a directory":  {layer{dir("d"), hardlink("l", "d")}.tar(t), "no file of this layer"},
		"hard link over its source": {layer{file("d/f", ""), hardlink("d", "d/f")}.tar(t), "would replace"},
		"root as a symlink":         {layer{symlink(".", host)}.tar(t), "root must be"},
		"whiteout of the parent":    {layer{file(".wh...", "")}.tar(t), "names no file"},
		"whiteout as a directory":   {layer{file(".wh.d/f", "")}.tar(t), "name of a directory"},
		"file as a directory":       {layer{file("f", ""), file("f/g", "")}.tar(t), "not a directory"},
		"long name":                 {layer{file(strings.Repeat("n", 256), "")}.tar(t), "longer than 255"},
		"long path":                 {layer{file(strings.Repeat("n/", 2048)+"f", "")}.tar(t), "longer than 4095"},
		"owner that means no owner": {layer{file("f", "").as(0o4755, 1<<32-1)}.tar(t), "out of range"},
		"unknown type":              {layer{newEntry('Z', "f", "", 0)}.tar(t), "unknown"},
		"too many bytes":            {layer{huge}.tar(t), "past the limit"},
		"too much padding":          {append(bytes.Clone(whole), make([]byte, 17<<20)...), "follow the end"},
		"cut in a file":             {whole[:1500], "not a whole tar"},
		"cut in a header":           {whole[:100], "not a whole tar"},
		"no tar":                    {bytes.Repeat([]byte("text\n"), 500), "not a whole tar"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, 0)
			_, err := image.ImportTar(t.Context(), n.store, bytes.NewReader(c.tar), image.Manifest{})
			require.ErrorIs(t, err, image.ErrInvalid)
			require.ErrorContains(t, err, c.want)

			_, err = n.cache.Acquire(t.Context(), n.smuggle(c.tar))
			require.ErrorIs(t, err, image.ErrInvalid)
			require.ErrorContains(t, err, c.want)
			require.Empty(t, n.glob("*/*"))
			require.Empty(t, n.cache.Templates())
		})
	}
}

func TestALowerSymlinkLeadsOnlyInsideTheRoot(t *testing.T) {
	host, _ := bystander(t)
	n := newNode(t, 0)
	base := layer{symlink("l", host), symlink("v", host+"/victim")}
	merged := mount(t, n.acquire(n.template(base, layer{file("l/victim", "x"), hardlink("w", "v").as(0o777, 5), file("v", "y")})))
	require.Equal(t, "644 0 = x", listing(t, merged)[host[1:]+"/victim"])

	_, err := n.manifest(base, layer{hardlink("h", "l/victim")}).Save(t.Context(), n.store)
	require.ErrorIs(t, err, image.ErrInvalid)
	_, err = n.manifest(layer{file("f", "")}, layer{file(".wh.f", "")}, layer{hardlink("h", "f")}).Save(t.Context(), n.store)
	require.ErrorIs(t, err, image.ErrInvalid)
}

func TestRandomLayersAreJudgedAlikeAndStayInside(t *testing.T) {
	host, _ := bystander(t)
	n, random := newNode(t, 0), rand.New(rand.NewPCG(3, 4))
	names := []string{"a", "a", "a", "b", "b", "b", ".", "..", ".wh.a", ".wh..wh..opq"}
	somePath := func() string {
		p := names[random.IntN(len(names))]
		for random.IntN(2) == 0 {
			p = names[random.IntN(8)] + "/" + p
		}
		return p
	}
	accepted := 0
	for range 600 {
		var l layer
		for range 1 + random.IntN(4) {
			l = append(l, []entry{
				file(somePath(), "x"), dir(somePath()), symlink(somePath(), somePath()), hardlink(somePath(), somePath()),
				symlink(somePath(), host), newEntry(tar.TypeChar, somePath(), "", 0),
			}[random.IntN(6)])
		}
		_, atImport := image.ImportTar(t.Context(), n.store, bytes.NewReader(l.tar(t)), image.Manifest{})
		_, atUnpack := n.cache.Acquire(t.Context(), n.smuggle(l.tar(t)))
		if atImport == nil {
			require.NoError(t, atUnpack, "%v", l)
			accepted++
			continue
		}
		require.ErrorIs(t, atImport, image.ErrInvalid)
		require.ErrorIs(t, atUnpack, image.ErrInvalid, "%v", l)
	}
	require.Greater(t, accepted, 100)
}

// repeat gives its bytes again and again.
type repeat struct {
	bytes []byte
	at    int
}

func (r *repeat) Read(p []byte) (int, error) {
	n := copy(p, r.bytes[r.at:])
	r.at = (r.at + n) % len(r.bytes)
	return n, nil
}

func TestEndlessEntries(t *testing.T) {
	n := newNode(t, 0)
	round := layer{file("a", ""), dir("a").xattrs("user.a", strings.Repeat("x", 500_000))}.tar(t)
	_, err := image.PutLayer(t.Context(), n.store, &repeat{bytes: round[:len(round)-1024]})
	require.ErrorContains(t, err, "names and attributes are past the limit")

	round = layer{file("a", ""), dir("a"), file("a/"+strings.Repeat("d/", 20)+"f", "")}.tar(t)
	_, err = image.PutLayer(t.Context(), n.store, &repeat{bytes: round[:len(round)-1024]})
	require.ErrorContains(t, err, "2000000 entries")
	left, _ := filepath.Glob(n.storeDir + "/*/*")
	require.Empty(t, left)
}

func TestEveryCompressionGivesOneLayer(t *testing.T) {
	n := newNode(t, 0)
	plain := layer{file("f", strings.Repeat("text ", 50_000))}.tar(t)
	want, err := image.PutLayer(t.Context(), n.store, bytes.NewReader(plain))
	require.NoError(t, err)

	var gzipped bytes.Buffer
	z := gzip.NewWriter(&gzipped)
	z.Write(plain)
	z.Close()
	encoder, _ := zstd.NewWriter(nil)
	zstded := encoder.EncodeAll(plain, nil)
	broken := errors.New("broken")
	for _, stream := range [][]byte{gzipped.Bytes(), zstded, append([]byte("\x50\x2a\x4d\x18\x01\x00\x00\x00x"), zstded...)} {
		got, err := image.PutLayer(t.Context(), n.store, iotest.OneByteReader(bytes.NewReader(stream)))
		require.NoError(t, err)
		require.Equal(t, want, got)
		for _, cut := range []int{12, len(stream) / 2, len(stream) - 1} {
			_, err = image.PutLayer(t.Context(), n.store, bytes.NewReader(stream[:cut]))
			require.ErrorIs(t, err, image.ErrInvalid)
			// The reader's own failure says nothing about the image.
			for _, failure := range []error{broken, io.ErrUnexpectedEOF} {
				_, err = image.PutLayer(t.Context(), n.store, io.MultiReader(bytes.NewReader(stream[:cut]), iotest.ErrReader(failure)))
				require.ErrorIs(t, err, failure)
				require.NotErrorIs(t, err, image.ErrInvalid)
			}
		}
	}
	stored, _ := filepath.Glob(n.storeDir + "/blobs/*/*")
	require.Len(t, stored, 1)

	found, err := image.FindLayer(t.Context(), n.store, want.Digest)
	require.NoError(t, err)
	require.Equal(t, want, found)
	_, err = image.FindLayer(t.Context(), n.store, n.smuggle())
	require.ErrorIs(t, err, store.ErrNotFound, "a blob that was never examined as a layer")
	_, err = image.PutLayer(t.Context(), n.store, strings.NewReader("\xfd7zXZ\x00...."))
	require.ErrorContains(t, err, "xz is not supported")
}
