package devcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/agentconfig"
)

// Size is what a node offers to Nomad's scheduler. A zero field is as good as boundless.
type Size struct{ CPUMHz, MemoryMB int }

// Plugin is one more Nomad plugin, such as a device plugin.
type Plugin struct {
	// Path is its program. Nomad knows the plugin by the file's name.
	Path string
	// Config is the HCL inside its config block.
	Config string
	// Nodes are the indexes, in Cluster.Nodes, of those that load it. Nil means all.
	Nodes []int
}

var plainName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]*$`)

// checkNodes refuses settings for nodes that do not exist.
func (c Config) checkNodes() error {
	if most := max(len(c.Classes), len(c.Sizes)); most > c.Nodes {
		return fmt.Errorf("there are classes or sizes for %d nodes, and only %d nodes", most, c.Nodes)
	}
	for _, class := range c.Classes {
		if class != "" && !plainName.MatchString(class) {
			return fmt.Errorf("the node class %q must be made of letters, digits, - and _", class)
		}
	}
	if c.Slots > 0 && len(c.Classes) == c.Nodes && !slices.Contains(c.Classes, api.ClassCPU) && !slices.Contains(c.Classes, "") {
		return fmt.Errorf("the pool %s needs a node of the class %s", api.DefaultPool, api.ClassCPU)
	}
	for _, plugin := range c.Plugins {
		if !plainName.MatchString(filepath.Base(plugin.Path)) {
			return fmt.Errorf("the name of the plugin %q must be made of letters, digits, - and _", plugin.Path)
		}
		if slices.ContainsFunc(plugin.Nodes, func(i int) bool { return i < 0 || i >= c.Nodes }) {
			return fmt.Errorf("the plugin %s is for the nodes %v, which must be from 0 to %d", plugin.Path, plugin.Nodes, c.Nodes-1)
		}
	}
	return nil
}

// at is the zero value past the end of list.
func at[T any](list []T, i int) (item T) {
	if i < len(list) {
		item = list[i]
	}
	return item
}

// linkPlugins fills a node's plugin directory, and returns the blocks for all in it but the driver.
func (c *Cluster) linkPlugins(dir string, node int) (blocks []byte, err error) {
	err = errors.Join(os.MkdirAll(dir, 0o700), os.Symlink(c.programs[agentconfig.PluginFile], filepath.Join(dir, agentconfig.PluginFile)))
	if err != nil {
		return nil, err
	}
	for _, plugin := range c.config.Plugins {
		if plugin.Nodes != nil && !slices.Contains(plugin.Nodes, node) {
			continue
		}
		path, err := filepath.Abs(plugin.Path)
		if err == nil {
			_, err = exec.LookPath(path)
		}
		if err == nil {
			err = os.Symlink(path, filepath.Join(dir, filepath.Base(path)))
		}
		if err != nil {
			return nil, fmt.Errorf("add a plugin: %w", err)
		}
		blocks = fmt.Appendf(blocks, "plugin %q {\n  config {\n%s\n  }\n}\n", filepath.Base(path), plugin.Config)
	}
	return blocks, nil
}

// mountDisk puts a new file system at dir. It lies in a sparse file, and its loop device goes with the mount.
func mountDisk(ctx context.Context, dir string, sizeMB int) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	image := dir + ".img"
	for _, argv := range [][]string{
		// With no blocks kept for root, a full disk is full for the driver.
		{"mkfs.ext4", "-q", "-m", "0", "-O", "^has_journal", image, strconv.Itoa(sizeMB) + "M"},
		{"mount", "-o", "loop,noinit_itable,nobarrier", image, dir},
	} {
		if out, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("make a node's disk: %s: %w: %s", argv[0], err, strings.TrimSpace(string(out)))
		}
	}
	return os.Chmod(dir, 0o700)
}
