package state

import (
	"errors"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/guest/rootfs"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

var validID = regexp.MustCompile(`^[a-z0-9]{1,32}$`)

// reservedDirs are the directories of a guest that every runtime fills itself.
var reservedDirs = append([]string{rootfs.OwnDir}, rootfs.KernelDirs...)

// CheckShape refuses a shape that no runtime could make.
func CheckShape(shape sandbox.Shape) error {
	if shape.VCPUs < 1 || shape.DiskMB < 1 || shape.Processes < 1 {
		return fmt.Errorf("vcpus, disk_mb and processes must each be at least 1, and are %d, %d and %d", shape.VCPUs, shape.DiskMB, shape.Processes)
	}
	return nil
}

// CheckSpec refuses a spec that no runtime could make. It returns the spec with clean targets and real
// sources, and with each mount after the one that it lies in.
func CheckSpec(spec sandbox.Spec) (sandbox.Spec, error) {
	if !validID.MatchString(spec.ID) {
		return spec, errors.New("the id must be 1 to 32 of a-z and 0-9")
	}
	if err := CheckShape(spec.Shape); err != nil {
		return spec, err
	}
	spec.Mounts = slices.Clone(spec.Mounts)
	for i := range spec.Mounts {
		if err := checkMount(&spec.Mounts[i]); err != nil {
			return spec, fmt.Errorf("mount at %q: %w", spec.Mounts[i].Target, err)
		}
	}
	slices.SortFunc(spec.Mounts, func(a, b sandbox.Mount) int { return strings.Compare(a.Target, b.Target) })
	for i := 1; i < len(spec.Mounts); i++ {
		if target := spec.Mounts[i].Target; target == spec.Mounts[i-1].Target {
			return spec, fmt.Errorf("two mounts have the target %q", target)
		}
	}
	return spec, nil
}

func checkMount(m *sandbox.Mount) (err error) {
	m.Target = path.Clean(m.Target)
	if !path.IsAbs(m.Target) || m.Target == "/" {
		return errors.New("the target must be an absolute path other than /")
	}
	for _, dir := range reservedDirs {
		if m.Target == dir || strings.HasPrefix(m.Target, dir+"/") {
			return fmt.Errorf("%s belongs to the runtime", dir)
		}
	}
	if !path.IsAbs(m.Source) {
		return fmt.Errorf("the source %q is not an absolute path", m.Source)
	}
	if m.Source, err = RealPath(m.Source); err != nil {
		return err
	}
	info, err := os.Stat(m.Source)
	if err == nil && !info.IsDir() {
		return fmt.Errorf("the source %q is not a directory", m.Source)
	}
	return err
}

// WithoutSources returns what a snapshot fixes of mounts.
func WithoutSources(mounts []sandbox.Mount) []sandbox.Mount {
	mounts = slices.Clone(mounts)
	for i := range mounts {
		mounts[i].Source = ""
	}
	return mounts
}
