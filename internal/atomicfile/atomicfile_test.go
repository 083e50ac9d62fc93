package atomicfile_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/atomicfile"
)

func TestTheModeIsExactlyTheOneGiven(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	defer syscall.Umask(syscall.Umask(0o077))
	for _, mode := range []fs.FileMode{0o755, 0o600, 0o644} {
		require.NoError(t, atomicfile.Write(path, nil, mode))
		info, err := os.Stat(path)
		require.NoError(t, err)
		require.Equal(t, mode, info.Mode())
	}
}

func TestALinkIsReplacedAndNotFollowed(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("target", []byte("old"), 0o600))
	require.NoError(t, os.Symlink("target", "link"))
	require.NoError(t, atomicfile.Write("link", []byte("new"), 0o600))
	for name, want := range map[string]string{"target": "old", "link": "new"} {
		got, err := os.ReadFile(name)
		require.NoError(t, err)
		require.Equal(t, want, string(got))
	}
}

func TestAFailedWriteLeavesNothingBehind(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "directory")
	require.NoError(t, os.Mkdir(path, 0o700))
	require.Error(t, atomicfile.Write(path, []byte("text"), 0o600))
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Len(t, entries, 1)
}
