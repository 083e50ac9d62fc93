package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// oldestKernel is the first that can start a process inside a cgroup.
var oldestKernel = []int{5, 7}

const cgroupRoot = "/sys/fs/cgroup"

// read returns the trimmed text of the file at an absolute path.
func (h Host) read(file string) (string, error) {
	text, err := fs.ReadFile(h.Files, strings.TrimPrefix(file, "/"))
	return strings.TrimSpace(string(text)), err
}

// row returns the fields that follow label on the first line of file that starts with it.
func (h Host) row(file, label string) ([]string, error) {
	text, err := h.read(file)
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(text) {
		if rest, found := strings.CutPrefix(line, label); found && strings.TrimSpace(rest) != "" {
			return strings.Fields(rest), nil
		}
	}
	return nil, fmt.Errorf("%s has no line for %q", file, label)
}

func unreadable(err error) Check {
	return missing("cannot tell: "+err.Error(), "mount /proc and /sys, and run as root")
}

func (h Host) platform() Check {
	if h.Platform != "linux/amd64" && h.Platform != "linux/arm64" {
		return missing(h.Platform, "use Linux on amd64 or arm64; a virtual machine will do")
	}
	return ok(h.Platform)
}

func (h Host) root() Check {
	if h.UID != 0 {
		return missing(fmt.Sprintf("running as uid %d", h.UID), "run as root: sandboxes need mounts and cgroups")
	}
	row, err := h.row("/proc/self/status", "CapEff:")
	if err != nil {
		return unreadable(err)
	}
	capabilities, err := strconv.ParseUint(row[0], 16, 64)
	if err != nil {
		return unreadable(err)
	}
	if capabilities&(1<<unix.CAP_SYS_ADMIN) == 0 {
		return missing("root without CAP_SYS_ADMIN", "run on the host, or in a privileged container")
	}
	return ok("root with CAP_SYS_ADMIN")
}

func (h Host) kernel() Check {
	release, err := h.read("/proc/sys/kernel/osrelease")
	if err != nil {
		return unreadable(err)
	}
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err != nil {
		return unreadable(fmt.Errorf("%q is not a kernel's version", release))
	}
	if slices.Compare([]int{major, minor}, oldestKernel) < 0 {
		return missing("Linux "+release, fmt.Sprintf("upgrade to Linux %d.%d or newer", oldestKernel[0], oldestKernel[1]))
	}
	return ok("Linux " + release)
}

// userNamespaces checks for room, since each sentry has a user namespace of its own.
func (h Host) userNamespaces() Check {
	const cure = "run 'sysctl -w user.max_user_namespaces=65536', on a kernel built with CONFIG_USER_NS"
	most, err := h.number("/proc/sys/user/max_user_namespaces")
	detail := fmt.Sprintf("user.max_user_namespaces allows %d sandboxes", most)
	switch {
	case err != nil:
		return missing("cannot tell: "+err.Error(), cure)
	case most == 0:
		return missing(detail, cure)
	case most < enoughSandboxes:
		return warning(detail, cure)
	}
	return ok(detail)
}

func (h Host) overlayfs() Check {
	filesystems, err := h.read("/proc/filesystems")
	if err != nil {
		return unreadable(err)
	}
	if slices.Contains(strings.Fields(filesystems), "overlay") {
		return ok("in the kernel")
	}
	release, _ := h.read("/proc/sys/kernel/osrelease") // the kernel check reports a failure
	if _, err := fs.Stat(h.Files, path.Join("lib/modules", release, "kernel/fs/overlayfs")); err == nil {
		return ok("a module, which the first mount loads")
	}
	return missing("not in this kernel", "run 'modprobe overlay', or use a kernel built with CONFIG_OVERLAY_FS")
}

func (h Host) cgroups() Check {
	text, err := h.read("/proc/self/mountinfo")
	if err != nil {
		return unreadable(err)
	}
	mounts, err := mountinfo.GetMountsFromReader(strings.NewReader(text), mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return unreadable(err)
	}
	// A hybrid host has v2 mounted lower down, and keeps its controllers in v1.
	if i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool { return m.FSType == "cgroup2" && m.Mountpoint == cgroupRoot }); i >= 0 {
		available, err := h.read(cgroupRoot + "/cgroup.controllers")
		if err != nil {
			return unreadable(err)
		}
		return controllers("v2", []string{"cpu", "memory", "pids"}, func(name string) *mountinfo.Info {
			if slices.Contains(strings.Fields(available), name) {
				return mounts[i]
			}
			return nil
		})
	}
	if len(mounts) == 0 {
		return missing("not mounted", "run 'mount -t cgroup2 none "+cgroupRoot+"'")
	}
	return controllers("v1", []string{"cpu", "cpuacct", "memory", "pids"}, func(name string) *mountinfo.Info {
		if i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool { return hasOption(m.VFSOptions, name) }); i >= 0 {
			return mounts[i]
		}
		return nil
	})
}

