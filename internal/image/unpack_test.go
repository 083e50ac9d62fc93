package image_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/image"
)

func TestWhatAMountShows(t *testing.T) {
	const plainDir = "755 0 /"
	base := layer{dir("d").as(0o1777, 7), dir("d/sub").as(0o700, 8), file("d/sub/x", "x"), file("d/old", "old")}
	long := strings.Repeat("n", 255)
	for name, c := range map[string]struct {
		layers []layer
		want   map[string]string
	}{
		"deleted file and directory": {
			[]layer{base, {dir("d"), file("d/.wh.old", ""), file("d/.wh.sub", "")}},
			map[string]string{"d": plainDir},
		},
		"opaque directory, with the marker last": {
			[]layer{base, {dir("d"), dir("d/sub"), file("d/new", "new"), file("d/.wh..wh..opq", "")}},
			map[string]string{"d": plainDir, "d/sub": plainDir, "d/new": "644 0 = new"},
		},
		"opaque root": {
			[]layer{base, {file("gone", "")}, {dir("d"), file(".wh..wh..opq", "")}},
			map[string]string{"d": plainDir},
		},
		"directory, file, directory": {
			[]layer{base, {file("d", "f")}, {dir("d")}},
			map[string]string{"d": plainDir},
		},
		"directory, file and directory in one layer": {
			[]layer{base, {dir("d"), file("d/y", ""), file("d", "f"), dir("d")}},
			map[string]string{"d": plainDir},
		},
		"a whiteout spares its own layer, before or after": {
			[]layer{base, {file("f", "1")}, {dir("d"), file("d/y", "y"), file(".wh.d", ""), file(".wh.f", ""), file("f", "2")}},
			map[string]string{"d": plainDir, "d/y": "644 0 = y", "f": "644 0 = 2"},
		},
		"a whiteout of nothing does not show": {
			[]layer{{dir("d"), file("d/.wh.x", ""), file(".wh.y", ""), file(".wh."+long, "")}},
			map[string]string{"d": plainDir},
		},
		"implied parents keep their modes and owners": {
			[]layer{base, {file("d/sub/x", "2"), file("d/.wh.old", ""), file("e/y", "y")}},
			map[string]string{"d": "1777 7 /", "d/sub": "700 8 /", "d/sub/x": "644 0 = 2", "e": plainDir, "e/y": "644 0 = y"},
		},
		"implied parents keep their symlinks": {
			[]layer{{dir("usr"), symlink("lib", "usr"), symlink("usr/abs", "/usr")}, {file("lib/a", "a"), file("lib/abs/b", "b")}},
			map[string]string{"usr": plainDir, "lib": "777 0 -> usr", "usr/abs": "777 0 -> /usr", "usr/a": "644 0 = a", "usr/b": "644 0 = b"},
		},
		"a directory's entry replaces a symlink": {
			[]layer{{dir("usr"), symlink("lib", "usr")}, {dir("lib"), file("lib/a", "a")}},
			map[string]string{"usr": plainDir, "lib": plainDir, "lib/a": "644 0 = a"},
		},
		"a directory's entry after its children": {
			[]layer{{file("d/x", "x"), dir("d").as(0o2750, 5)}},
			map[string]string{"d": "2750 5 /", "d/x": "644 0 = x"},
		},
		"a layer twice": {
			[]layer{{file("f", "1")}, {}, {file("f", "2"), file("g", "g")}, {}, {file("f", "1")}},
			map[string]string{"f": "644 0 = 1", "g": "644 0 = g"},
		},
		"a hard link outlives its lower file": {
			[]layer{{file("f", "f").as(0o4755, 9)}, {hardlink("g", "f"), file(".wh.f", "")}},
			map[string]string{"g": "4755 9 = f"},
		},
		"a file that is written again leaves its hard link alone": {
			[]layer{{file("f", "1"), hardlink("g", "./f"), hardlink("f", "f"), file("f", "2")}},
			map[string]string{"f": "644 0 = 2", "g": "644 0 = 1"},
		},
		"devices are left out": {
			[]layer{{file("c", "")}, {newEntry(tar.TypeChar, "c", "", 0o666), newEntry(tar.TypeBlock, "b", "", 0o666), hardlink("l", "b"), newEntry(tar.TypeFifo, "p", "", 0o640)}},
			map[string]string{"p": "640 0 |"},
		},
		"names as builders write them": {
			[]layer{{dir("./").as(0o700, 3), dir("/a/"), file("./a//b/../"+long, ""), file("a/-\n\xff", ""), dir(".wh..wh.plnk"), file(".wh..wh.plnk/1", "")}},
			map[string]string{"a": plainDir, "a/" + long: "644 0 = ", "a/-\n\xff": "644 0 = "},
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, 0)
			merged := mount(t, n.acquire(n.template(c.layers...)))
			require.Equal(t, c.want, listing(t, merged))
			require.EqualValues(t, 0o755, lstat(t, merged).Mode&0o7777)
		})
	}
}

func TestOneLayerOnDifferentBases(t *testing.T) {
	n := newNode(t, 0)
	top := layer{file("d/f", "f")}
	for range 2 {
		for owner := range 3 {
			merged := mount(t, n.acquire(n.template(layer{dir("d").as(0o750, owner)}, top)))
			require.Equal(t, fmt.Sprintf("750 %d /", owner), listing(t, merged)["d"])
		}
		n.restart(0)
		require.Len(t, n.cache.Templates(), 3)
	}
}

