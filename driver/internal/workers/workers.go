// Package workers runs the background goroutines of a node, so that the node can stop them all and wait for them.
package workers

import (
	"context"
	"sync"
)

// Group is safe for concurrent use.
type Group struct {
	// Ctx is cancelled by Stop.
	Ctx context.Context

	// mu orders Go against Stop, so that no goroutine starts once Wait may have been called.
	mu      sync.Mutex
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// New returns a Group that runs until Stop.
func New() *Group {
	ctx, cancel := context.WithCancel(context.Background())
	return &Group{Ctx: ctx, cancel: cancel}
}

// Go runs f in a goroutine, unless the group has been stopped. It reports whether f runs.
func (g *Group) Go(f func()) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.Ctx.Err() != nil {
		return false
	}
	g.running.Go(f)
	return true
}

// Stop cancels Ctx.
func (g *Group) Stop() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.cancel()
}

// Wait returns once every goroutine has. The caller must have called Stop.
func (g *Group) Wait() { g.running.Wait() }
