package meter

import (
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/usage"
)

// Reading is a look at a sandbox. The zero Reading stands for no sandbox.
type Reading struct {
	Sandbox string `json:"sandbox,omitempty"`
	// CPU counts from the sandbox's start, and Slept from when this driver took the sandbox on.
	CPU         time.Duration `json:"cpu,omitempty"`
	Slept       time.Duration `json:"slept,omitempty"`
	MemoryBytes int64         `json:"memory_bytes,omitempty"`
	Asleep      bool          `json:"asleep,omitempty"`
}

// entry is all that is known of a subject. The journal keeps it whole, so its figures and the reading that they go up to cannot part.
type entry struct {
	usage.Subject
	// Batch is what the open batch has, and Total all that the placement has used.
	Batch api.Consumption `json:"batch"`
	Total api.Consumption `json:"total"`
	At    time.Time       `json:"at"`
	Last  Reading         `json:"last"`
	Ended bool            `json:"ended,omitempty"`
}

func keyOf(s usage.Subject) string {
	return s.Tenant + "/" + s.Pool + "/" + s.Lease + "/" + strconv.FormatUint(s.Epoch, 10)
}

// Account is the figures of one placement. It is safe for concurrent use, and a nil one counts nothing. No method waits for a disk.
type Account struct {
	meter *Meter

	// Guarded by the meter's mutex.
	entry
	// held says that a lease on this node has the account, and a later driver may so come across it.
	held bool
	// slots is how many stand unleased, in a pool's account.
	slots int
}

// Begin opens the account of a placement. What its sandbox has used so far is not the lease's. counts says whether it begins a trajectory.
func (m *Meter) Begin(placement usage.Subject, counts bool, r Reading) *Account {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.accounts[keyOf(placement)]
	if a == nil {
		a = m.addLocked(placement)
		if counts {
			a.book(api.Consumption{Leases: 1})
		}
	}
	a.At, a.Last, a.held = m.now(), r, true
	m.noteLocked(a)
	return a
}

// Resume goes on with the account of a placement that an earlier driver had. The time in between counts if the sandbox has outlived it.
func (m *Meter) Resume(placement usage.Subject, r Reading) *Account {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.accounts[keyOf(placement)]
	if a == nil {
		a = m.addLocked(placement)
	}
	if r.Sandbox != "" && r.Sandbox == a.Last.Sandbox {
		gap := r
		gap.Slept = a.Last.Slept
		if a.Last.Asleep {
			gap.Slept += m.now().Sub(a.At)
		}
		a.advance(gap)
	}
	a.At, a.Last, a.held = m.now(), r, true
	m.noteLocked(a)
	return a
}

func (a *Account) book(used api.Consumption) {
	a.Batch.Add(used)
	a.Total.Add(used)
}

// advance books what was used since the last reading. It ignores one of another sandbox, which a swap has overtaken.
func (a *Account) advance(r Reading) {
	if a.Ended || r.Sandbox != a.Last.Sandbox {
		return
	}
	now, last := a.meter.now(), a.Last
	passed := max(now.Sub(a.At), 0)
	slept := min(max(r.Slept-last.Slept, 0), passed)
	if r.Sandbox == "" {
		slept = passed
	}
	// Readings can come out of order, and one of a sandbox that has gone is empty.
	r.CPU, r.Slept = max(r.CPU, last.CPU), max(r.Slept, last.Slept)
	gib := float64(last.MemoryBytes+r.MemoryBytes) / 2 / (1 << 30)
	a.book(api.Consumption{
		SlotSeconds: passed.Seconds(), StandbySeconds: slept.Seconds(), CPUSeconds: (r.CPU - last.CPU).Seconds(),
		MemoryGiBSeconds: gib * passed.Seconds(), StandbyGiBSeconds: gib * slept.Seconds(),
	})
	a.At, a.Last = now, r
}

// change runs f under the meter's mutex, unless the account is nil.
func (a *Account) change(f func(*Meter)) {
	if a != nil {
		a.meter.mu.Lock()
		defer a.meter.mu.Unlock()
		f(a.meter)
	}
}

// Sample brings the figures up to date.
func (a *Account) Sample(r Reading) { a.change(func(*Meter) { a.advance(r) }) }

// Add books what a sandbox that holds no slot has used for the placement.
func (a *Account) Add(used api.Consumption) {
	a.change(func(m *Meter) {
		if !a.Ended {
			a.book(used)
			m.noteLocked(a)
		}
	})
}

// Swap takes the last reading of one sandbox, and the first of the next. With a next one it is a reset.
func (a *Account) Swap(old, next Reading) {
	a.change(func(m *Meter) {
		a.advance(old)
		a.Last = next
		if next.Sandbox != "" {
			a.book(api.Consumption{Resets: 1})
		}
		m.noteLocked(a)
	})
}

// End takes the placement's last reading, and returns all that it has used. It is safe to repeat.
func (a *Account) End(r Reading) (total api.Consumption) {
	a.change(func(m *Meter) {
		a.advance(r)
		a.Ended, m.endedSome, total = true, true, a.Total
		m.noteLocked(a)
	})
	return total
}

// Close says that no driver will ask for the account again, so that it can go with its batch.
func (a *Account) Close() { a.change(func(*Meter) { a.held = false }) }

// Pool names a pool.
type Pool struct{ Tenant, Name string }

// SetUnleased says how many slots of each pool have no lease from now on.
func (m *Meter) SetUnleased(slots map[Pool]int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.advancePoolsLocked()
	for pool, a := range m.pools {
		a.slots, a.held = 0, false
		if slots[pool] == 0 {
			delete(m.pools, pool)
		}
	}
	for pool, count := range slots {
		subject := usage.Subject{Tenant: pool.Tenant, Pool: pool.Name}
		a := m.accounts[keyOf(subject)]
		if a == nil {
			a = m.addLocked(subject)
		}
		m.pools[pool], a.slots, a.held, a.At = a, count, true, m.now()
	}
}

func (m *Meter) advancePoolsLocked() {
	now := m.now()
	for _, a := range m.pools {
		a.book(api.Consumption{UnleasedSeconds: float64(a.slots) * max(now.Sub(a.At), 0).Seconds()})
		a.At = now
	}
}