// netRaw is the value of security.capability for cap_net_raw+ep.
const netRaw = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

func TestXattrs(t *testing.T) {
	n := newNode(t, 0)
	root := n.acquire(n.template(
		layer{dir("d").xattrs("user.kept", "1"), file("d/old", ""), dir("e"), file("e/old", "")},
		layer{
			file("d/ping", "").as(0o6755, 5).xattrs("security.capability", netRaw, "user.a", "b", "security.selinux", "x"),
			file("d/big", "").xattrs("user.big", strings.Repeat("x", 60_000), "user.", "nameless"),
			dir("e").xattrs("trusted.overlay.opaque", "y", "trusted.overlay.redirect", "/d", "user.overlay.opaque", "y", "trusted.other", "x"),
		},
	))
	merged := mount(t, root)
	require.Equal(t, netRaw, xattrOf(merged+"/d/ping", "security.capability"))
	require.Equal(t, "b", xattrOf(merged+"/d/ping", "user.a"))
	require.Equal(t, "6755 5 = ", listing(t, merged)["d/ping"])
	require.Equal(t, "1", xattrOf(merged+"/d", "user.kept"))
	require.FileExists(t, merged+"/e/old")
	for _, name := range []string{"trusted.overlay.opaque", "trusted.overlay.redirect", "user.overlay.opaque", "trusted.other"} {
		require.Empty(t, xattrOf(root.Layers[1]+"/e", name), name)
	}
	require.NotEqual(t, "x", xattrOf(merged+"/d/ping", "security.selinux"))
}

func TestPathsAsLongAsTheKernelAllows(t *testing.T) {
	n := newNode(t, 0)
	deep := strings.Repeat(strings.Repeat("d", 254)+"/", 12) + strings.Repeat("d/", 510)
	root := n.acquire(n.template(layer{file(deep+"f", "f")}, layer{hardlink(deep+"g", deep+"f"), file(deep+".wh.f", "")}))
	merged, err := os.OpenRoot(mount(t, root))
	require.NoError(t, err)
	defer merged.Close()
	content, err := merged.ReadFile(deep + "g")
	require.NoError(t, err)
	require.Equal(t, "f", string(content))
}

func TestImportDir(t *testing.T) {
	n, src := newNode(t, 0), t.TempDir()
	t.Chdir(src)
	shell := func(dir, script string) string {
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir, cmd.Env = dir, []string{"PATH=" + os.Getenv("PATH"), "GIT_OPTIONAL_LOCKS=0", "GIT_CONFIG_NOSYSTEM=1"}
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}
	shell(src, `mkdir repo; cd repo; git init -q; echo hi >run; chmod 755 run; ln -s run link; ln -s /etc/passwd abs
		git add .; git -c user.name=n -c user.email=n@example.com commit -qm one; cd ..
		echo su >su; chown 5:5 su; chmod 4711 su; ln su su2; mkfifo fifo; mkdir -m 1777 tmp proc; : >empty`)
	require.NoError(t, unix.Setxattr("su", "user.a", []byte("b"), 0))
	then := time.Unix(1234567890, 999_999_999)
	require.NoError(t, os.Chtimes("su", then, then))
	require.NoError(t, os.Chtimes("repo", then, then))
	want := listing(t, src)
	socket, err := net.Listen("unix", "socket")
	require.NoError(t, err)
	defer socket.Close()

	defaults := image.Manifest{Env: []string{"A=b"}, User: "nobody"}
	digest, err := image.ImportDir(t.Context(), n.store, src, defaults)
	require.NoError(t, err)
	root := n.acquire(digest)
	merged := mount(t, root)
	require.Equal(t, want, listing(t, merged))
	require.Equal(t, "nobody", root.Manifest.User)
	require.Equal(t, lstat(t, merged+"/su").Ino, lstat(t, merged+"/su2").Ino)
	require.Equal(t, then.Unix(), lstat(t, merged+"/su").Mtim.Sec)
	require.Equal(t, then.Unix(), lstat(t, merged+"/repo").Mtim.Sec)
	require.Equal(t, "b", xattrOf(merged+"/su", "user.a"))
	require.Empty(t, shell(merged+"/repo", "git status --porcelain"))

	again, err := image.ImportDir(t.Context(), n.store, root.Layers[0], defaults)
	require.NoError(t, err)
	require.Equal(t, digest, again, "the same files in another place")

	_, err = image.ImportDir(t.Context(), n.store, filepath.Join(src, "absent"), defaults)
	require.ErrorIs(t, err, os.ErrNotExist)
}

func TestImportTarStacksOnTheDefaults(t *testing.T) {
	n := newNode(t, 0)
	digest, err := image.ImportTar(t.Context(), n.store, bytes.NewReader(layer{hardlink("b", "a")}.tar(t)), n.manifest(layer{file("a", "a")}))
	require.NoError(t, err)
	require.Equal(t, map[string]string{"a": "644 0 = a", "b": "644 0 = a"}, listing(t, mount(t, n.acquire(digest))))
}
