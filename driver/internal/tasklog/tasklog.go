// Package tasklog writes a task's output where `nomad alloc logs` reads it, so that Nomad needs no
// logmon process for the task.
package tasklog

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// Nomad's own defaults. Nomad does not tell a driver what the job's logs block says.
const (
	FileBytes = 10 << 20
	Files     = 10
)

// Log is one stream of one task. Every file but the last is exactly FileBytes long, so the files
// themselves say how much has been written, also after a crash. It is not safe for concurrent use.
type Log struct {
	// root confines us to the allocation's shared directory, which its tasks can write to.
	root   *os.Root
	prefix string
	file   *os.File
	size   int64
}

// Open continues the stream ("stdout" or "stderr") of a task in the allocation at allocDir.
func Open(allocDir, task, stream string) (*Log, error) {
	root, err := os.OpenRoot(allocDir + "/alloc")
	if err != nil {
		return nil, fmt.Errorf("opening the task's log: %w", err)
	}
	l := &Log{root: root, prefix: task + "." + stream + "."}
	if err := l.resume(); err != nil {
		return nil, errors.Join(fmt.Errorf("opening the task's log: %w", err), root.Close())
	}
	return l, nil
}

func (l *Log) resume() error {
	entries, err := fs.ReadDir(l.root.FS(), "logs")
	if err != nil {
		return err
	}
	var last int64
	for _, entry := range entries {
		if suffix, ok := strings.CutPrefix(entry.Name(), l.prefix); ok {
			if index, err := strconv.ParseInt(suffix, 10, 32); err == nil {
				last = max(last, index)
			}
		}
	}
	return l.open(last)
}

func (l *Log) open(index int64) error {
	// O_NONBLOCK keeps a planted FIFO from blocking the open.
	file, err := l.root.OpenFile(l.name(index), os.O_WRONLY|os.O_CREATE|os.O_APPEND|syscall.O_NONBLOCK, 0o644)
	if err != nil {
		return err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", l.name(index))
	}
	if err != nil {
		return errors.Join(err, file.Close())
	}
	l.file, l.size = file, index*FileBytes+min(info.Size(), FileBytes)
	return nil
}

func (l *Log) name(index int64) string { return "logs/" + l.prefix + strconv.FormatInt(index, 10) }

// Size returns how many bytes the stream has had, those of deleted files included.
func (l *Log) Size() int64 { return l.size }

// Write appends p, and deletes the oldest file when there are more than Files.
func (l *Log) Write(p []byte) (written int, err error) {
	for written < len(p) {
		if l.size > 0 && l.size%FileBytes == 0 {
			if err := l.rotate(); err != nil {
				return written, err
			}
		}
		room := int(FileBytes - l.size%FileBytes)
		n, err := l.file.Write(p[written:min(len(p), written+room)])
		written += n
		l.size += int64(n)
		if err != nil {
			return written, err
		}
	}
	return written, nil
}

func (l *Log) rotate() error {
	index, full := l.size/FileBytes, l.file
	if err := l.open(index); err != nil {
		return err
	}
	if err := l.root.Remove(l.name(index - Files)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return errors.Join(err, full.Close())
	}
	return full.Close()
}

// Close closes the stream.
func (l *Log) Close() error { return errors.Join(l.file.Close(), l.root.Close()) }
