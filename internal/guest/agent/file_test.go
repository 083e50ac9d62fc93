package agent_test

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/guest"
)

func (b *box) write(f guest.File, text string) {
	b.t.Helper()
	require.NoError(b.t, b.WriteFile(b.ctx, f, strings.NewReader(text)))
}

func (b *box) tryRead(path string, limit int64) (string, error) {
	body, _, err := b.ReadFile(b.ctx, guest.File{Path: path}, limit)
	if err != nil {
		return "", err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	return string(data), err
}

func (b *box) read(path string) string {
	b.t.Helper()
	text, err := b.tryRead(path, 1<<20)
	require.NoError(b.t, err)
	return text
}

func (b *box) pack(path string, limit int64) ([]byte, error) {
	body, err := b.ReadArchive(b.ctx, guest.File{Path: path}, limit)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func TestFiles(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		b.write(guest.File{Dir: "/w", Path: "a/f", User: "user", Mode: 0o4750}, "one")
		b.sh("ln -s a/f /w/link; ln -s /w/new/\xc3\xa9 /w/dangling; ln -s loop /w/loop; mkfifo /w/fifo")
		b.write(guest.File{Path: "/w/link"}, "two")
		b.write(guest.File{Path: "/w/dangling"}, "")
		b.write(guest.File{Path: "/w/\xff"}, "not text")
		require.Equal(t, "755 user\n4750 user\n777 root\n644 root", b.sh("stat -c '%a %U' /w/a /w/a/f /w/link /w/new/*"))
		require.Equal(t, "not text", b.sh(`cat /w/$'\xff'`))

		broken := errors.New("broken")
		err := b.WriteFile(b.ctx, guest.File{Path: "/w/a/f"}, io.MultiReader(bytes.NewReader(make([]byte, 3<<20)), iotest.ErrReader(broken)))
		require.ErrorIs(t, err, broken)
		b.await(`[ "$(ls -A /w/a)" = f ]`)
		require.Equal(t, "two", b.read("/w/a/f"))

		for _, path := range []string{"/w/fifo", "/dev/zero", "/w", "/w/loop", "/w/a/f/below", ""} {
			_, err := b.tryRead(path, 100)
			requireKind(t, guest.KindInvalid, err)
			requireKind(t, guest.KindInvalid, b.WriteFile(b.ctx, guest.File{Path: path}, rand.NewChaCha8([32]byte{})))
		}
		_, err = b.tryRead("/missing", 100)
		requireKind(t, guest.KindNotFound, err)
		for _, path := range []string{"/w/a/f", "/proc/meminfo"} {
			_, err = b.tryRead(path, 2)
			requireKind(t, guest.KindTooLarge, err)
		}
		require.Contains(t, b.read("/proc/meminfo"), "MemTotal")

		b.sh("ln -s a /w/dirlink")
		for _, path := range []string{"/w/dirlink/", "/w/link", "/missing", "/w/a/f/below", "/w/new"} {
			require.NoError(t, b.Remove(b.ctx, guest.File{Path: path}))
		}
		b.sh("[ -e /w/a/f -a ! -L /w/link -a ! -L /w/dirlink -a ! -e /w/new ]")
	})
}

func TestFileLargerThanMemoryAndThanTheDisk(t *testing.T) {
	b := inGVisor(t)
	const size = 400 << 20
	f, sent, got := guest.File{Path: "/big"}, sha256.New(), sha256.New()
	require.NoError(t, b.WriteFile(b.ctx, f, io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sent)))
	requireKind(t, guest.KindNoSpace, b.WriteFile(b.ctx, f, rand.NewChaCha8([32]byte{1})))
	body, announced, err := b.ReadFile(b.ctx, f, size)
	require.NoError(t, err)
	defer body.Close()
	require.EqualValues(t, size, announced)
	_, err = io.Copy(got, body)
	require.NoError(t, err)
	require.Equal(t, sent.Sum(nil), got.Sum(nil))

	body, _, err = b.ReadFile(b.ctx, f, size)
	require.NoError(t, err)
	defer body.Close()
	b.sh(": >/big")
	_, err = io.Copy(io.Discard, body)
	requireKind(t, guest.KindConflict, err)
}

