package share_test

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// side is a directory with the files that are open in it.
type side struct {
	dir string
	fds []int
}

func (s *side) at(name string) string { return filepath.Join(s.dir, name) }

func list(dir string) ([]string, error) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var names []string
	for buf := make([]byte, 4096); ; {
		n, err := unix.Getdents(fd, buf)
		if n <= 0 {
			slices.Sort(names)
			return names, err
		}
		_, _, names = unix.ParseDirent(buf[:n], -1, names)
	}
}

func summary(s *unix.Stat_t, err error) string {
	if s.Mode&unix.S_IFMT == unix.S_IFDIR {
		s.Size = 0
	}
	return fmt.Sprintf("%o %d:%d %d %d %v", s.Mode, s.Uid, s.Gid, s.Nlink, s.Size, err)
}

// Whatever is done in a mount has the result that it has in a plain directory, wherever the host dies.
func TestMountBehavesAsADirectory(t *testing.T) {
	r, plain, runs := newRig(t), t.TempDir(), 0
	rapid.Check(t, func(t *rapid.T) {
		runs++
		top := strconv.Itoa(runs)
		want, got := &side{dir: filepath.Join(plain, top)}, &side{dir: r.path(top)}
		both := func(do func(*side) any) { require.Equal(t, do(want), do(got)) }
		both(func(s *side) any { return unix.Mkdir(s.dir, 0o755) })
		both(func(s *side) any { return unix.Mkdir(s.at("d"), 0o755) })
		defer func() {
			for _, fd := range append(want.fds, got.fds...) {
				unix.Close(fd)
			}
		}()
		names := rapid.SampledFrom([]string{"a", "b", "d", "d/a", "d/b", "a/a", "\xff\n"})
		offsets := rapid.SampledFrom([]int{0, 1, 4095, 5000, 300_000})
		anyOpen := func(t *rapid.T) int {
			if len(want.fds) == 0 {
				t.Skip("no file is open")
			}
			return rapid.IntRange(0, len(want.fds)-1).Draw(t, "file")
		}
		onName := func(do func(path string) any) func(*rapid.T) {
			return func(t *rapid.T) {
				name := names.Draw(t, "name")
				both(func(s *side) any { return do(s.at(name)) })
			}
		}
		open := func(t *rapid.T) {
			name := names.Draw(t, "name")
			flags := rapid.SampledFrom([]int{unix.O_CREAT, unix.O_CREAT | unix.O_EXCL, unix.O_CREAT | unix.O_APPEND, unix.O_TRUNC, 0}).Draw(t, "flags")
			both(func(s *side) any {
				fd, err := unix.Open(s.at(name), flags|unix.O_RDWR|unix.O_CLOEXEC, 0o640)
				if err == nil {
					s.fds = append(s.fds, fd)
				}
				return err
			})
		}
		t.Repeat(map[string]func(*rapid.T){
			"die":     func(t *rapid.T) { r.dieIn.Store(rapid.Int32Range(1, 12).Draw(t, "writes")) },
			"open":    open,
			"open2":   open,
			"mkdir":   onName(func(path string) any { return unix.Mkdir(path, 0o750) }),
			"rmdir":   onName(func(path string) any { return unix.Rmdir(path) }),
			"unlink":  onName(func(path string) any { return unix.Unlink(path) }),
			"symlink": onName(func(path string) any { return unix.Symlink("b", path) }),
			"chmod":   onName(func(path string) any { return unix.Chmod(path, 0o1711) }),
			"chown":   onName(func(path string) any { return unix.Lchown(path, 7, 8) }),
			"list":    onName(func(path string) any { return fmt.Sprint(list(path)) }),
			"stat": onName(func(path string) any {
				var s unix.Stat_t
				return summary(&s, unix.Lstat(path, &s))
			}),
			"rename": func(t *rapid.T) {
				from, to := names.Draw(t, "from"), names.Draw(t, "to")
				flags := rapid.SampledFrom([]uint{0, unix.RENAME_NOREPLACE}).Draw(t, "flags")
				both(func(s *side) any { return unix.Renameat2(unix.AT_FDCWD, s.at(from), unix.AT_FDCWD, s.at(to), flags) })
			},
			"close": func(t *rapid.T) {
				i := anyOpen(t)
				both(func(s *side) any {
					defer func() { s.fds = slices.Delete(s.fds, i, i+1) }()
					return unix.Close(s.fds[i])
				})
			},
			"write": func(t *rapid.T) {
				i, at := anyOpen(t), offsets.Draw(t, "at")
				data := bytes.Repeat([]byte{rapid.Byte().Draw(t, "byte")}, offsets.Draw(t, "size"))
				both(func(s *side) any { return fmt.Sprint(unix.Pwrite(s.fds[i], data, int64(at))) })
			},
			"truncate": func(t *rapid.T) {
				i, size := anyOpen(t), offsets.Draw(t, "size")
				both(func(s *side) any { return unix.Ftruncate(s.fds[i], int64(size)) })
			},
			"read": func(t *rapid.T) {
				i, buf := anyOpen(t), make([]byte, 600_000)
				both(func(s *side) any {
					// The pages must come from the other end, and not from the kernel's memory.
					require.NoError(t, unix.Fadvise(s.fds[i], 0, 0, unix.FADV_DONTNEED))
					var stat unix.Stat_t
					n, err := unix.Pread(s.fds[i], buf, 0)
					return fmt.Sprint(n, err, crc32.ChecksumIEEE(buf[:max(n, 0)]), summary(&stat, unix.Fstat(s.fds[i], &stat)))
				})
			},
		})
		onHost := filepath.Join(r.source, top)
		require.Equal(t, describe(t, want.dir, false), describe(t, onHost, false))
		require.NoError(t, os.RemoveAll(want.dir))
		require.NoError(t, os.RemoveAll(onHost))
	})
	require.Positive(t, r.deaths.Load())
}
