package rollout

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/google/renameio/v2"
)

// episodeKey names an episode. A results file has at most one line for each, except for tasks without an id.
type episodeKey struct {
	id     string
	sample int
}

// storedResult is what a run needs to know of a line that an earlier one wrote.
type storedResult struct {
	Version int `json:"version"`
	Outcome
	TaskDigest string `json:"task_digest"`
	// SetAside is read into Outcome.setAside, and then dropped.
	SetAside []string `json:"set_aside"`
	position
}

// position is where a line stands in a results file.
type position struct {
	number       int
	offset, size int64
}

// The errors of a function that parses a line of a results file.
var (
	errNewerResult = errors.New("is from a newer Paddock: upgrade, or choose another file for the results")
	errNoResult    = errors.New("is not a result of this command, so the file is left alone: choose another for the results")
)

// parseResult tells a result from other JSON that happens to have a status.
func parseResult(line []byte, at position) (storedResult, error) {
	s := storedResult{position: at}
	err := json.Unmarshal(line, &s)
	s.setAside, s.SetAside = len(s.SetAside) > 0, nil
	switch {
	case s.Version > resultVersion && s.Status != "":
		return s, errNewerResult
	case err != nil, !slices.Contains(Statuses, s.Status), s.ID == ID{} && s.Status != StatusInvalidTask:
		return s, errNoResult
	default:
		return s, nil
	}
}

// resultsFile is a results file that this run alone may write.
type resultsFile struct {
	path string
	lock *runLock
	// lines counts the results that were there at the start.
	lines int
	// torn says that the file did not end with a whole line.
	torn bool

	mu   sync.Mutex
	file *os.File
}

// openResults locks and reads the file at path, which need not exist. It changes nothing in it.
// It returns what parse makes of the lines, each of which is an object that opens with its version and id.
func openResults[T any](path string, parse func([]byte, position) (T, error)) (f *resultsFile, earlier []T, err error) {
	if info, err := os.Stat(path); err == nil {
		if !info.Mode().IsRegular() {
			return nil, nil, fmt.Errorf("%s is not a regular file, which results need so that a run can go on", path)
		}
		// Every name of the file must lead to the same lock, and a rewrite must not replace a link.
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return nil, nil, err
		}
	}
	lock, err := lockRun(path)
	if err != nil {
		return nil, nil, err
	}
	f = &resultsFile{path: path, lock: lock}
	err = f.read(func(line []byte, at position) error {
		stored, err := parse(line, at)
		if err == nil {
			earlier = append(earlier, stored)
		}
		return err
	})
	if err != nil {
		return nil, nil, errors.Join(err, lock.unlock(!lock.inherited))
	}
	return f, earlier, nil
}

func (f *resultsFile) read(take func([]byte, position) error) error {
	file, err := os.Open(f.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer file.Close()
	reader := bufio.NewReader(file)
	for number, offset := 1, int64(0); ; number++ {
		line, err := reader.ReadBytes('\n')
		last := errors.Is(err, io.EOF)
		if err != nil && !last {
			return err
		}
		at := position{number: number, offset: offset, size: int64(len(line))}
		offset += at.size
		f.torn = last && len(line) > 0
		switch {
		case len(bytes.TrimSpace(line)) == 0:
		case last && !json.Valid(line) && (f.lines > 0 || opensResult(line)):
		default:
			if err := take(line, at); err != nil {
				return fmt.Errorf("line %d of %s %w", number, f.path, err)
			}
			f.lines++
		}
		if last {
			return nil
		}
	}
}

// opensResult reports whether text could be the start of a line that append wrote.
func opensResult(text []byte) bool {
	opening := fmt.Appendf(nil, `{"version":%d,"id":`, resultVersion)
	return bytes.HasPrefix(text, opening) || bytes.HasPrefix(opening, text)
}

// begin leaves only kept, a part of the earlier lines, in the file, and readies it for append.
func (f *resultsFile) begin(kept []position) error {
	if f.torn || len(kept) < f.lines {
		if err := f.rewrite(kept); err != nil {
			return fmt.Errorf("dropping unfinished results from %s: %w", f.path, err)
		}
	}
	var err error
	f.file, err = os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666)
	return err
}

