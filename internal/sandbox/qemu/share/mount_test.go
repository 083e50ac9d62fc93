package share_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

func TestPrograms(t *testing.T) {
	r := newRig(t)
	require.NoError(t, os.Chmod(r.source, 0o1777))
	const asUser = "setpriv --reuid=7 --regid=8 --clear-groups "
	for i, c := range []struct{ script, want string }{
		{`cp /bin/echo . && ./echo ran`, "ran"},
		{`head -c 3M /dev/urandom | tee big | cksum >sum; sync big .; cksum <big | cmp - sum`, ""},
		{`echo 1 >a; ln a b; echo 2 >>b; cat a; stat -c %h a; test a -ef b`, "1\n2\n2"},
		{`exec 3>tmp; ln tmp final; rm tmp; echo late >&3; mv final moved; echo later >&3; cat moved`, "late\nlater"},
		{`echo old >f; exec 3<f; echo new >g; mv g f; cat - f <&3; ls -A`, "old\nnew\nf"},
		{`mkdir d; exec 3>d/f; rm -r d; echo kept >&3; cat /dev/fd/3`, "kept"},
		{`touch -d @1000 f; ln -s f l; touch -h -d @2000 l; stat -c %Y f l; touch f; test f -nt /bin/sh`, "1000\n2000"},
		{`mkdir -p s/t; echo x >s/t/f; chown -R 5:6 s; chmod 640 s/t/f; tar -cf s.tar s; rm -r s; tar -xf s.tar; tar -df s.tar`, ""},
		{`chmod 777 .; ` + asUser + `sh -c 'touch f; mkdir d; ln -s f l'; stat -c '%u:%g %a' f d l`, "7:8 644\n7:8 755\n7:8 777"},
		{`touch f; chmod 600 f; ` + asUser + `cat f 2>&1 || true`, "cat: f: Permission denied"},
		{`chgrp 9 .; chmod 2777 .; ` + asUser + `sh -c 'touch f; mkdir d'; stat -c '%g %a' f d`, "9 644\n9 2755"},
		{`touch f; chmod 6755 f; stat -c %a f`, "755"},
		{`mkfifo p 2>/dev/null || mknod n c 1 3 2>/dev/null || ls -A`, ""},
		{`exec 3>f; flock 3; flock -n f true || echo held`, "held"},
		{`fallocate --posix -l 10000 f; stat -c %s f`, "10000"},
		{`test "$(stat -f -c '%b %S' .)" = "$(stat -f -c '%b %S' '` + r.source + `')"`, ""},
	} {
		require.Equal(t, c.want, r.sh(fmt.Sprintf("export LC_ALL=C; mkdir %d; cd %[1]d; %s", i, c.script)), c.script)
	}
}

func (r *rig) open(name string, flags int) int {
	fd, err := unix.Open(r.path(name), flags|unix.O_CLOEXEC, 0o644)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { unix.Close(fd) })
	return fd
}

func readAll(fd int) (string, error) {
	buf := make([]byte, 100)
	n, err := unix.Pread(fd, buf, 0)
	return string(buf[:max(n, 0)]), err
}

func write(t *testing.T, dir, name, text string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
}

func TestEachChangeSurvivesALostReply(t *testing.T) {
	r := newRig(t)
	for dieIn := range int32(8) {
		for i, do := range []func() error{
			func() error { return unix.Mkdir(r.path("d"), 0o755) },
			func() error { return unix.Mknod(r.path("f"), unix.S_IFREG|0o644, 0) },
			func() error { return unix.Symlink("f", r.path("s")) },
			func() error { return unix.Link(r.path("f"), r.path("l")) },
			func() error { return unix.Rename(r.path("l"), r.path("s")) },
			func() error { return unix.Unlink(r.path("s")) },
			func() error { return unix.Unlink(r.path("f")) },
			func() error { return unix.Rmdir(r.path("d")) },
		} {
			r.dieIn.Store(dieIn + 1)
			require.NoError(t, do(), "step %d, with a death at write %d", i, dieIn+1)
		}
		require.Len(t, describe(t, r.source, false), 1)
	}
}

