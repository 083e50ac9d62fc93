package soak

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/clock"
)

// settledAfter is how many episodes a run needs for its second quarter to be past warming up.
const settledAfter = 2000

// Memory compares a process's own resident memory, in MiB, in two parts of a run.
type Memory struct {
	Name string
	// Early is the floor of the second quarter, and Late that of the last: the level that a tenth of its
	// samples are under. A leak raises that, and the buffers of a drain, which are given back, do not.
	Early, Late, Peak float64
}

// Summarize takes samples that are evenly spread over a run.
func Summarize(name string, samples []float64) Memory {
	floor := func(part []float64) float64 { return slices.Sorted(slices.Values(part))[len(part)/10] }
	n := len(samples)
	return Memory{Name: name, Early: floor(samples[n/4 : n/2+1]), Late: floor(samples[3*n/4:]), Peak: slices.Max(samples)}
}

// Flat leaves room for the garbage collector's moods. In 10,000 episodes it finds a leak of 2 KiB in each.
func (m Memory) Flat(episodes int) bool {
	if episodes < settledAfter {
		return m.Late <= m.Early+128
	}
	return m.Late <= m.Early+max(4, m.Early/5)
}

// watchMemory samples the allocator and the driver that are never killed, until ctx is done.
func (r *run) watchMemory(ctx context.Context) error {
	driver, err := r.cluster.Nodes[0].PluginPID()
	if err != nil {
		return err
	}
	names, pids := []string{"allocator", "driver"}, []int{r.allocators[0].PID(), driver}
	samples := make([][]float64, len(pids))
	for more := true; more; more = clock.Sleep(ctx, time.Second) == nil {
		for i, pid := range pids {
			size, err := residentMiB(pid)
			if err != nil {
				return fmt.Errorf("the %s that was to live through the run has died: %w", names[i], err)
			}
			samples[i] = append(samples[i], size)
		}
		if n := len(samples[0]); n%60 == 0 {
			r.journal.say("The allocator has %.0f MiB and the driver %.0f MiB", samples[0][n-1], samples[1][n-1])
		}
	}
	for i, name := range names {
		m := Summarize(name, samples[i])
		r.journal.note(func(report *Report) { report.Memory = append(report.Memory, m) })
		if !m.Flat(r.journal.episodes()) {
			r.journal.fail("the %s grew from %.1f to %.1f MiB", name, m.Early, m.Late)
		}
	}
	return nil
}

// residentMiB leaves out the pages of files, which come and go with the host's page cache.
func residentMiB(pid int) (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return 0, err
	}
	var kib float64
	_, rest, _ := strings.Cut(string(status), "\nRssAnon:")
	_, err = fmt.Sscan(rest, &kib)
	return kib / 1024, err
}