func TestArchiveRoundTrip(t *testing.T) {
	everywhere(t, func(t *testing.T, b *box) {
		b.sh(`set -e; mkdir /src; cd /src; long=$(printf 'n%.0s' {1..200}); mkdir -p $long/$long empty
			echo 1 >$long/$long/$long; echo 2 >run; ln run hard; ln -s run soft; ln -s /etc/passwd out; mkfifo fifo
			touch $'\xff'; git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm first
			chown user: $long/$long/$long; chmod 6644 $long/$long/$long; chmod 1777 empty; chmod 750 .
			touch -hd 2001-02-03 soft empty run $long`)
		archive, err := b.pack("/src", 1<<30)
		require.NoError(t, err)
		const list = `find . -exec stat -c '%N %f %u %g %Y' {} + | sort; stat -c %h run`
		for range 2 { // the second time over what is there
			require.NoError(t, b.WriteArchive(b.ctx, guest.File{Path: "/a/copy"}, bytes.NewReader(archive)))
			require.Equal(t, b.sh("cd /src; "+list), b.sh("cd /a/copy; "+list))
		}
		require.Empty(t, b.sh("git -C /a/copy status --porcelain"))
		require.NoError(t, b.WriteArchive(b.ctx, guest.File{Path: "/b/copy", User: "user"}, bytes.NewReader(archive)))
		require.Empty(t, b.sh("find /b ! -user user"))

		for path, first := range map[string]string{"/src/": "./", "/src/run": "run", "/src/out": "out", "/bin/": "./"} {
			body, err := b.ReadArchive(b.ctx, guest.File{Path: path}, 1<<30)
			require.NoError(t, err)
			header, err := tar.NewReader(body).Next()
			require.NoError(t, err)
			require.Equal(t, first, header.Name)
			body.Close()
		}
		_, err = b.pack("/src", 2000)
		requireKind(t, guest.KindTooLarge, err)
		_, err = b.pack("/missing", 2000)
		requireKind(t, guest.KindNotFound, err)
	})
}

func tarOf(t *testing.T, headers ...tar.Header) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, h := range headers {
		require.NoError(t, w.WriteHeader(&h))
		w.Write(bytes.Repeat([]byte("x"), int(h.Size)))
	}
	require.NoError(t, w.Close())
	return out.Bytes()
}

func TestBadArchivesAreRefused(t *testing.T) {
	file := func(name string) tar.Header { return tar.Header{Name: name, Size: 600, Mode: 0o644} }
	link := func(kind byte, name, to string) tar.Header {
		return tar.Header{Typeflag: kind, Name: name, Linkname: to}
	}
	bad := [][]byte{
		bytes.Repeat([]byte("not a tar "), 1<<19),
		tarOf(t, file("../outside/f")),
		tarOf(t, file("/outside/f")),
		tarOf(t, file(".")),
		tarOf(t, link(tar.TypeSymlink, "a", "/outside"), file("a/f")),
		tarOf(t, link(tar.TypeSymlink, "b", "../outside/new"), file("b/c/f")),
		tarOf(t, link(tar.TypeSymlink, "c", "."), file("c/f"), link(tar.TypeSymlink, "c", "../outside"), file("c/f")),
		tarOf(t, link(tar.TypeLink, "d", "../outside/f")),
		tarOf(t, link(tar.TypeSymlink, "e", "/outside"), link(tar.TypeLink, "g", "e/f")),
		tarOf(t, link(tar.TypeLink, "h", "missing")),
		tarOf(t, tar.Header{Typeflag: tar.TypeChar, Name: "device"}),
	}
	whole := tarOf(t, file("one"), file("two"))
	for size := 0; size < len(whole); size += 256 {
		bad = append(bad, whole[:size])
	}
	b := inGVisor(t)
	b.write(guest.File{Path: "/outside/f"}, "safe")
	for _, archive := range bad {
		requireKind(t, guest.KindInvalid, b.WriteArchive(b.ctx, guest.File{Path: "/in"}, bytes.NewReader(archive)))
	}
	overLinks := tarOf(t, link(tar.TypeSymlink, "i", "/outside/f"), file("i"), tar.Header{Typeflag: tar.TypeDir, Name: "a/"}, file("a/f"))
	require.NoError(t, b.WriteArchive(b.ctx, guest.File{Path: "/in"}, bytes.NewReader(overLinks)))
	require.Equal(t, "safe/outside/f", b.sh("cat /outside/f; echo /outside/*"))

	merged := tarOf(t, tar.Header{Typeflag: tar.TypeDir, Name: "bin/", Mode: 0o755}, file("/bin/added"))
	require.NoError(t, b.WriteArchive(b.ctx, guest.File{Path: "/"}, bytes.NewReader(merged)))
	require.NoError(t, b.WriteArchive(b.ctx, guest.File{Path: "/made/empty"}, bytes.NewReader(tarOf(t))))
	b.sh("[ -L /bin -a -f /usr/bin/added -a -d /made/empty ]")
}