// A restored copy may be given another directory.
func TestNextHostHasOtherFiles(t *testing.T) {
	r, other := newRig(t), t.TempDir()
	for _, name := range []string{"same", "gone", "kind", "unlinked"} {
		write(t, r.source, name, "first")
	}
	write(t, other, "same", "the second")
	write(t, other, "kind/new", "")
	same, gone, kind, unlinked := r.open("same", 0), r.open("gone", 0), r.open("kind", 0), r.open("unlinked", 0)
	require.Equal(t, "firstfirstfirst", r.sh("cat same gone kind; rm unlinked"))

	r.stop()
	var waiting errgroup.Group
	waiting.Go(func() error { return unix.Access(r.path("kind/new"), unix.F_OK) })
	r.serve(other)
	require.NoError(t, waiting.Wait())
	require.Equal(t, "kind\nsame", r.sh("ls"))
	for fd, want := range map[int]string{same: "the second", unlinked: "first"} {
		got, err := readAll(fd)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	for _, fd := range []int{gone, kind} {
		_, err := readAll(fd)
		require.ErrorIs(t, err, unix.ESTALE)
	}
}

func TestOpenFileIsNotLostForWantOfRoom(t *testing.T) {
	r := newRig(t)
	require.NoError(t, unix.Mount("spool", r.spool, "tmpfs", 0, "size=64k"))
	t.Cleanup(func() { unix.Unmount(r.spool, unix.MNT_DETACH) })
	write(t, r.source, "big", strings.Repeat("x", 1<<20))
	r.open("big", 0)
	require.ErrorIs(t, unix.Unlink(r.path("big")), unix.EBUSY)
	require.FileExists(t, filepath.Join(r.source, "big"))

	r.sh("truncate -s 4M sparse; head -c 40k big >small; exec 3<sparse 4<small; rm sparse small")
	require.Eventually(t, func() bool {
		var s unix.Statfs_t
		return unix.Statfs(r.spool, &s) == nil && s.Bfree == s.Blocks
	}, time.Minute, 10*time.Millisecond, "a closed file keeps its room")
}

func TestLongDirectory(t *testing.T) {
	r := newRig(t)
	const count = 700
	for i := range count {
		write(t, r.source, "d/"+strings.Repeat("n", 240)+strconv.Itoa(i), "")
	}
	names, err := list(r.path("d"))
	require.NoError(t, err)
	require.Len(t, names, count)
	r.sh("rm -r d")
}

func TestReadersSeeWholeFilesWhileNamesMove(t *testing.T) {
	r := newRig(t)
	write(t, r.source, "d/f", "whole")
	dir := r.open("d", unix.O_DIRECTORY)
	var workers errgroup.Group
	repeat := func(do func() error) {
		workers.Go(func() (err error) {
			for i := 0; i < 100 && err == nil; i++ {
				err = do()
			}
			return err
		})
	}
	repeat(func() error {
		return errors.Join(unix.Rename(r.path("d"), r.path("e")), unix.Rename(r.path("e"), r.path("d")))
	})
	repeat(func() error {
		fd, err := unix.Openat(dir, "next", unix.O_CREAT|unix.O_WRONLY|unix.O_CLOEXEC, 0o644)
		if err != nil {
			return err
		}
		_, err = unix.Write(fd, []byte("whole"))
		return errors.Join(err, unix.Close(fd), unix.Renameat(dir, "next", dir, "f"))
	})
	for range 3 {
		repeat(func() error {
			fd, err := unix.Openat(dir, "f", unix.O_RDONLY|unix.O_CLOEXEC, 0)
			if err != nil {
				return fmt.Errorf("open: %w", err)
			}
			defer unix.Close(fd)
			if text, err := readAll(fd); text != "whole" {
				return fmt.Errorf("read %q: %w", text, err)
			}
			return nil
		})
	}
	require.NoError(t, workers.Wait())
}

func TestSharedMapping(t *testing.T) {
	r := newRig(t)
	write(t, r.source, "f", "before")
	mapped, err := unix.Mmap(r.open("f", unix.O_RDWR), 0, 6, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	defer unix.Munmap(mapped)
	// The kernel must take the page's fault: a goroutine that waited in one would hold up the garbage collector.
	zero, err := unix.Open("/dev/zero", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(zero)
	_, err = unix.Read(zero, mapped[:2])
	require.NoError(t, err)
	require.NoError(t, unix.Msync(mapped, unix.MS_SYNC))
	text, err := os.ReadFile(filepath.Join(r.source, "f"))
	require.NoError(t, err)
	require.Equal(t, "\x00\x00fore", string(text))
}
