package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// activity changes whenever one of the driver's sandboxes starts, runs or ends.
func activity(driver int) string {
	sentries := childrenOf(driver)
	slices.Sort(sentries)
	used, err := cpuTimes(sentries)
	var total time.Duration
	for _, d := range used {
		total += d
	}
	// An idle sentry wakes for a moment now and then, and among many there is always one that does.
	return fmt.Sprint(sentries, err, total/(time.Millisecond+time.Duration(len(sentries))*50*time.Microsecond))
}

// peakMemory is the most that a process has had resident, in bytes.
func peakMemory(pid int) (int64, error) {
	kib, err := procField(fmt.Sprintf("/proc/%d/status", pid), "VmHWM:")
	return kib << 10, err
}

// cpuTimes returns the CPU time that each process has used.
func cpuTimes(pids []int) ([]time.Duration, error) {
	times := make([]time.Duration, len(pids))
	for i, pid := range pids {
		var used unix.Timespec
		// This is the clock that clock_getcpuclockid returns. /proc counts only in hundredths of a second.
		if err := unix.ClockGettime(int32(^pid<<3|2), &used); err != nil {
			return nil, fmt.Errorf("read the CPU time of process %d: %w", pid, err)
		}
		times[i] = time.Duration(used.Nano())
	}
	return times, nil
}

// bytesRead sums what a process's threads have read, from files and sockets alike.
// The process's own counter would also hold the reads of every child that it has reaped.
func bytesRead(pid int) (total int64, err error) {
	dir := fmt.Sprintf("/proc/%d/task", pid)
	threads, err := os.ReadDir(dir)
	if err != nil {
		return 0, err
	}
	for _, thread := range threads {
		n, err := procField(filepath.Join(dir, thread.Name(), "io"), "rchar:")
		if err != nil {
			return 0, err
		}
		total += n
	}
	return total, nil
}

func procField(path, name string) (int64, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(data)) {
		if fields := strings.Fields(line); len(fields) > 1 && fields[0] == name {
			return strconv.ParseInt(fields[1], 10, 64)
		}
	}
	return 0, fmt.Errorf("%s has no %s", path, name)
}

// diskUsage counts the bytes of the blocks under dir, as du does.
func diskUsage(dir string) (total int64, err error) {
	seen := map[uint64]bool{}
	err = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		var stat syscall.Stat_t
		if err == nil {
			err = syscall.Lstat(path, &stat)
		}
		if errors.Is(err, fs.ErrNotExist) && path != dir {
			return nil // a temporary file
		}
		if err == nil && !seen[stat.Ino] {
			seen[stat.Ino] = true
			total += stat.Blocks * 512
		}
		return err
	})
	return total, err
}
