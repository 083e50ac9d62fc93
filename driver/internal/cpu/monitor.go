// Package cpu keeps one episode's reward from depending on its neighbours' use of the CPU. It measures the time
// that the node withholds from each sandbox, so that no time limit counts it, and it gives grading the CPU first.
package cpu

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	// period is how often, on average, the node's idle time is read, and each sandbox whose own clock matters.
	period = 250 * time.Millisecond
	// longPeriod is how often any other sandbox that is awake is read.
	longPeriod = time.Second
	// idleShare is the idle part of the node above which no sandbox is read, since none has to wait for others.
	idleShare = 0.25
	// smoothing is the time over which the node's saturation is averaged.
	smoothing = 5 * time.Second
)

// Monitor watches the sandboxes of one node. It is safe for concurrent use.
type Monitor struct {
	cores    int
	idleTime func() (time.Duration, error)
	grading  *gradingQueue
	// withheld is the sum over all sandboxes, in nanoseconds.
	withheld  atomic.Int64
	saturated atomic.Bool

	mu       sync.Mutex
	accounts map[*Account]struct{}
	// idleCores is the mean over the last period.
	idleCores float64
}

// NewMonitor returns a monitor of the cores that this process may run on. It measures nothing until Run.
func NewMonitor() (*Monitor, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, fmt.Errorf("reading the node's CPU time: %w", err)
	}
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, fmt.Errorf("finding the node's cores: %w", err)
	}
	return newMonitor(runtime.NumCPU(), func() (time.Duration, error) {
		stat, err := proc.Stat()
		var seconds float64
		for core, times := range stat.CPU {
			if allowed.IsSet(int(core)) {
				seconds += times.Idle + times.Iowait
			}
		}
		return time.Duration(seconds * float64(time.Second)), err
	}), nil
}

func newMonitor(cores int, idleTime func() (time.Duration, error)) *Monitor {
	return &Monitor{cores: cores, idleTime: idleTime, grading: &gradingQueue{cores: cores}, accounts: map[*Account]struct{}{}}
}

// Run measures until ctx is done. It calls changed whenever Saturated has a new answer.
func (m *Monitor) Run(ctx context.Context, changed func()) {
	last := m.read()
	var waiting float64 // the mean number of sandboxes that the node holds up
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(period/2 + rand.N(period)): // a guest must not learn when it is read
		}
		now := m.read()
		length := now.at.Sub(last.at)
		m.sample(float64(max(0, now.idle-last.idle)) / float64(length))
		m.grading.admit()

		latest := float64(now.withheld-last.withheld) / float64(length)
		waiting += (latest - waiting) * min(1, float64(length)/float64(smoothing))
		if m.noteWaiting(waiting) {
			changed()
		}
		last = now
	}
}

// reading has the node's counters at one moment.
type reading struct {
	at             time.Time
	idle, withheld time.Duration
}

func (m *Monitor) read() reading {
	idle, _ := m.idleTime() // without it the node counts as busy, and the sandboxes' own waits decide
	return reading{at: time.Now(), idle: idle, withheld: m.Withheld()}
}

func (m *Monitor) sample(idleCores float64) {
	m.mu.Lock()
	m.idleCores = idleCores
	accounts := slices.Collect(maps.Keys(m.accounts))
	m.mu.Unlock()
	for _, a := range accounts {
		a.sample(longPeriod)
	}
}

// idle returns how many cores had nothing to do lately, and whether those are so few that sandboxes may wait.
func (m *Monitor) idle() (cores float64, busy bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.idleCores, m.idleCores < idleShare*float64(m.cores)
}

// noteWaiting reports whether the saturation has changed. It ends at half the level where it begins, so that it does not flap.
func (m *Monitor) noteWaiting(sandboxes float64) (changed bool) {
	level := float64(m.cores)
	if m.Saturated() {
		level /= 2
	}
	saturated := sandboxes >= level
	return m.saturated.Swap(saturated) != saturated
}

// Saturated reports whether, over the last seconds, the node has held up as many sandboxes as it has cores.
func (m *Monitor) Saturated() bool { return m.saturated.Load() }

// Withheld returns the time that the node has withheld from all its sandboxes together.
func (m *Monitor) Withheld() time.Duration { return time.Duration(m.withheld.Load()) }

// GradersWaiting counts the sandboxes whose grading waits for a core.
func (m *Monitor) GradersWaiting() int { return m.grading.waitingCount() }
