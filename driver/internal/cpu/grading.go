package cpu

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/sandbox"
)

// A verifier's own timers cannot be stretched as the platform's are, so it must not wait for the CPU at all:
//
//   - It runs at the highest weight, ahead of every sandbox that is not grading.
//   - It starts only when the other verifiers leave it a core.
//   - If it is starved all the same, its result says so.
const (
	// shareAfter is the wait after which a verifier starts beside others that use several cores each. All still get one.
	shareAfter = 30 * time.Second
	// A verifier is starved once it has lacked a core for starvedFor within starvedWithin. It then ran at about half speed.
	starvedFor    = 900 * time.Millisecond
	starvedWithin = 2 * time.Second
)

// Grade waits for a core, and gives the sandbox the CPU first until done is called, which returns it to weight and reports
// whether it was starved nevertheless. With running set the command has begun under an earlier driver, and does not wait.
func (a *Account) Grade(ctx context.Context, weight int, running bool) (done func() (starved bool), err error) {
	a.mu.Lock()
	running = running || a.grader != nil // a verifier may consist of several commands at once
	a.mu.Unlock()
	ticket, err := a.monitor.grading.take(ctx, running)
	if err != nil {
		return nil, err
	}
	a.sample(freshFor) // what came before is not the verifier's
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.grader == nil {
		a.grader = &grader{ticket: ticket}
		_ = a.guest.SetWeight(sandbox.MaxWeight) // it fails only for a sandbox that has died, which the command finds
	} else {
		ticket.leave()
	}
	a.grader.commands++
	began := time.Now()
	return func() bool { return a.endGrading(began, weight) }, nil
}

func (a *Account) endGrading(began time.Time, weight int) (starved bool) {
	a.sample(freshFor)
	a.mu.Lock()
	defer a.mu.Unlock()
	g := a.grader
	g.commands--
	if g.commands == 0 {
		a.grader = nil
		_ = a.guest.SetWeight(weight) // likewise
		g.ticket.leave()
	}
	return g.starvedAt.After(began)
}

// grader is a sandbox while it grades. It is guarded by the account's mutex.
type grader struct {
	ticket   *ticket
	commands int
	// shortfalls has the latest intervals in which the sandbox lacked even one core, oldest first.
	shortfalls []shortfall
	starvedAt  time.Time
}

type shortfall struct {
	ended  time.Time
	length time.Duration
}

// observe measures starvation against one core, and on the stricter evidence, so that a verifier cannot bring it about by
// starting more threads.
func (g *grader) observe(i interval, cores int, now time.Time) {
	if i.length >= period/2 { // a shorter interval says little about what it needs
		g.ticket.setDemand(float64(i.wanted(cores)) / float64(i.length))
	}
	g.shortfalls = slices.DeleteFunc(g.shortfalls, func(l shortfall) bool { return now.Sub(l.ended) >= starvedWithin })
	if length := i.withheld(1, 2); length > 0 {
		g.shortfalls = append(g.shortfalls, shortfall{ended: now, length: length})
	}
	var sum time.Duration
	for _, l := range g.shortfalls {
		sum += l.length
	}
	if sum >= starvedFor {
		g.starvedAt = now
	}
}

// gradingQueue lets as many verifiers run as the cores can serve, in the order of their arrival.
// One that sleeps or waits for the network leaves its core to the next.
type gradingQueue struct {
	cores int

	mu               sync.Mutex
	waiting, running []*ticket
}

// ticket is one sandbox's place in the queue.
type ticket struct {
	queue    *gradingQueue
	arrived  time.Time
	admitted chan struct{}
	// demand is how many cores it has wanted lately. It is guarded by the queue's mutex.
	demand float64
}

func (q *gradingQueue) take(ctx context.Context, atOnce bool) (*ticket, error) {
	s := &ticket{queue: q, arrived: time.Now(), admitted: make(chan struct{}), demand: 1}
	q.mu.Lock()
	if atOnce {
		q.startLocked(s)
	} else {
		q.waiting = append(q.waiting, s)
	}
	q.mu.Unlock()
	q.admit()
	select {
	case <-s.admitted:
		return s, nil
	case <-ctx.Done():
		s.leave()
		return nil, context.Cause(ctx)
	}
}

func (q *gradingQueue) admit() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.waiting) > 0 && q.hasCoreLocked(q.waiting[0]) {
		q.startLocked(q.waiting[0])
		q.waiting = q.waiting[1:]
	}
}

func (q *gradingQueue) startLocked(s *ticket) {
	q.running = append(q.running, s)
	close(s.admitted)
}

// hasCoreLocked lets half a core pass for a whole one, since a runtime's own threads add to what one guest thread wants.
func (q *gradingQueue) hasCoreLocked(next *ticket) bool {
	each := float64(q.cores)
	if time.Since(next.arrived) >= shareAfter {
		each = 1
	}
	free := float64(q.cores)
	for _, s := range q.running {
		free -= min(s.demand, each)
	}
	return free >= 0.5
}

func (q *gradingQueue) waitingCount() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.waiting)
}

func (s *ticket) setDemand(cores float64) {
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	s.demand = cores
}

func (s *ticket) leave() {
	q := s.queue
	q.mu.Lock()
	q.waiting = slices.DeleteFunc(q.waiting, func(other *ticket) bool { return other == s })
	q.running = slices.DeleteFunc(q.running, func(other *ticket) bool { return other == s })
	q.mu.Unlock()
	q.admit()
}
