package agent_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/agent"
)

// jailed runs do on a thread whose root is dir, so that no bug can reach this machine's files.
func jailed(t *testing.T, dir string, do func()) {
	root, err := os.Open("/")
	require.NoError(t, err)
	defer root.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		err := unix.Unshare(unix.CLONE_FS)
		if err == nil {
			err = errors.Join(unix.Chdir(dir), unix.Chroot(dir))
		}
		if err == nil {
			do()
			// The main thread never ends, and /proc/self shows its root.
			err = errors.Join(root.Chdir(), unix.Chroot("."))
		}
		done <- err
	}()
	require.NoError(t, <-done)
}

// spelledTar makes an entry of each line: its type flag, its name and its link, with spaces between.
func spelledTar(lines string) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for line := range strings.Lines(lines) {
		if words := append(strings.Fields(line), ""); len(words) > 2 {
			w.WriteHeader(&tar.Header{Typeflag: words[0][0], Name: words[1], Linkname: words[2], Mode: 0o751, Uid: 5})
		}
	}
	w.Close()
	return archive.Bytes()
}

// FuzzUnpack unpacks into /t, and finds all else as it was.
func FuzzUnpack(f *testing.F) {
	for _, lines := range []string{
		"5 d\n0 d/f\n1 g d/f\n2 l d\n5 l\n0 l/f\n6 p", "0 ../v", "0 /v", "2 l /\n0 l/v", "2 l ..\n5 l\n0 l/v", "2 l /v\n0 l",
		"2 a .\n2 b a/..\n1 h b/v", "2 d/l ..\n1 l d/l\n0 l/v", "2 l d\n0 l/f\n2 l /\n0 l/v", "2 l l\n0 l/f", "2 . /",
	} {
		f.Add(lines)
	}
	f.Fuzz(func(t *testing.T, lines string) {
		jail := t.TempDir()
		require.NoError(t, os.Mkdir(filepath.Join(jail, "t"), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(jail, "v"), []byte("safe"), 0o600))
		outside := func() (stats [2]unix.Stat_t, names int) {
			for i, name := range []string{".", "v"} {
				require.NoError(t, unix.Lstat(filepath.Join(jail, name), &stats[i]))
				stats[i].Atim = unix.Timespec{}
			}
			entries, err := os.ReadDir(jail)
			require.NoError(t, err)
			return stats, len(entries)
		}
		before, _ := outside()
		jailed(t, jail, func() { agent.WriteArchive("/t", spelledTar(lines)) })
		after, names := outside()
		require.Equal(t, before, after)
		require.Equal(t, 2, names)
	})
}
