package conformance

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

// Contents with a meaning to layer.
const (
	whiteout = "<whiteout>"
	opaque   = "<opaque>"
	linkTo   = "-> "
)

// layer makes a directory with the files, as overlayfs would have written it.
func (h *Host) layer(files map[string]string) string {
	root := filepath.Join(h.TempDir(), "a layer,with:a"+strings.Repeat("-long", 20)+"-name")
	require.NoError(h, os.Mkdir(root, 0o755))
	for name, text := range files {
		path := filepath.Join(root, name)
		require.NoError(h, os.MkdirAll(filepath.Dir(path), 0o755))
		switch target, isLink := strings.CutPrefix(text, linkTo); {
		case isLink:
			require.NoError(h, os.Symlink(target, path))
		case text == whiteout:
			require.NoError(h, unix.Mknod(path, unix.S_IFCHR, 0))
		case text == opaque:
			require.NoError(h, errors.Join(os.MkdirAll(path, 0o755), unix.Setxattr(path, "trusted.overlay.opaque", []byte("y"), 0)))
		default:
			require.NoError(h, os.WriteFile(path, []byte(text), 0o644))
		}
	}
	return root
}

func environment(h *Host) {
	spec := h.Spec(h.layer(map[string]string{"tmp/kept": "from the image"}))
	spec.Shape.VCPUs = 2
	g := h.Boot(spec)
	require.Equal(h, "sandbox\nsandbox", g.Sh("hostname; cat /etc/hostname"))
	require.Contains(h, g.Sh("getent ahostsv4 sandbox"), "127.0.0.1")
	require.Contains(h, g.Sh("cat /etc/resolv.conf"), "nameserver 127.0.0.11")
	require.Equal(h, "755\n1777\n1777", g.Sh("stat -c %a / /tmp /dev/shm"))
	require.Equal(h, "from the image", g.Sh("cat /tmp/kept"))
	require.LessOrEqual(h, g.number("nproc"), g.Spec.Shape.VCPUs)
	g.requireMemoryShown()

	g.Sh("echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/check")
	command := Command("touch /tmp/mine /dev/shm/mine && ! touch /etc/mine 2>/dev/null && id -un && sudo id -un")
	command.User = "user"
	result := g.Run(command)
	require.Equal(h, "user\nroot\n", string(result.Stdout), string(result.Stderr))

	require.Equal(h, g.Sh("nproc"), h.Restore(spec, g.Save()).Sh("nproc"))
}

// layers has whiteouts, as many layers as an image may, and one layer twice.
func layers(h *Host) {
	const numbered = 125
	dirs := []string{
		h.layer(map[string]string{"w/kept": "1", "w/deleted": "1", "w/changed": "1", "w/replaced/old": "1", "w/gone/old": "1"}),
	}
	for i := range numbered {
		dirs = append(dirs, h.layer(map[string]string{"top": strconv.Itoa(i), fmt.Sprint("each/", i): ""}))
	}
	dirs = append(dirs, dirs[6],
		h.layer(map[string]string{"w/deleted": whiteout, "w/changed": "2", "w/replaced": opaque, "w/replaced/new": "2", "w/gone": whiteout}))
	g := h.Boot(h.Spec(dirs...))
	require.Equal(h, "./changed:2\n./kept:1\n./replaced/new:2", g.Sh("cd /w && grep -r . . | sort"))
	require.Equal(h, "changed\nkept\nreplaced", g.Sh("ls -A /w"))
	require.Equal(h, numbered, g.number("ls /each | wc -l"))
	require.Equal(h, "5", g.read("/top"))
}

func emptyRoot(h *Host) {
	spec := h.Spec()
	spec.Layers = nil
	g := h.Boot(spec)
	require.Equal(h, 127, g.Run(Command("true")).Exit.Code)
	g.write("/tmp/file", "text")
	require.Equal(h, "text", h.Restore(spec, g.Save()).read("/tmp/file"))
}

