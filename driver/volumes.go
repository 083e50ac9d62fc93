package driver

import (
	"crypto/rand"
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

// A volume_dir has a file that identifies it, and a directory that only root can enter. Guests make
// files there as root, setuid ones too.
const (
	volumeStoreFile = "paddock-volumes.json"
	volumesDir      = "volumes"
)

type identity struct {
	ID string `json:"id"`
}

// openVolumes identifies the volume_dir. Nodes that share it may race to do so, and a link lets one win.
func (n *Node) openVolumes() error {
	if n.cfg.VolumeDir == "" {
		return nil
	}
	path := filepath.Join(n.cfg.VolumeDir, volumeStoreFile)
	var store identity
	err := statefile.Read(path, identityVersion, &store)
	if errors.Is(err, fs.ErrNotExist) {
		mine := path + "." + n.id
		if err = statefile.WriteDurably(mine, identityVersion, identity{strings.ToLower(rand.Text()[:16])}); err == nil {
			_ = os.Link(mine, path) // the read says who won
			err = errors.Join(os.Remove(mine), statefile.Read(path, identityVersion, &store))
		}
	}
	if err == nil {
		err = os.MkdirAll(filepath.Join(n.cfg.VolumeDir, volumesDir), 0o700)
	}
	if err != nil {
		return fmt.Errorf("volume_dir: %w", err)
	}
	n.volumeStore = store.ID
	return nil
}

func (n *Node) volumePath(dir string) (string, error) {
	if n.cfg.VolumeDir == "" {
		return "", api.Errorf(api.CodeUnsatisfiable, "the node has no volume_dir in its plugin's config")
	}
	if filepath.Dir(dir) != volumesDir || !filepath.IsLocal(filepath.Base(dir)) || dir != filepath.Clean(dir) {
		return "", api.Errorf(api.CodeInvalid, "%q is not a volume's directory", dir)
	}
	return filepath.Join(n.cfg.VolumeDir, dir), nil
}

// mountsOf makes the volumes' directories where they are missing, and returns their mounts in a fixed order.
func (n *Node) mountsOf(volumes []nodeapi.Volume) (mounts []sandbox.Mount, err error) {
	for _, v := range volumes {
		path, err := n.volumePath(v.Dir)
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

func (n *Node) removeVolume(dir string) error {
	path, err := n.volumePath(dir)
	if err != nil {
		return err
	}
	return os.RemoveAll(path)
}
