package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
)

const (
	pipeBytes   = 1 << 20
	stderrBytes = 8 << 10
)

// RealPath makes a path absolute, and free of symbolic links.
func RealPath(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

// WriteJSON replaces a file in one step.
func WriteJSON(path string, v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// FillDir has fill write files into dir, which must be empty, and is left so if fill fails.
func FillDir(dir string, fill func(dir string) error) error {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	if len(entries) > 0 {
		return fmt.Errorf("%s is not empty", dir)
	}
	if err = fill(dir); err != nil {
		entries, _ = os.ReadDir(dir)
		for _, entry := range entries {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// MakeFIFO returns the sandbox's end. It is open both ways, so the guest sees no end of file and no
// broken pipe while the host is away.
func MakeFIFO(path string) (*os.File, error) {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return nil, &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, pipeBytes) // A host that refuses is only slower.
	return os.NewFile(uintptr(fd), path), nil
}

// ErrDead says that a sandbox's processes have gone.
var ErrDead = errors.New("the sandbox has died")

// OpenFIFOs returns the host's ends of a pair of FIFOs, or ErrDead. Each is open one way, so both fail
// when the sandbox dies.
func OpenFIFOs(fromGuest, toGuest string) (from, to *os.File, err error) {
	// Opened in this order, a success means that the sandbox was alive while the reading end was open.
	// The poller would never wake for a FIFO that had lost its writer before then.
	if from, err = os.OpenFile(fromGuest, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
		if to, err = os.OpenFile(toGuest, os.O_WRONLY|unix.O_NONBLOCK, 0); err != nil {
			_ = from.Close()
		}
	}
	if errors.Is(err, unix.ENXIO) || errors.Is(err, os.ErrNotExist) {
		err = ErrDead
	}
	return from, to, err
}

// MakeStderr returns a file for a process's stderr. It cannot grow, and a write to it never blocks.
func MakeStderr() (*os.File, error) {
	fd, err := unix.MemfdCreate("stderr", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "stderr")
	if err = f.Truncate(stderrBytes); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// ReadStderr returns what was written to a file from MakeStderr, which may be nil.
func ReadStderr(f *os.File) string {
	if f == nil {
		return ""
	}
	buf := make([]byte, stderrBytes)
	n, _ := f.ReadAt(buf, 0)
	return strings.Trim(string(buf[:n]), "\x00")
}

// OneLine makes the first line of text, which the guest may have written, safe to show.
func OneLine(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	line = strings.TrimSpace(line)
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, line[:min(len(line), 400)])
}

// RecordFile, in a sandbox's directory, has what a later process needs to adopt or remove the sandbox. It is
// written before anything that it names is made, and is not synced, since no sandbox outlives the host's kernel.
const RecordFile = "record.json"

// ErrTorn says that a record was never written in full, which only a crash can cause.
var ErrTorn = errors.New("the record is missing or cut short")

// LoadRecord reads the RecordFile in dir, which must have the version and name a cgroup. It may return ErrTorn.
func LoadRecord[R any](dir string, version int) (R, error) {
	var rec R
	path := filepath.Join(dir, RecordFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) || err == nil && !json.Valid(data) {
		return rec, ErrTorn
	}
	if err != nil {
		return rec, err
	}
	var head struct {
		Version int           `json:"version"`
		Cgroup  *cgroup.Group `json:"cgroup"`
	}
	if json.Unmarshal(data, &head) != nil || head.Version != version || head.Cgroup == nil || json.Unmarshal(data, &rec) != nil {
		return rec, fmt.Errorf("%s is not a record of version %d: use the release that wrote it", path, version)
	}
	return rec, nil
}