// linksStayInside has an image whose links name a directory of the host, where the runtime writes its own files.
func linksStayInside(h *Host) {
	outside, err := os.MkdirTemp("/var/tmp", "paddock") // Under /tmp, the link at /tmp would be a loop.
	require.NoError(h, err)
	defer func() { _ = os.RemoveAll(outside) }()
	for _, files := range []map[string]string{
		{"etc": linkTo + outside + "/etc", "tmp": linkTo + outside, "dev": linkTo + outside, "data": linkTo + outside + "/data"},
		{"etc/hosts": linkTo + outside + "/hosts", "etc/hostname/x": "", "proc": "a file", ".paddock": linkTo + outside},
	} {
		before, err := os.Stat(outside)
		require.NoError(h, err)
		spec := h.Spec()
		spec.Layers = []string{h.layer(files)}
		spec.Mounts = []sandbox.Mount{{Source: h.layer(map[string]string{"file": "mounted"}), Target: "/data/in"}}
		g := h.Boot(spec)
		require.Contains(h, g.read("/etc/hosts"), "sandbox")
		require.Equal(h, "mounted", g.read("/data/in/file"))

		after, err := os.Stat(outside)
		require.NoError(h, err)
		require.Equal(h, before.Mode(), after.Mode())
		entries, err := os.ReadDir(outside)
		require.NoError(h, err)
		require.Empty(h, entries)
	}
}

