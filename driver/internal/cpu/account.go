package cpu

import (
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// freshFor is how long a reading of a sandbox is good for. It keeps a run of quick commands from paying for one each.
const freshFor = 20 * time.Millisecond

// Activity says how closely a sandbox needs to be watched.
type Activity int

// The activities.
const (
	// Stopped is a sandbox that sleeps, or that the node has frozen.
	Stopped Activity = iota
	// Awake is one whose time limits, if any, the node keeps itself.
	Awake
	// Timed is one whose agent keeps a time limit, and so must soon hear of what was withheld.
	Timed
)

// Guest is the sandbox of an Account.
type Guest interface {
	Activity() Activity
	Demand() (sandbox.Demand, error)
	SetWeight(weight int) error
	// Credit is told of each stretch of time that was withheld. It must not block.
	Credit(time.Duration)
}

// Account is one sandbox's share of the CPU. It is safe for concurrent use.
type Account struct {
	monitor *Monitor
	guest   Guest
	// cores is the most that the sandbox could use on an empty node.
	cores int

	mu sync.Mutex
	// last is the latest reading, and from is the start of the interval that the next one ends.
	last sandbox.Demand
	from time.Time
	// skipped says that last is older than from, since nothing could be withheld in between.
	skipped  bool
	withheld time.Duration
	// grader is set while a grading command has the CPU first.
	grader *grader
}

// Open starts to watch a sandbox, until the account is closed.
func (m *Monitor) Open(guest Guest, vcpus int) *Account {
	a := &Account{monitor: m, guest: guest, cores: min(max(vcpus, 1), m.cores), from: time.Now()}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.accounts[a] = struct{}{}
	return a
}

// Close is safe to repeat.
func (a *Account) Close() {
	a.monitor.mu.Lock()
	defer a.monitor.mu.Unlock()
	delete(a.monitor.accounts, a)
}

// Withheld returns for how long other work on the node has kept the sandbox from the CPU.
func (a *Account) Withheld() time.Duration {
	a.sample(freshFor)
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.withheld
}

// sample ends the present interval, unless it began with a reading less than maxAge ago.
func (a *Account) sample(maxAge time.Duration) {
	activity := a.guest.Activity()
	idleCores, busy := a.monitor.idle()
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	length := now.Sub(a.from)
	if activity == Stopped || !busy && a.grader == nil {
		a.from, a.skipped = now, true
		return
	}
	if a.skipped || activity == Timed || a.grader != nil {
		maxAge = freshFor
	}
	if length < maxAge {
		return
	}
	demand, err := a.guest.Demand()
	if err != nil { // the sandbox has died
		return
	}
	i := interval{
		length:  length,
		ran:     demand.Ran - a.last.Ran,
		waited:  demand.Waited - a.last.Waited,
		busiest: demand.Busiest - a.last.Busiest,
		longest: demand.Longest - a.last.Longest,
		idle:    time.Duration(idleCores * float64(length)),
	}
	if a.last.Runnable && !a.skipped {
		i.runnableEnds++
	}
	if demand.Runnable {
		i.runnableEnds++
	}
	a.last, a.from, a.skipped = demand, now, false
	if a.grader != nil {
		a.grader.observe(i, a.cores, now)
	}
	if withheld := i.withheld(a.cores, 1); withheld > 0 {
		a.withheld += withheld
		a.monitor.withheld.Add(int64(withheld))
		a.guest.Credit(withheld)
	}
}
