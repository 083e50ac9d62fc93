package machine_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

const memoryMB = 64

// TestMachine covers what the conformance suite does not ask of every runtime. A boot is slow, so the
// checks share one machine.
func TestMachine(t *testing.T) {
	v, config := boot(t, memoryMB, layers(t))
	require.NoError(t, v.Ping(v.ctx))
	require.ErrorContains(t, v.Freeze(v.ctx), "not been started")
	v.start(t, config)
	require.ErrorContains(t, v.Start(v.ctx, config), "started before")

	for _, check := range []struct {
		name string
		run  func(*testing.T, *vm)
	}{
		{"layers", readsLayers},
		{"confinement", hidesMachine},
		{"root", keepsRootInside},
		{"diff", diffsRenames},
		{"freeze", freezes},
		{"ports", sharesPorts},
		{"memory", blamesMemory},
		{"processes", limitsProcesses},
	} {
		t.Run(check.name, func(t *testing.T) {
			check.run(t, v)
			require.NoError(t, v.agent.KillAll(v.ctx))
		})
	}

	_, err := v.agent.Run(v.ctx, command("kill -9 1; echo i >/proc/sysrq-trigger"))
	require.Error(t, err)
	require.Equal(t, "the agent was killed by SIGKILL", v.lastWords(t))
}

func TestInitRefusesAHost(t *testing.T) {
	output, err := exec.CommandContext(t.Context(), filepath.Join(toolchaintest.Binaries(t, "paddock-init"), "paddock-init")).CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(output), "only a microVM's kernel")
}

const manyNames = 400

func manyName(i int) string { return fmt.Sprintf("%c%d%s", "!-0z"[i%4], i, strings.Repeat("n", i%90)) }

// layers are as many as a root may have.
func layers(t *testing.T) []string {
	base, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	dirs := []string{base}
	write := func(name, text string) string {
		file := filepath.Join(dirs[len(dirs)-1], name)
		require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, []byte(text), 0o644)))
		return file
	}
	for i := range disk.MaxLayers - 1 {
		dirs = append(dirs, t.TempDir())
		write("top", fmt.Sprint(i))
	}
	for i := range manyNames {
		write("many/"+manyName(i), "")
	}
	write("w/old/kept", "1")
	write("w/old/sub/deep", "1")
	write("w/old/deleted", "1")
	file := write("w/file", "text")
	when := unix.Timespec{Sec: 1 << 32, Nsec: 123456789}
	// This lets the user 1000 write, and is what setfacl would store.
	const acl = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x06\x00\xe8\x03\x00\x00" +
		"\x04\x00\x04\x00\xff\xff\xff\xff" + "\x10\x00\x06\x00\xff\xff\xff\xff" + "\x20\x00\x04\x00\xff\xff\xff\xff"
	require.NoError(t, errors.Join(
		os.Chown(file, 70000, 8),
		os.Link(file, file+"2"),
		unix.Setxattr(file, "user.note", []byte(strings.Repeat("v", 3001)), 0),
		unix.Setxattr(file, "system.posix_acl_access", []byte(acl), 0),
		unix.Setxattr(file, "security.capability", []byte("\x01\x00\x00\x02\x00\x20\x00\x00"+strings.Repeat("\x00", 12)), 0),
		unix.UtimesNano(file, []unix.Timespec{when, when}),
	))
	return dirs
}

func readsLayers(t *testing.T, v *vm) {
	// The kernel finds each name by bisection, so this proves their order.
	require.Equal(t, fmt.Sprintf("%d\n%d", disk.MaxLayers-2, manyNames), v.sh(t, "cat /top; echo; cd /many; stat -c . -- * | wc -l"))
	require.Equal(t, "664 70000:8 2 4294967296.123456789", v.sh(t, "test /w/file -ef /w/file2; stat -c '%a %u:%g %h %.9Y' /w/file"))

	v.sh(t, "touch /w/file")
	xattrs := v.diff(t)["w/file"].PAXRecords
	require.Len(t, xattrs["SCHILY.xattr.user.note"], 3001)
	require.Len(t, xattrs["SCHILY.xattr.security.capability"], 20)
	require.Contains(t, xattrs["SCHILY.xattr.system.posix_acl_access"], "\x02\x00\x06\x00\xe8\x03")
}

func hidesMachine(t *testing.T, v *vm) {
	require.Equal(t, "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero", v.sh(t, "cd /dev; echo *"))
	require.Equal(t, "0 1 2 3\n0\n-1000", v.sh(t, "cd /proc/self/fd; echo *; cat /proc/self/oom_score_adj /proc/1/oom_score_adj"))
	require.Equal(t, "CapBnd:\t00000000a80425fb", v.sh(t, "test ! -e /proc/1/fd/3; grep CapBnd /proc/self/status"), "Docker's")
}

func keepsRootInside(t *testing.T, v *vm) {
	require.Equal(t, "block 2\nvirtio-ports 2\nnull", v.sh(t, `
		for class in block virtio-ports; do
			for dev in /sys/class/$class/v*/dev; do
				IFS=: read major minor <$dev
				mknod /dev/probe $([ $class = block ] && echo b || echo c) $major $minor
				(: </dev/probe) 2>&1 || true
				rm /dev/probe
			done | echo $class $(grep -c -m 2 'not permitted')
		done
		mknod /dev/probe c 1 3; echo >/dev/probe && echo null; rm /dev/probe`))

	// The kernel waits for this helper, which names its files as init sees them.
	v.sh(t, `mkdir /h; cp /lib64/ld-linux-x86-64.so.2 /h/ld.so; cp /lib/x86_64-linux-gnu/libc.so.6 /bin/touch /h
		cd /proc/sys/kernel; echo 1 >core_pipe_limit
		echo '|/sandbox/h/ld.so --library-path /sandbox/h /sandbox/h/touch /sandbox/h/escaped' >core_pattern
		sh -c 'kill -SEGV $$' || test ! -e /h/escaped
		echo core >core_pattern; rm -r /h`)
}

