// Package statefile reads and writes the versioned JSON files in which a node keeps its state.
//
// The files must survive the death of the driver, not of the machine, which takes the sandboxes
// that they describe with it. So a write is atomic, and is not synced.
package statefile

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
)

var (
	// ErrNewer is returned for a file that a later release wrote.
	ErrNewer = errors.New("written by a later release of Paddock")
	// ErrDamaged is returned for a file that was read and does not decode, as after a crash of the machine.
	ErrDamaged = errors.New("the file is damaged")
)

// Lost says whether an error of Read shows that the state is gone for good, because its file is missing
// or damaged. Any other error may pass, and is no reason to drop anything.
func Lost(err error) bool {
	return errors.Is(err, ErrDamaged) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.EISDIR)
}

type envelope[T any] struct {
	Version int `json:"version"`
	State   T   `json:"state"`
}

// Write replaces the file at path. Two writes to one path must not overlap.
func Write(path string, version int, state any) error { return write(path, version, state, 0) }

func write(path string, version int, state any, flags int) error {
	data, err := json.Marshal(envelope[any]{Version: version, State: state})
	if err != nil {
		return fmt.Errorf("encoding %s: %w", path, err)
	}
	file, err := os.OpenFile(path+".tmp", os.O_WRONLY|os.O_CREATE|os.O_TRUNC|flags, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	return os.Rename(path+".tmp", path)
}

// Read decodes the file at path into state, unless its version is above the given one.
func Read(path string, version int, state any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var file envelope[json.RawMessage]
	if err := json.Unmarshal(data, &file); err != nil {
		return fmt.Errorf("decoding %s: %w: %w", path, ErrDamaged, err)
	}
	if file.Version > version {
		return fmt.Errorf("%s has version %d, and %d is the latest known: %w", path, file.Version, version, ErrNewer)
	}
	if err := json.Unmarshal(file.State, state); err != nil {
		return fmt.Errorf("decoding %s: %w: %w", path, ErrDamaged, err)
	}
	return nil
}

const identityVersion = 1

type identity struct {
	ID string `json:"id"`
}

// ReadID returns the id in a file that WriteNewID wrote.
func ReadID(path string) (string, error) {
	var file identity
	err := Read(path, identityVersion, &file)
	return file.ID, err
}

// WriteNewID writes a random id to path, and returns it. The file outlasts a crash of the machine.
func WriteNewID(path string) (string, error) {
	id := strings.ToLower(rand.Text()[:16])
	return id, write(path, identityVersion, identity{id}, os.O_SYNC)
}
