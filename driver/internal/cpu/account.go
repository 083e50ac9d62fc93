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

// interval is what a sandbox and its node did between two readings.
type interval struct {
	length time.Duration
	// ran and waited are sums over the sandbox's threads.
	ran, waited time.Duration
	// busiest is the longest that any one thread ran.
	busiest time.Duration
	// longest is the longest that any one thread ran and waited.
	longest time.Duration
	// runnableEnds is at how many of the two readings a thread wanted the CPU.
	runnableEnds int
	// idle is the CPU time that nothing on the node used.
	idle time.Duration
}

// wanted returns the CPU time that the sandbox would have used, with so many cores to itself.
func (i interval) wanted(cores int) time.Duration {
	return min(i.ran+i.waited, time.Duration(cores)*i.length)
}

// withheld returns by how much other work set the sandbox back, against having so many cores to itself.
//
// The sums do not tell threads that waited one after another, for others, from a burst of threads that waited for each
// other and then slept. The readings do: they come at moments that the guest cannot foresee, and mostly find the second
// kind asleep. So the estimate stands only if they found the sandbox runnable at so many ends.
func (i interval) withheld(cores, ends int) time.Duration {
	if i.runnableEnds >= ends {
		return i.estimate(cores)
	}
	// This much of one thread's wait was certainly not for the sandbox's own threads.
	certain := max(0, i.longest-i.ran)
	return min(i.estimate(cores), certain)
}

// estimate gives nothing to a sandbox that got all its cores, or that left some idle.
func (i interval) estimate(cores int) time.Duration {
	wanted := i.wanted(cores)
	short := wanted - i.ran - i.idle
	if short <= 0 {
		return 0
	}
	// Several threads at once make up for a shortfall in less time than one.
	threads := max(1, float64(wanted)/float64(i.length))
	withheld := time.Duration(float64(short) / threads)
	// A runtime's helper threads wait long for short turns, and so look like parallel work. But no number of cores
	// would have made the busiest thread faster.
	return min(withheld, max(0, i.length-i.busiest))
}