// controllers checks that every needed controller has a mount, and a writable one.
func controllers(version string, needed []string, mountOf func(name string) *mountinfo.Info) Check {
	var absent []string
	for _, name := range needed {
		if mount := mountOf(name); mount == nil {
			absent = append(absent, name)
		} else if hasOption(mount.Options, "ro") {
			return missing(version+", but "+mount.Mountpoint+" is read-only", "run on the host, or in a privileged container")
		}
	}
	if len(absent) > 0 {
		return missing(version+" without "+strings.Join(absent, ", "),
			"boot with cgroup_enable=memory and no cgroup_disable; in a container, have the host delegate these controllers")
	}
	return ok(version + " with " + strings.Join(needed, ", "))
}

func hasOption(options, name string) bool { return slices.Contains(strings.Split(options, ","), name) }

// What one idle gVisor sandbox was measured to hold on the host.
const (
	threadsPerSandbox = 20
	filesPerSandbox   = 80
)

const (
	// enoughSandboxes is where a large node's memory, not a kernel limit, starts to decide.
	enoughSandboxes = 1000
	// enoughFiles is for the driver, which holds a few for each sandbox and each call.
	enoughFiles = 16384

	gib        = 1 << 30
	leastDisk  = 1 * gib
	enoughDisk = 10 * gib
)

func (h Host) number(file string) (uint64, error) {
	text, err := h.read(file)
	if err != nil {
		return 0, err
	}
	n, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", file, err)
	}
	return n, nil
}

func (h Host) threads() Check {
	pids, pidsErr := h.number("/proc/sys/kernel/pid_max")
	threads, threadsErr := h.number("/proc/sys/kernel/threads-max")
	if err := errors.Join(pidsErr, threadsErr); err != nil {
		return unreadable(err)
	}
	setting, limit := "kernel.pid_max", pids
	if threads < pids {
		setting, limit = "kernel.threads-max", threads
	}
	sandboxes := limit / threadsPerSandbox
	detail := fmt.Sprintf("%s of %d allows about %d idle sandboxes", setting, limit, sandboxes)
	if sandboxes < enoughSandboxes {
		return warning(detail, "for more, run 'sysctl -w "+setting+"=4194304'")
	}
	return ok(detail)
}

func (h Host) openFiles() Check {
	system, err := h.number("/proc/sys/fs/file-max")
	if err != nil {
		return unreadable(err)
	}
	if sandboxes := system / filesPerSandbox; sandboxes < enoughSandboxes {
		return warning(fmt.Sprintf("fs.file-max of %d allows about %d idle sandboxes", system, sandboxes),
			"for more, run 'sysctl -w fs.file-max=2097152'")
	}
	row, err := h.row("/proc/self/limits", "Max open files")
	if err != nil {
		return unreadable(err)
	}
	// Only the hard limit counts: a Go program raises its soft limit to that.
	hard := row[min(1, len(row)-1)]
	if n, err := strconv.ParseUint(hard, 10, 64); err == nil && n < enoughFiles {
		return warning(hard+" for each process", "run 'ulimit -n 1048576' first, or set LimitNOFILE in Nomad's systemd unit")
	}
	return ok(hard + " for each process")
}

// disk reports the fuller of the cache and the temporary directory.
func (h Host) disk() Check {
	cache, err := h.Cache.Path()
	if err != nil {
		return missing(err.Error(), "set PADDOCK_CACHE to a directory")
	}
	var fullest string
	least := uint64(math.MaxUint64)
	for _, dir := range []string{cache, os.TempDir()} {
		free, err := h.FreeBytes(dir)
		if err != nil {
			return missing(fmt.Sprintf("%s: %v", dir, err), "set PADDOCK_CACHE and TMPDIR to directories")
		}
		if free < least {
			fullest, least = dir, free
		}
	}
	detail := fmt.Sprintf("%.1f GiB free for %s", float64(least)/gib, fullest)
	cure := fmt.Sprintf("make %d GiB free there, or set PADDOCK_CACHE and TMPDIR to a larger disk", enoughDisk/gib)
	switch {
	case least < leastDisk:
		return missing(detail, cure)
	case least < enoughDisk:
		return warning(detail, cure)
	}
	return ok(detail)
}
