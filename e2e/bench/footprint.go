package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/clock"
)

// footprint is what the benchmark's descendants take of the machine.
type footprint struct {
	// processMiB is their PSS. hostMiB is all the machine's memory that no file backs, the kernel's own too.
	processMiB, hostMiB float64
	// percent is of one core.
	percent float64
}

// takeFootprint watches the CPU for a while, and then counts memory. No process may end meanwhile.
func takeFootprint(ctx context.Context, watch time.Duration) (f footprint, err error) {
	pids := descendants(os.Getpid())
	before, err := cpuTimes(pids)
	if err != nil {
		return f, err
	}
	began := time.Now()
	if err := clock.Sleep(ctx, watch); err != nil {
		return f, err
	}
	after, err := cpuTimes(pids)
	if err != nil {
		return f, err
	}
	elapsed := time.Since(began)
	for i, pid := range pids {
		f.percent += 100 * (after[i] - before[i]).Seconds() / elapsed.Seconds()
		// A bare sandbox's `runsc run` only waits for it, and would have gone with --detach.
		if argv, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); !strings.Contains(string(argv), "\x00run\x00") {
			kib, _ := procField(fmt.Sprintf("/proc/%d/smaps_rollup", pid), "Pss:") // a zombie has none
			f.processMiB += float64(kib) / 1024
		}
	}
	for _, field := range []string{"AnonPages:", "Shmem:", "PageTables:", "KernelStack:", "SUnreclaim:", "Percpu:"} {
		kib, err := procField("/proc/meminfo", field)
		if err != nil {
			return f, err
		}
		f.hostMiB += float64(kib) / 1024
	}
	return f, nil
}

// each divides the growth since before by count.
func (f footprint) each(before footprint, count int) footprint {
	n := float64(count)
	return footprint{(f.processMiB - before.processMiB) / n, (f.hostMiB - before.hostMiB) / n, (f.percent - before.percent) / n}
}

func childrenOf(parent int) (pids []int) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", parent)) // the pattern is well formed
	for _, list := range lists {
		children, _ := os.ReadFile(list) // threads and children come and go
		for child := range strings.FieldsSeq(string(children)) {
			if pid, err := strconv.Atoi(child); err == nil {
				pids = append(pids, pid)
			}
		}
	}
	return pids
}

func descendants(parent int) []int {
	pids := childrenOf(parent)
	for i := 0; i < len(pids); i++ {
		pids = append(pids, childrenOf(pids[i])...)
	}
	return pids
}
