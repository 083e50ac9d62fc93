package rollout

import (
	"context"
	"sync"
	"time"
)

// forkLimit bounds the episodes that run at once in a pool in which some are graded in forks. Such an
// episode waits for a second slot while it holds its first, so the run would deadlock if its episodes held every slot.
type forkLimit struct {
	// taken has an element for each episode that runs, and for each time that the limit was lowered.
	taken chan struct{}

	mu   sync.Mutex
	left int
	// forks counts the run's live forks in the pool. lastFork is when one was last released.
	forks    int
	lastFork time.Time
}

func newForkLimit(n int) *forkLimit { return &forkLimit{taken: make(chan struct{}, n), left: n} }

func (s *forkLimit) take(ctx context.Context) error {
	select {
	case s.taken <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// leave ends an episode. With shrink it lowers the limit by one, though never below one, and reports whether it did.
func (s *forkLimit) leave(shrink bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if shrink && s.left > 1 {
		s.left--
		return true
	}
	<-s.taken
	return false
}

// noteFork counts a fork until released is called.
func (s *forkLimit) noteFork() (released func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forks++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.forks--
		s.lastFork = time.Now()
	}
}

// progressing reports whether a fork of this run has had a slot within d, in which case a slot will come free again.
func (s *forkLimit) progressing(d time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.forks > 0 || time.Since(s.lastFork) < d
}
