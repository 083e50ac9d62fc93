package doctor

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
)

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
