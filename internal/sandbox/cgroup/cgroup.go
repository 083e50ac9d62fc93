// Package cgroup limits and measures the host processes of one sandbox, on cgroup v1 and v2.
//
// On v1 a group lies under the cgroup that this process is in, so that outer limits still hold. On v2
// it lies under the top of the hierarchy: a cgroup that holds processes cannot hand controllers down,
// and systemd empties a unit's whole subtree when the unit restarts.
package cgroup

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// Mountpoint is where the kernel's hierarchies are expected.
const Mountpoint = "/sys/fs/cgroup"

// Group is the place of one sandbox's cgroup. It may be stored as JSON, and used by a later process
// that itself runs in another cgroup.
type Group struct {
	// Path is the group's name as an OCI runtime wants it: relative on v1, absolute on v2.
	Path string `json:"path"`
	// Unified is the directory on v2.
	Unified string `json:"unified,omitempty"`
	// Controllers has the directory for each controller on v1.
	Controllers map[string]string `json:"controllers,omitempty"`

	mu   sync.Mutex
	cpu  CPU
	ooms OOMKills

	waits waits
}

// createTries is far more than a race with the removal of other groups needs.
const createTries = 100

// usedControllers are those of v1 that limit and measure a group.
var usedControllers = []string{"cpu", "cpuacct", "memory", "pids"}

var v1Mounts = sync.OnceValues(func() ([]cgroups.Mount, error) { return cgroups.GetCgroupMounts(false) })

// Locate says where the group parent/name belongs on this host. It makes nothing.
func Locate(parent, name string) (*Group, error) {
	if cgroups.IsCgroup2UnifiedMode() {
		return LocateUnified(Mountpoint, parent, name), nil
	}
	mounts, err := v1Mounts()
	if err != nil {
		return nil, fmt.Errorf("find the cgroup mounts: %w", err)
	}
	own, err := cgroups.ParseCgroupFile("/proc/self/cgroup")
	if err != nil {
		return nil, fmt.Errorf("find this process's cgroups: %w", err)
	}
	g := &Group{Path: path.Join(parent, name), Controllers: map[string]string{}}
	// Every hierarchy is covered, since an OCI runtime would otherwise make the rest and leave them behind.
	for _, m := range mounts {
		for _, controller := range m.Subsystems {
			current, ok := own[controller]
			if !ok {
				current = own["name="+controller]
			}
			// In a container the mount shows only the subtree at m.Root.
			below, err := filepath.Rel(m.Root, current)
			if err != nil || !filepath.IsLocal(below) {
				return nil, fmt.Errorf("this process's %s cgroup %q is outside the mount at %s", controller, current, m.Mountpoint)
			}
			g.Controllers[controller] = filepath.Join(m.Mountpoint, below, g.Path)
		}
	}
	for _, controller := range usedControllers {
		if g.Controllers[controller] == "" {
			return nil, fmt.Errorf("the %s cgroup controller is not mounted: mount it under %s", controller, Mountpoint)
		}
	}
	return g, nil
}

// DropUnusedControllers leaves out the v1 hierarchies that only an OCI runtime would make. It must precede Create.
func (g *Group) DropUnusedControllers() {
	maps.DeleteFunc(g.Controllers, func(name, _ string) bool { return !slices.Contains(usedControllers, name) })
}

// LocateUnified is Locate for the v2 hierarchy at mountpoint.
func LocateUnified(mountpoint, parent, name string) *Group {
	return &Group{Path: path.Join("/", parent, name), Unified: filepath.Join(mountpoint, parent, name)}
}

// Create makes the group, and its parent if need be. After an error the caller must Remove it.
func (g *Group) Create(limits Limits) error {
	err := g.create()
	// Another group's Remove, perhaps in another process, may have taken away the parent that was just made.
	for tries := 1; tries < createTries && (errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENODEV)); tries++ {
		err = g.create()
	}
	if err != nil {
		return fmt.Errorf("create cgroup %s: %w", g.Path, err)
	}
	if err := g.limit(limits); err != nil {
		return fmt.Errorf("limit cgroup %s: %w", g.Path, err)
	}
	return nil
}

func (g *Group) create() error {
	if g.Unified != "" {
		return g.createUnified()
	}
	return g.createV1()
}

func (g *Group) createV1() error {
	for _, dir := range g.dirs() {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	leaf, ok := g.Controllers["cpuset"]
	if !ok {
		return nil
	}
	// A new cpuset is empty, and admits no process until it has CPUs and memory nodes.
	parent := filepath.Dir(leaf)
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		all, err := read(filepath.Join(filepath.Dir(parent), name))
		if err != nil {
			return err
		}
		for _, dir := range []string{parent, leaf} {
			if err := write(filepath.Join(dir, name), all); err != nil {
				return err
			}
		}
	}
	return nil
}

func (g *Group) createUnified() error {
	if err := os.MkdirAll(g.Unified, 0o755); err != nil {
		return err
	}
	parent := filepath.Dir(g.Unified)
	for _, dir := range []string{filepath.Dir(parent), parent} {
		if err := write(filepath.Join(dir, "cgroup.subtree_control"), "+cpu +memory +pids"); err != nil {
			return fmt.Errorf("%w: the cpu, memory and pids controllers must be available there, "+
				"and in a container the top cgroup must hold no process", err)
		}
	}
	return nil
}

// Remove deletes the group, which must be empty, and its parent if that holds no other. It is safe to repeat.
func (g *Group) Remove() error {
	for _, dir := range g.dirs() {
		if err := os.Remove(dir); err != nil && !errors.Is(err, os.ErrNotExist) {
			return fmt.Errorf("remove cgroup: %w", err)
		}
	}
	for _, dir := range g.dirs() {
		_ = os.Remove(filepath.Dir(dir)) // The kernel refuses while another group is there.
	}
	return nil
}

// dirs returns the group's directory in each hierarchy.
func (g *Group) dirs() []string {
	if g.Unified != "" {
		return []string{g.Unified}
	}
	var dirs []string
	for _, dir := range g.Controllers {
		if !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// file returns the path of a control file, whose name starts with its controller's.
func (g *Group) file(name string) string {
	if g.Unified != "" {
		return filepath.Join(g.Unified, name)
	}
	controller, _, _ := strings.Cut(name, ".")
	return filepath.Join(g.Controllers[controller], name)
}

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
