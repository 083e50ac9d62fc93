// Package volumes keeps the directories of leases' volumes in a node's volume_dir, which several nodes may share.
package volumes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// A volume_dir has a file that identifies it, and a directory that only root can enter, because guests make
// files there as root, setuid ones too.
const (
	identityFile = "paddock-volumes.json"
	volumesDir   = "volumes"
)

// Store is a volume_dir. The zero value stands for a node that has none, and refuses every volume.
type Store struct {
	// ID is the same for all nodes that share the directory.
	ID  string
	dir string
}

// Open gives dir an id if it has none. Nodes that share it may race to do so, and a hard link lets one win.
func Open(dir, nodeID string) (Store, error) {
	if dir == "" {
		return Store{}, nil
	}
	path := filepath.Join(dir, identityFile)
	id, err := statefile.ReadID(path)
	if errors.Is(err, fs.ErrNotExist) {
		mine := path + "." + nodeID
		if _, err = statefile.WriteNewID(mine); err == nil {
			_ = os.Link(mine, path) // the read says who won
			id, err = statefile.ReadID(path)
			err = errors.Join(err, os.Remove(mine))
		}
	}
	if err == nil {
		err = os.MkdirAll(filepath.Join(dir, volumesDir), 0o700)
	}
	if err != nil {
		return Store{}, fmt.Errorf("volume_dir: %w", err)
	}
	return Store{ID: id, dir: dir}, nil
}

func (s Store) path(dir string) (string, error) {
	if s.dir == "" {
		return "", api.Errorf(api.CodeUnsatisfiable, "the node has no volume_dir in its plugin's config")
	}
	if filepath.Dir(dir) != volumesDir || !filepath.IsLocal(filepath.Base(dir)) || dir != filepath.Clean(dir) {
		return "", api.Errorf(api.CodeInvalid, "%q is not a volume's directory", dir)
	}
	return filepath.Join(s.dir, dir), nil
}

// Mounts makes the volumes' directories where they are missing, and returns their mounts in a fixed order.
func (s Store) Mounts(volumes []nodeapi.Volume) (mounts []sandbox.Mount, err error) {
	for _, v := range volumes {
		path, err := s.path(v.Dir)
		if err != nil {
			return nil, err
		}
		if err = os.Mkdir(path, 0o700); err == nil {
			err = os.Chmod(path, 0o777) // for whichever user the template runs as
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, fmt.Errorf("making volume %s: %w", v.Name, err)
		}
		mounts = append(mounts, sandbox.Mount{Source: path, Target: v.Path, ReadOnly: v.ReadOnly})
	}
	slices.SortFunc(mounts, func(a, b sandbox.Mount) int { return strings.Compare(a.Target, b.Target) })
	return mounts, nil
}

// Remove deletes a volume's directory.
func (s Store) Remove(dir string) error {
	path, err := s.path(dir)
	if err != nil {
		return err
	}
	return os.RemoveAll(path)
}
