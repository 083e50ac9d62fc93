package e2e_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func pluginPID(t *testing.T, c *cluster) int {
	t.Helper()
	pid, err := c.Nodes[0].PluginPID()
	require.NoError(t, err)
	return pid
}

// procStatus returns the first word of a field of /proc/PID/status, or "" if the process has gone.
func procStatus(pid int, field string) string {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, found := strings.Cut(string(status), "\n"+field+":")
	if !found {
		return ""
	}
	return strings.Fields(rest)[0]
}

func residentMiB(t *testing.T, pid int) int {
	t.Helper()
	kib, err := strconv.Atoi(procStatus(pid, "VmRSS"))
	require.NoError(t, err)
	return kib >> 10
}

// sentries maps the id of each sandbox on the cluster's first node to its gVisor kernel's process.
func sentries(c *cluster) map[string]int {
	found := map[string]int{}
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		cmdline, _ := os.ReadFile(path)
		args := strings.Split(strings.TrimRight(string(cmdline), "\x00"), "\x00")
		if args[0] == "paddock-sentry" && strings.Contains(string(cmdline), c.Nodes[0].StateDir) {
			found[filepath.Base(args[len(args)-1])], _ = strconv.Atoi(filepath.Base(filepath.Dir(path)))
		}
	}
	return found
}

// running counts the sandboxes on the cluster's first node that use the CPU within a third of a second.
func running(c *cluster) (count int) {
	used := func(pid int) time.Duration {
		var now unix.Timespec
		_ = unix.ClockGettime(int32(^pid<<3|2), &now) // the process's CPU clock; one that has gone reads 0
		return time.Duration(now.Nano())
	}
	before := map[int]time.Duration{}
	for _, pid := range sentries(c) {
		before[pid] = used(pid)
	}
	time.Sleep(time.Second / 3)
	for pid, then := range before {
		if used(pid) > then {
			count++
		}
	}
	return count
}
