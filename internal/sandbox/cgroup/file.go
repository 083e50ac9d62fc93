package cgroup

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// read takes a third of the system calls of os.ReadFile, which would offer the file to the poller.
func read(path string) (string, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	var text strings.Builder
	var buf [1024]byte
	for {
		n, err := unix.Read(fd, buf[:])
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return "", &os.PathError{Op: "read", Path: path, Err: err}
		case n == 0:
			return strings.TrimSpace(text.String()), nil
		default:
			text.Write(buf[:n])
		}
	}
}

// write never creates the file, so one that this kernel lacks gives os.ErrNotExist.
func write(path string, value any) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = fmt.Fprint(f, value)
	return errors.Join(err, f.Close())
}

func (g *Group) number(name string) (int64, error) {
	text, err := read(g.file(name))
	if err != nil {
		return 0, err
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("read %s: %w", g.file(name), err)
	}
	return n, nil
}

// table reads a file of "key number" lines.
func (g *Group) table(name string) (map[string]int64, error) {
	text, err := read(g.file(name))
	if err != nil {
		return nil, err
	}
	values := map[string]int64{}
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		if values[key], err = strconv.ParseInt(value, 10, 64); err != nil {
			return nil, fmt.Errorf("read %s: %w", g.file(name), err)
		}
	}
	return values, nil
}
