package cgroup

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/procstat"
)

// waits adds up how long a group's threads have waited for a CPU. Cgroup v1 has no such counter, and the
// pressure of v2 is an average over CPUs that falls short by a third. The scheduler's figures for each
// thread are exact on both, and need no sysctl.
type waits struct {
	mu      sync.Mutex
	threads map[string]thread
	readAt  time.Time
	// sum has all of the Demand but Ran, which the group counts itself.
	sum sandbox.Demand
}

// thread is one reading of a thread.
type thread struct {
	ran, waited time.Duration
	runnable    bool
}

// Demand reads two small files for each of the group's threads. What a thread waited after the last
// reading before its exit is lost.
func (g *Group) Demand() (sandbox.Demand, error) {
	g.waits.mu.Lock()
	defer g.waits.mu.Unlock()
	cpu, err := g.readCPU()
	if err != nil {
		return sandbox.Demand{}, err
	}
	ids, err := read(g.threadsFile())
	if err != nil {
		return sandbox.Demand{}, err
	}
	threads := map[string]thread{}
	for id := range strings.FieldsSeq(ids) {
		if t, err := readThread(id); err == nil { // or else it has just exited
			threads[id] = t
		}
	}
	g.waits.add(threads, time.Now())
	g.waits.sum.Ran = cpu.User + cpu.System
	return g.waits.sum, nil
}

func (g *Group) threadsFile() string {
	if g.Unified != "" {
		return filepath.Join(g.Unified, "cgroup.threads")
	}
	return filepath.Join(g.Controllers["cpu"], "tasks")
}

// add takes in a new reading. The kernel books a wait only once it is over, which for a starved thread can be
// seconds later. So a thread that is runnable at two readings counts as waiting for all the time between them
// in which it did not run.
func (w *waits) add(threads map[string]thread, now time.Time) {
	var busiest, longest time.Duration
	w.sum.Runnable = false
	for id, t := range threads {
		before := w.threads[id]
		ran := t.ran - before.ran
		if before.runnable && t.runnable {
			t.waited = max(t.waited, before.waited+now.Sub(w.readAt)-ran)
			threads[id] = t
		}
		waited := max(0, t.waited-before.waited)
		w.sum.Waited += waited
		w.sum.Runnable = w.sum.Runnable || t.runnable
		busiest = max(busiest, ran)
		longest = max(longest, ran+waited)
	}
	w.sum.Busiest += busiest
	w.sum.Longest += longest
	w.threads, w.readAt = threads, now
}

func readThread(id string) (thread, error) {
	dir := "/proc/" + id + "/task/" + id
	schedstat, err := read(dir + "/schedstat")
	if err != nil {
		return thread{}, err
	}
	ranText, rest, _ := strings.Cut(schedstat, " ")
	waitedText, _, _ := strings.Cut(rest, " ")
	ran, ranErr := strconv.ParseInt(ranText, 10, 64)
	waited, waitedErr := strconv.ParseInt(waitedText, 10, 64)
	if ranErr != nil || waitedErr != nil {
		return thread{}, fmt.Errorf("%s/schedstat holds %q", dir, schedstat)
	}
	stat, err := procstat.Read(dir)
	if err != nil {
		return thread{}, err
	}
	return thread{ran: time.Duration(ran), waited: time.Duration(waited), runnable: stat.State == 'R'}, nil
}
