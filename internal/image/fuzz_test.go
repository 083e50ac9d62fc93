package image_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/image"
)

// FuzzLayerBytes blames the layer for whatever is wrong with its bytes. It writes no file.
func FuzzLayerBytes(f *testing.F) {
	plain := layer{dir("d").xattrs("user.a", "b"), file("d/f", "text"), symlink("l", "d"), hardlink("h", "l/f")}.tar(f)
	var gzipped bytes.Buffer
	z := gzip.NewWriter(&gzipped)
	z.Write(plain)
	z.Close()
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedFastest))
	require.NoError(f, err)
	for _, seed := range [][]byte{plain, plain[:1600], gzipped.Bytes(), encoder.EncodeAll(plain, nil), []byte("BZh91AY&SY")} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		var content []byte
		r, err := image.Decompress(bytes.NewReader(stream))
		if err == nil {
			defer r.Close()
			content, err = io.ReadAll(io.LimitReader(r, 1<<20))
		}
		if err == nil {
			err = image.Examine(t.Context(), content)
		}
		if err != nil {
			require.ErrorIs(t, err, image.ErrInvalid)
		}
	})
}

// spelledPath makes a name of each letter. None is a file of this machine's, should a bug let one out.
func spelledPath(word, top string) string {
	const letters = "abv.^/Twon" //nolint:misspell // an alphabet
	names := []string{"fuzz-a", "fuzz-b", "fuzz-victim", ".", "..", "", top, ".wh.fuzz-a", ".wh..wh..opq", strings.Repeat("n", 255)}
	var path []string
	for _, letter := range []byte(word) {
		i := strings.IndexByte(letters, letter)
		if i < 0 {
			i = int(letter) % len(letters)
		}
		path = append(path, names[i])
	}
	return strings.Join(path, "/")
}

// spelledLayer makes an entry of each line: its type flag, its name and its link, with spaces between.
func spelledLayer(lines, top string, owner int) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for line := range strings.Lines(lines) {
		if words := append(strings.Fields(line), ""); len(words) > 2 {
			e := newEntry('0'+words[0][0]%8, spelledPath(words[1], top), spelledPath(words[2], top), 0).as(0o750+int64(owner), owner)
			w.WriteHeader(&e.Header)
		}
	}
	w.Close()
	return archive.Bytes()
}

// allBut describes what is under top and not under one directory. A layer may add a name to a lower one's file.
func allBut(top, skipped string) (all []string) {
	filepath.WalkDir(top, func(path string, _ fs.DirEntry, _ error) error {
		if path == skipped {
			return fs.SkipDir
		}
		var st unix.Stat_t
		unix.Lstat(path, &st) // a path may be too long, both before and after
		all = append(all, fmt.Sprint(path, st.Ino, st.Mode, st.Uid, st.Size, st.Mtim))
		return nil
	})
	return all
}

// FuzzLayers unpacks up to three layers, which | divides. Each changes nothing but its own directory,
// and is refused on the disk exactly if it is at import.
func FuzzLayers(f *testing.F) {
	for _, layers := range []string{
		"5 a\n0 ab\n1 b ab\n2 v a\n6 va\n3 aa|0 w\n0 ab|0 o\n5 a", "0 ^v", "2 a T\n0 av", "2 a T|0 av\n1 b av", "2 a Tv|1 b a\n0 a",
		"2 a .\n2 b a^\n0 bv", "2 ab ^\n1 b ab|0 bv", "0 ab|5 a\n0 ao|1 b ab", "2 a a|0 ab", "0 nnnnnnnnnnnnnnnn|2 a nnnnnnnnnnnnnnn\n0 aan",
	} {
		f.Add(layers)
	}
	f.Fuzz(func(t *testing.T, layers string) {
		top := t.TempDir()
		victim := filepath.Join(top, "fuzz-victim")
		require.NoError(t, os.WriteFile(victim, []byte("safe"), 0o600))
		var tars [][]byte
		var dirs []string
		for i, lines := range strings.SplitN(layers[:min(len(layers), 300)], "|", 3) {
			tars, dirs = append(tars, spelledLayer(lines, top, 1+i)), append(dirs, filepath.Join(top, strconv.Itoa(i)))
			require.NoError(t, os.Mkdir(dirs[i], 0o700))
			before := allBut(top, dirs[i])
			atImport, atUnpack := image.Examine(t.Context(), tars...), image.Unpack(t.Context(), tars[i], dirs...)
			require.Equal(t, before, allBut(top, dirs[i]))
			require.EqualValues(t, 1, lstat(t, victim).Nlink)
			if atImport != nil {
				require.ErrorIs(t, atImport, image.ErrInvalid)
				require.ErrorIs(t, atUnpack, image.ErrInvalid)
				return
			}
			require.NoError(t, atUnpack)
		}
	})
}
