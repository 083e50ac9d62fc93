package lease

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/statefile"
)

// A pause adds two files to its snapshot, so that what a lease remembers travels with it: the files of
// its commands, keys and connections, and the rest.
const (
	luggageFiles = "lease-files.tar"
	luggageState = "lease-state.json"
)

type luggage struct {
	StillSince    time.Time       `json:"still_since"`
	StoppedAtWork bool            `json:"stopped_at_work,omitempty"`
	Episode       string          `json:"episode"`
	ResetKeys     []string        `json:"reset_keys,omitempty"`
	Snapshots     []keyedSnapshot `json:"snapshots,omitempty"`
}

func (l *Lease) pack(dir string) error {
	l.recording.Lock()
	defer l.recording.Unlock()
	l.mu.Lock()
	state := luggage{StillSince: l.state.StillSince, Episode: l.state.Episode, ResetKeys: l.state.ResetKeys, Snapshots: l.state.Snapshots}
	state.StoppedAtWork = l.state.StoppedAtWork
	l.mu.Unlock()
	if err := statefile.Write(filepath.Join(dir, luggageState), recordVersion, state); err != nil {
		return err
	}
	if err := l.keys.flush(); err != nil {
		return err
	}
	entries, err := os.ReadDir(l.dir())
	if err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(dir, luggageFiles))
	if err != nil {
		return err
	}
	archive := tar.NewWriter(file)
	for _, entry := range entries {
		if name := entry.Name(); err == nil && name != recordFile && name != keysFile && !strings.HasSuffix(name, ".tmp") {
			err = packFile(archive, l.dir(), name)
		}
	}
	if err == nil { // last, so that it has the key of any command that was dropped meanwhile
		err = packFile(archive, l.dir(), keysFile)
	}
	return errors.Join(err, archive.Close(), file.Close())
}

func packFile(archive *tar.Writer, dir, name string) error {
	data, err := os.ReadFile(filepath.Join(dir, name))
	if errors.Is(err, fs.ErrNotExist) { // the lease has just forgotten an old command
		return nil
	}
	if err == nil {
		err = archive.WriteHeader(&tar.Header{Name: name, Mode: 0o600, Size: int64(len(data))})
	}
	if err == nil {
		_, err = archive.Write(data)
	}
	return err
}

// unpack brings back what pack put into the snapshot at dir, and returns how long ago that pause began.
// A checkpoint has no luggage.
func (l *Lease) unpack(dir string) (away time.Duration, err error) {
	var state luggage
	if err := statefile.Read(filepath.Join(dir, luggageState), recordVersion, &state); errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	l.state.Episode, l.state.ResetKeys, l.state.Snapshots = state.Episode, state.ResetKeys, state.Snapshots
	l.state.StoppedAtWork = state.StoppedAtWork

	file, err := os.Open(filepath.Join(dir, luggageFiles))
	if err != nil {
		return 0, err
	}
	defer file.Close()
	for archive := tar.NewReader(file); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return max(0, time.Since(state.StillSince)), nil
		}
		var data []byte
		if err == nil {
			data, err = io.ReadAll(archive)
		}
		if err == nil {
			err = os.WriteFile(filepath.Join(l.dir(), filepath.Base(header.Name)), data, 0o600)
		}
		if err != nil {
			return 0, fmt.Errorf("unpacking the lease's history: %w", err)
		}
	}
}