// rewrite swaps in a whole new file, so that a crash loses no result.
func (f *resultsFile) rewrite(kept []position) error {
	old, err := os.Open(f.path)
	if err != nil {
		return err
	}
	defer old.Close()
	info, err := old.Stat()
	if err != nil {
		return err
	}
	next, err := renameio.NewPendingFile(f.path, renameio.WithTempDir(filepath.Dir(f.path)), renameio.WithStaticPermissions(info.Mode()))
	if err != nil {
		return err
	}
	defer func() { _ = next.Cleanup() }()

	w := bufio.NewWriter(next)
	for _, stored := range kept {
		line := make([]byte, stored.size)
		if _, err := old.ReadAt(line, stored.offset); err != nil {
			return err
		}
		_, _ = w.Write(append(bytes.TrimRight(line, "\n"), '\n')) // Flush reports it
	}
	if err := w.Flush(); err != nil {
		return err
	}
	return next.CloseAtomicallyReplace()
}

// append writes one result in one write. After a failure it writes no more, so only the last line can be torn.
func (f *resultsFile) append(result any) error {
	var line bytes.Buffer
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(result); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.file == nil {
		return fmt.Errorf("an earlier write to %s failed", f.path)
	}
	if _, err := f.file.Write(line.Bytes()); err != nil {
		_ = f.file.Close()
		f.file = nil
		return fmt.Errorf("saving a result: %w", err)
	}
	return nil
}

// close ends the run's hold. released says that none of its leases can be left.
func (f *resultsFile) close(released bool) error {
	var err error
	if f.file != nil {
		err = errors.Join(f.file.Sync(), f.file.Close())
	}
	return errors.Join(err, f.lock.unlock(released))
}

// runLock is the file RESULTS.lock. It keeps a second rollout out, and holds the name that the
// run's leases are labelled with: if it is still there after a crash, the next run can release them.
type runLock struct {
	file *os.File
	name string
	// inherited says that an earlier run had this name, and may have left leases.
	inherited bool
}

const lockPrefix = "paddock-rollout-v1 "

var lockContent = regexp.MustCompile(`^` + lockPrefix + `([a-z0-9]+)\n$`)

func lockRun(results string) (*runLock, error) {
	path := results + ".lock"
	for {
		file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
		if err != nil {
			return nil, fmt.Errorf("cannot write results to %s: %w", results, err)
		}
		if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
			_ = file.Close()
			if errors.Is(err, syscall.EWOULDBLOCK) {
				return nil, fmt.Errorf("another rollout or check is writing to %s: wait for it, or choose another file for the results", results)
			}
			return nil, fmt.Errorf("locking %s: %w", path, err)
		}
		held, err := file.Stat()
		if named, gone := os.Stat(path); err == nil && (gone != nil || !os.SameFile(held, named)) {
			_ = file.Close() // its last holder removed it just now
			continue
		}
		lock := &runLock{file: file}
		if err == nil {
			err = lock.takeName()
		}
		if err != nil {
			_ = file.Close()
			return nil, err
		}
		return lock, nil
	}
}

func (l *runLock) takeName() error {
	text, err := io.ReadAll(io.LimitReader(l.file, 256))
	if err != nil {
		return err
	}
	if len(text) == 0 {
		l.name = strings.ToLower(rand.Text())
		_, err := l.file.WriteString(lockPrefix + l.name + "\n")
		return err
	}
	match := lockContent.FindSubmatch(text)
	if match == nil {
		return fmt.Errorf("%s is not a rollout's lock: move it away, or choose another file for the results", l.file.Name())
	}
	l.name, l.inherited = string(match[1]), true
	return nil
}

// unlock leaves the file behind unless all of the run's leases are known to be released.
func (l *runLock) unlock(released bool) error {
	var err error
	if released {
		err = os.Remove(l.file.Name())
	}
	return errors.Join(err, l.file.Close())
}