type entry struct {
	*tar.Header
	body string
}

func (v *vm) diff(t *testing.T) map[string]entry {
	var layer bytes.Buffer
	require.NoError(t, v.Diff(v.ctx, &layer, 1<<20))
	entries := map[string]entry{}
	for r := tar.NewReader(&layer); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			return entries
		}
		require.NoError(t, err)
		body, err := io.ReadAll(r)
		require.NoError(t, err)
		entries[path.Clean(header.Name)] = entry{header, string(body)}
	}
}

func diffsRenames(t *testing.T, v *vm) {
	// The inode's number shows that mv did not fall back on copying.
	v.sh(t, `cd /w; rm old/deleted; before=$(stat -c %i old/kept); mv old new; test $before = $(stat -c %i new/kept)
		echo -n 2 >new/added; echo -n mine >/etc/hosts; ln /etc/hosts hosts; mkfifo fifo`)
	got := map[string]string{}
	for name, e := range v.diff(t) {
		if name, ok := strings.CutPrefix(name, "w/"); ok && !strings.HasPrefix(name, "file") {
			got[name] = string(e.Typeflag) + e.body
		}
	}
	require.Equal(t, map[string]string{
		".wh.old": "0", "new": "5", "new/.wh..wh..opq": "0", "new/kept": "01", "new/sub": "5", "new/sub/deep": "01", "new/added": "02",
		"hosts": "0mine", "fifo": "6",
	}, got)

	list, err := v.Changes(v.ctx)
	require.NoError(t, err)
	require.True(t, slices.ContainsFunc(list, func(c sandbox.Change) bool { return c.Path == "/w/new/sub/deep" }))

	v.sh(t, ": >/w/.wh.x")
	require.ErrorContains(t, v.Diff(v.ctx, io.Discard, 1<<20), "/w/.wh.x")
	v.sh(t, "rm /w/.wh.x; truncate -s 1T /w/sparse")
	require.ErrorContains(t, v.Diff(v.ctx, io.Discard, 1<<20), "more than")
	v.sh(t, "rm /w/sparse")
}

func freezes(t *testing.T, v *vm) {
	v.sh(t, ": >/count; (while :; do echo >>/count; sleep 0.01; done) &")
	count := func() int64 { return v.diff(t)["count"].Size }
	for range 2 {
		require.NoError(t, v.Freeze(v.ctx))
		frozen := count()
		for range 4 {
			require.Equal(t, frozen, count())
		}
		require.NoError(t, errors.Join(v.Thaw(v.ctx), v.Thaw(v.ctx)))
		v.sh(t, fmt.Sprintf("until test $(stat -c %%s /count) -gt %d; do :; done", frozen))
	}
}

// echoHosts allows two ports of every name, and answers each connection with where it was going.
type echoHosts struct{}

func (echoHosts) Lookup(string) []uint16 { return []uint16{80, 443} }

func (echoHosts) Dial(_ context.Context, host string, port uint16) (net.Conn, error) {
	ours, theirs := net.Pipe()
	go func() {
		defer ours.Close()
		fmt.Fprintf(ours, "%s:%d\n", host, port)
	}()
	return theirs, nil
}

func sharesPorts(t *testing.T, v *vm) {
	v.agent.ServeEgress(echoHosts{})
	require.Equal(t, "a.test:80\nb.test:80\nb.test:443\nown\nrefused", v.sh(t, `
		ask() { read -r line </dev/tcp/$1/$2; echo $line; }
		ask a.test 80
		perl -MSocket -e 'socket(S, AF_INET, SOCK_STREAM, 0); setsockopt(S, SOL_SOCKET, SO_REUSEADDR, 1);
			bind(S, pack_sockaddr_in(80, INADDR_ANY)) && listen(S, 1) or die $!;
			fork and exit; accept(C, S); print C "own\n"'
		ask b.test 80; ask b.test 443; ask 127.0.0.1 80
		(: </dev/tcp/b.test/81) 2>/dev/null || echo refused`))
}

func blamesMemory(t *testing.T, v *vm) {
	take := func(mb int) string { return fmt.Sprintf("dd if=/dev/zero of=/dev/null count=1 bs=%dM status=none", mb) }
	require.Equal(t, guest.Exit{OOMKilled: true}, v.run(t, command(take(2*memoryMB)+"; true")).Exit)

	v.sh(t, "mkfifo /dev/gate")
	bystander := command("read -r </dev/gate")
	waited := make(chan guest.Result, 1)
	go func() {
		result, _ := v.agent.Run(v.ctx, bystander)
		waited <- result
	}()
	hog := command("exec 3>/dev/gate; sleep 900 >&3 & " + take(2*memoryMB) + "; status=$?; echo >&3; exit $status")
	require.Equal(t, guest.Exit{Code: 137, OOMKilled: true}, v.run(t, hog).Exit)
	require.Zero(t, (<-waited).Exit)

	require.Equal(t, guest.Exit{Code: 137, Signal: 9}, v.run(t, command("kill -9 $$")).Exit)
	v.sh(t, take(memoryMB*90/100))
}

func limitsProcesses(t *testing.T, v *vm) {
	// The one that counts is the 32nd.
	require.Equal(t, "31", v.sh(t, `exec perl -e 'while (defined($pid = fork)) { $pid ? $n++ : sleep } print $n'`))
	body, _, err := v.agent.ReadFile(v.ctx, guest.File{Path: "/top"}, 16)
	require.NoError(t, err)
	require.NoError(t, body.Close())
}