func mounts(h *Host) {
	shared, fixed := h.TempDir(), h.layer(map[string]string{"file": "first"})
	require.NoError(h, unix.Mkfifo(filepath.Join(shared, "fifo"), 0o666))
	dir, err := os.Open(shared)
	require.NoError(h, err)
	defer func() { _ = dir.Close() }()
	listener, err := new(net.ListenConfig).Listen(h.ctx, "unix", fmt.Sprintf("/proc/self/fd/%d/socket", dir.Fd()))
	require.NoError(h, err)
	defer func() { _ = listener.Close() }()

	spec := h.Spec()
	spec.Mounts = []sandbox.Mount{{Source: shared, Target: "/mnt/new/shared"}, {Source: fixed, Target: "/var/run/fixed", ReadOnly: true}}
	g := h.Boot(spec)
	g.Sh("echo -n out >/mnt/new/shared/from-guest")
	written, err := os.ReadFile(filepath.Join(shared, "from-guest"))
	require.NoError(h, err)
	require.Equal(h, "out", string(written))
	require.NoError(h, os.WriteFile(filepath.Join(shared, "from-host"), []byte("in"), 0o644))
	require.Equal(h, "in first", g.Sh("echo $(cat /mnt/new/shared/from-host) $(cat /run/fixed/file)"))
	require.Contains(h, g.fails("echo >/run/fixed/file"), "Read-only")

	g.fails(`perl -e 'socket(S, 1, 1, 0) or exit 0; connect(S, pack("SZ*", 1, "/mnt/new/shared/socket")) or die'`)
	fifo, err := unix.Open(filepath.Join(shared, "fifo"), unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	require.NoError(h, err)
	defer func() { _ = unix.Close(fifo) }()
	g.Run(Command("echo leak 1<>/mnt/new/shared/fifo"))
	_, err = unix.Read(fifo, make([]byte, 1))
	require.ErrorIs(h, err, unix.EAGAIN)

	require.Equal(h, "absent", h.Start(h.Spec()).Sh("test -e /mnt/new || echo absent"))

	snapshot := g.Save()
	other := h.TempDir()
	spec.Mounts = []sandbox.Mount{{Source: other, Target: "/mnt/new/shared"}, spec.Mounts[1]}
	require.Equal(h, "from-copy", h.Restore(spec, snapshot).Sh("cd /mnt/new/shared && touch from-copy && ls"))
	require.NoError(h, unix.Access(filepath.Join(other, "from-copy"), unix.F_OK))
	require.Absent(h, filepath.Join(shared, "from-copy"))
}

func diff(h *Host) {
	spec := h.Spec(h.layer(map[string]string{
		"w/kept": "1", "w/deleted": "1", "w/changed": "1", "w/gone/old": "1", "w/merged/old": "1", "w/emptied/old": "1",
		"w/replaced/old": "1", "w/replaced/sub/old": "1", "w/from/moved": "1", "w/onto/old": "1", "w/link": linkTo + "/etc",
	}))
	spec.Mounts = []sandbox.Mount{{Source: h.TempDir(), Target: "/mnt/new/shared"}}
	g := h.Boot(spec)
	require.Empty(h, g.diff(), "a sandbox that has done nothing has a diff")
	listedChanges(h, h.Restore(spec, g.Save()))

	g.Sh(`set -e; cd /w
		rm -r deleted gone emptied replaced onto link
		mkdir -p emptied replaced/sub link
		mv from onto
		for f in changed merged/new replaced/new /tmp/new; do echo -n 2 >$f; done
		chown 7:8 merged/new; chmod 4711 merged/new
		ln -s kept symlink; touch -d @1000.9 changed; touch -d @1000.1 /tmp/new
		echo 10.0.0.1 more >>/etc/hosts; touch /dev/shm/new /mnt/new/shared/new`)
	want := map[string]string{
		"etc": "dir", "tmp": "dir", "tmp/new": "2 at 1000", "w": "dir",
		"w/.wh.deleted": "", "w/.wh.gone": "", "w/.wh.from": "",
		"w/changed": "2 at 1000", "w/symlink": linkTo + "kept", "w/link": "dir",
		"w/merged": "dir", "w/merged/new": "2 7:8 4711",
		"w/emptied": "dir", "w/emptied/.wh..wh..opq": "",
		"w/onto": "dir", "w/onto/.wh..wh..opq": "", "w/onto/moved": "1",
		"w/replaced": "dir", "w/replaced/.wh..wh..opq": "", "w/replaced/new": "2", "w/replaced/sub": "dir",
	}
	for _, g := range []*Guest{g, h.Restore(spec, g.Save())} {
		got := g.diff()
		// These change nothing, under an opaque parent or in place of a link.
		delete(got, "w/replaced/sub/.wh..wh..opq")
		delete(got, "w/link/.wh..wh..opq")
		require.Equal(h, want, got)
	}

	g.Sh("ln /w/changed /w/twin; touch /w/twin")
	got := g.diff()
	twins := got["w/changed"] + "|" + got["w/twin"]
	require.True(h, twins == "2|= w/changed" || twins == "= w/twin|2", twins)

	g.Sh("head -c 10M /dev/zero >/big")
	require.ErrorIs(h, g.Diff(h.ctx, fullWriter{}), io.ErrShortWrite)
	require.Equal(h, "alive", g.Sh("touch /more && echo alive"))
}

type fullWriter struct{}

func (fullWriter) Write([]byte) (int, error) { return 0, io.ErrShortWrite }

// diff describes each entry of the sandbox's layer.
func (g *Guest) diff() map[string]string {
	h := g.host
	var layer bytes.Buffer
	require.NoError(h, g.Diff(h.ctx, &layer))
	entries := map[string]string{}
	for r := tar.NewReader(&layer); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return entries
		}
		require.NoError(h, err)
		body, err := io.ReadAll(r)
		require.NoError(h, err)
		text := string(body)
		switch header.Typeflag {
		case tar.TypeDir:
			text = "dir"
		case tar.TypeSymlink:
			text = linkTo + header.Linkname
		case tar.TypeLink:
			text = "= " + path.Clean(header.Linkname)
		default:
			require.Equal(h, tar.TypeReg, header.Typeflag, header.Name)
		}
		if header.Uid != 0 {
			text += fmt.Sprintf(" %d:%d %o", header.Uid, header.Gid, header.Mode)
		}
		if at := header.ModTime.Unix(); at > 0 && at < 2000 { // a time that the check has set
			text += fmt.Sprint(" at ", at)
		}
		entries[path.Clean(header.Name)] = text
	}
}
