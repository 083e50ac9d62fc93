package e2e_test

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// search looks for texts, and notes the places that hold each.
type search struct {
	texts  []string
	found  map[string][]string
	buffer []byte
}

func newSearch(texts ...string) *search {
	return &search{texts: texts, found: map[string][]string{}, buffer: make([]byte, 1<<20)}
}

// span searches r from start to end, or as far as it can be read.
func (s *search) span(place string, r io.ReaderAt, start, end int64) {
	const overlap = 4096 // longer than any text
	for ; start < end; start += int64(len(s.buffer) - overlap) {
		n, err := r.ReadAt(s.buffer[:min(end-start, int64(len(s.buffer)))], start)
		for _, text := range s.texts {
			if bytes.Contains(s.buffer[:n], []byte(text)) && !slices.Contains(s.found[text], place) {
				s.found[text] = append(s.found[text], place)
			}
		}
		if err != nil {
			return
		}
	}
}

func (s *search) text(place, text string) {
	s.span(place, strings.NewReader(text), 0, int64(len(text)))
}

// file searches a regular file, less its holes. A live cluster may have removed it.
func (s *search) file(place, path string) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return
	}
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if err != nil {
			return
		}
		if end, err = file.Seek(start, unix.SEEK_HOLE); err != nil || end <= start {
			return
		}
		s.span(place, file, start, end)
	}
}

// tree searches the files under dir, but not overlay mounts, which only show other files again.
func (s *search) tree(t *testing.T, place, dir string) {
	t.Helper()
	require.DirExists(t, dir)
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		var mount unix.Statfs_t
		switch {
		case err != nil: // removed meanwhile
		case entry.IsDir() && unix.Statfs(path, &mount) == nil && mount.Type == unix.OVERLAYFS_SUPER_MAGIC && !onSameDevice(path, dir):
			return filepath.SkipDir
		case entry.Type().IsRegular():
			s.file(place+" "+path, path)
		}
		return nil
	})
}

func onSameDevice(a, b string) bool {
	var first, second unix.Stat_t
	return unix.Stat(a, &first) == nil && unix.Stat(b, &second) == nil && first.Dev == second.Dev
}

// process searches a process's private memory, and its nameless files, where gVisor keeps a guest's
// memory and disk.
func (s *search) process(place string, pid int) {
	fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, fd := range fds {
		if target, _ := os.Readlink(fd); strings.HasSuffix(target, "(deleted)") {
			s.file(place, fd)
		}
	}
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		return
	}
	defer memory.Close()
	var start, end int64
	var mode string
	for line := range strings.Lines(procText(pid, "smaps")) {
		if fields := strings.Fields(line); !strings.HasSuffix(fields[0], ":") {
			fmt.Sscanf(line, "%x-%x %s", &start, &end, &mode)
		} else if fields[0] == "Rss:" && fields[1] != "0" && mode == "rw-p" {
			s.span(place, memory, start, end)
		}
	}
}

// has reports whether a place whose name starts so holds text.
func (s *search) has(place, text string) bool {
	return slices.ContainsFunc(s.found[text], func(found string) bool { return strings.HasPrefix(found, place) })
}

// sandboxes searches every host process of the first node's sandboxes.
func (s *search) sandboxes(c *cluster) {
	var pids []int
	for _, pid := range allProcesses() {
		if cmdline := procText(pid, "cmdline"); strings.HasPrefix(cmdline, "paddock-sentry") && strings.Contains(cmdline, c.Nodes[0].StateDir) {
			pids = append(pids, descendants(pid)...)
		}
	}
	slices.Sort(pids)
	for _, pid := range slices.Compact(pids) {
		s.process(fmt.Sprint("sandbox process ", pid), pid)
	}
}
