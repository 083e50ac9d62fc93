package gpu

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// listLimit allows for loading the kernel's modules and waking every GPU.
const listLimit = 2 * time.Minute

// Host finds the GPUs of a node. It is safe for concurrent use.
type Host struct {
	cli, dir string

	mu sync.Mutex
	// found is not written down, since a GPU's number may change when the node boots.
	found map[string]Handover
}

// Handover is what a sandbox's spec gets of a grant. Its mounts are read-only.
type Handover struct {
	GPUs   []int
	Mounts []sandbox.Mount
}

// NewHost returns a Host that asks nvidia-container-cli, which is on PATH if cli is empty, and that keeps
// a copy of the driver's libraries in dir.
func NewHost(cli, dir string) *Host {
	return &Host{cli: cmp.Or(cli, "nvidia-container-cli"), dir: dir, found: map[string]Handover{}}
}

// Resolve returns what a valid grant comes to on this node.
func (h *Host) Resolve(ctx context.Context, g Grant) (Handover, error) {
	handover := Handover{GPUs: minors(g.IDs())}
	if g.byUUID() {
		var err error
		if handover, err = h.find(ctx, g.IDs()); err != nil {
			return Handover{}, err
		}
	}
	handover.Mounts = slices.Concat(handover.Mounts, g.Mounts)
	for i := range handover.Mounts {
		mount := &handover.Mounts[i]
		if info, err := os.Stat(mount.Source); err != nil || !info.IsDir() {
			return Handover{}, fmt.Errorf("%q is to be mounted with the GPU, and is not a directory", mount.Source)
		}
		mount.ReadOnly = true
	}
	return handover, nil
}

func (h *Host) find(ctx context.Context, uuids []string) (Handover, error) {
	key := strings.Join(uuids, ",")
	h.mu.Lock()
	defer h.mu.Unlock()
	if handover, ok := h.found[key]; ok {
		return handover, nil
	}
	files, err := h.list(ctx, key)
	if err != nil {
		return Handover{}, err
	}
	gpus := minors(files)
	if len(gpus) != len(uuids) {
		return Handover{}, fmt.Errorf("%s listed %d GPUs for the %d in %s", h.cli, len(gpus), len(uuids), key)
	}
	dir, err := copyDriver(h.dir, files)
	if err != nil {
		return Handover{}, fmt.Errorf("copying NVIDIA's driver: %w", err)
	}
	h.found[key] = Handover{GPUs: gpus, Mounts: []sandbox.Mount{{Source: dir, Target: driverDir}}}
	return h.found[key], nil
}

// list returns the device files of some GPUs, and the driver's programs and libraries.
func (h *Host) list(ctx context.Context, uuids string) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, listLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, h.cli, "--load-kmods", "list", "--device="+uuids, "--binaries", "--libraries")
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr, cmd.WaitDelay = []string{"PATH=" + os.Getenv("PATH")}, &stderr, time.Second
	out, err := cmd.Output()
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("the device plugin gave only UUIDs; install libnvidia-container's tools, or set nvidia_cli in the plugin's config: %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("%s could not list %s: %w: %.500s", h.cli, uuids, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n"), nil
}
