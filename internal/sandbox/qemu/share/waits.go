package share

import (
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/machine/share/wire"
)

// waits has the time at which the host began each request that it has yet to finish.
type waits struct {
	mu    sync.Mutex
	began map[*wire.Request]time.Time
}

func (w *waits) begin(request *wire.Request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.began[request] = time.Now()
}

func (w *waits) end(request *wire.Request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.began, request)
}

// LongestWait returns how long the host's file systems have had the oldest request that is still under way.
func (s *Server) LongestWait() (longest time.Duration) {
	s.waits.mu.Lock()
	defer s.waits.mu.Unlock()
	for _, began := range s.waits.began {
		longest = max(longest, time.Since(began))
	}
	return longest
}
