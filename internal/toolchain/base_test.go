package toolchain_test

import (
	"bytes"
	"io"
	"io/fs"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain"
)

// inRoot runs a script in a throwaway overlay of root, and returns its stdout.
func inRoot(t *testing.T, root, script string) []byte {
	t.Helper()
	const enter = `set -eu
mount -t tmpfs tmpfs "$1"; cd "$1"; mkdir upper work root
mount -t overlay overlay -o "lowerdir=$2,upperdir=upper,workdir=work" root
mknod -m 666 root/dev/null c 1 3; mount -t proc proc root/proc
exec chroot root bash -euc "$3"`
	cmd := exec.CommandContext(t.Context(), "/bin/sh", "-c", enter, "sh", t.TempDir(), root, script)
	cmd.Env = toolchain.BaseEnv
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s", &stderr)
	return out
}

func requireBase(t *testing.T, root string) {
	t.Helper()
	for _, c := range []struct{ script, want string }{
		{`. /etc/os-release; echo $ID`, "debian"},
		{`for p in bash python python3 pip pytest git curl ps; do $p --version >/dev/null; done; test -s /etc/ssl/certs/ca-certificates.crt`, ""},
		{`id -u user; stat -c %U ~user; setpriv --reuid=user --regid=user --init-groups sudo -n id -u`, "1000\nuser\n0"},
		// Python says so whenever it has to compile.
		{`python -v -c 'import pytest, unittest, pip' 2>&1 | grep -E 'stale|^# created' || true`, ""},
		{`cat /etc/hostname /etc/resolv.conf`, "sandbox"},
		{`apt-config dump --no-empty | grep -iE 'proxy|netrc.*"/|Check-Date' || true`, ""},
		{`find /dev /tmp /etc/apt/auth.conf.d /usr/local/share/ca-certificates /var/lib/apt/lists -type f`, ""},
		{`apt-get indextargets --no-release-info | grep -m1 -o '^Component: main'`, "Component: main"},
	} {
		require.Equal(t, c.want, strings.TrimSpace(string(inRoot(t, root, c.script))), c.script)
	}
	require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		require.NoError(t, err)
		require.Zero(t, entry.Type()&^(fs.ModeDir|fs.ModeSymlink), path)
		return nil
	}))
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	require.NoError(t, err)
	require.NotContains(t, string(mounts), " "+filepath.Dir(root))
}

func TestBaseRoot(t *testing.T) {
	root, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	requireBase(t, root)
}

// serveImage puts a root's tar in a loopback registry and returns the reference.
func serveImage(t *testing.T, rootTar []byte) string {
	t.Helper()
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	img, err := mutate.AppendLayers(empty.Image, static.NewLayer(rootTar, types.DockerUncompressedLayer))
	require.NoError(t, err)
	reference := server.Listener.Addr().String() + "/debian:test"
	tag, err := name.NewTag(reference)
	require.NoError(t, err)
	require.NoError(t, remote.Write(tag, img))
	return reference
}

// The image stands in for Debian's: it is the base root less the account and some packages, which
// must then come from Debian's archive, and with a device node.
func TestBaseRootFromAnImage(t *testing.T) {
	root, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	rootTar := inRoot(t, root, `
		{ userdel -r user; rm /etc/sudoers.d/user
		SUDO_FORCE_REMOVE=yes apt-get -y purge sudo procps python-is-python3; } >&2
		tar -cf - --one-file-system -C / .`)
	cache := toolchain.Cache{Dir: t.TempDir(), BaseImage: serveImage(t, rootTar)}
	pulled, err := cache.BaseRoot(t.Context())
	require.NoError(t, err)
	requireBase(t, pulled)

	// A host without Debian's apt borrows this root's.
	dir := filepath.Join(t.TempDir(), "a b,c:d", "kernel")
	require.NoError(t, os.MkdirAll(dir, 0o755))
	release, err := cache.WriteKernel(t.Context(), dir)
	require.NoError(t, err)
	require.Contains(t, release, "-cloud-amd64")
	requireKernel(t, dir)
	beside, err := os.ReadDir(filepath.Dir(dir))
	require.NoError(t, err)
	require.Len(t, beside, 1)
}

func TestBadBaseImage(t *testing.T) {
	emptyTar := serveImage(t, make([]byte, 1024))
	for image, says := range map[string]string{
		"not a reference":    "PADDOCK_BASE_IMAGE",
		emptyTar + "-absent": "MANIFEST_UNKNOWN",
		emptyTar:             "not a Debian root",
		serveImage(t, bytes.Repeat([]byte("junk"), 1024)): "unpack",
	} {
		cache := toolchain.Cache{Dir: t.TempDir(), BaseImage: image}
		_, err := cache.BaseRoot(t.Context())
		require.ErrorContains(t, err, says)
		_, err = cache.FindBaseRoot()
		require.ErrorIs(t, err, toolchain.ErrMissing)
	}
}
