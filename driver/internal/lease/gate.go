package lease

import (
	"context"
	"slices"
	"sync"
)

// gatePhase says which calls into the sandbox a gate admits.
//
//	pending ──► open ──► draining ──► closed        any phase ──► shut
//	             ▲──────────┴───────────┘
//
// Apart from its phase, a gate is frozen while the lease is saved to go on elsewhere.
type gatePhase int

const (
	// gatePending holds calls back until Consul has the lease's grant.
	gatePending gatePhase = iota
	gateOpen
	// gateDraining is the start of a move, which waits for the calls that were under way. New calls are
	// still admitted, since the earlier ones may depend on them.
	gateDraining
	// gateClosed holds new calls back until the move has worked or failed.
	gateClosed
	// gateShut refuses every call: the lease has ended or left the node, or the driver has let go of it.
	gateShut
)

// callKind decides when a call is admitted, and how long a move waits for it.
type callKind int

const (
	// These four use the sandbox. They are admitted while the gate is open or draining, and not frozen.

	// plainCall is lost if a move cuts into it.
	plainCall callKind = iota
	// commandCall goes on after a move, but a move still waits for it.
	commandCall
	// followCall reads the output of a process, which may be a server that never exits. The process loses
	// nothing in a move but its connections, so a move waits only while the sandbox has some.
	followCall
	// watchCall waits for something that may never happen, so no move waits for it.
	watchCall

	// lookupCall only reads what the node has recorded, and is always admitted.
	lookupCall
	// updateCall is a short change of the lease's records that must not overlap a freeze.
	updateCall
	// exclusiveCall replaces or saves the sandbox, or changes its egress list. One is admitted at a time,
	// in the order of arrival.
	exclusiveCall
)

// gate decides when a call may use a lease. Its zero value is pending. It takes no other lock.
type gate struct {
	mu      sync.Mutex
	phase   gatePhase
	frozen  bool
	tickets []*ticket // of the calls that wait or are inside, oldest first
	// connections counts the sandbox's connections to the network.
	connections int
	// drained is closed when the phase goes from draining to closed.
	drained chan struct{}
	// refusal is the error of a shut gate. resultsLost says that it also replaces the results of calls under way.
	refusal     error
	resultsLost bool
	// changed, if anybody waits, is closed at the next change.
	changed chan struct{}
}

// ticket is one call's place at a gate. Its holder must leave, whether or not it was admitted.
type ticket struct {
	gate *gate
	kind callKind
	// These are guarded by the gate's mutex. early says that the call came before the drain began, and
	// finished that there is no result left to wait for.
	inside, early, finished bool
}

// admit waits until a call may begin. The error is that of ctx, or the refusal of a shut gate.
func (g *gate) admit(ctx context.Context, kind callKind) (*ticket, error) {
	t := g.queue(kind)
	if err := t.wait(ctx); err != nil {
		t.leave()
		return nil, err
	}
	return t, nil
}

// queue is the first half of admit. From here on, a drain that begins counts the call as under way.
func (g *gate) queue(kind callKind) *ticket {
	t := &ticket{gate: g, kind: kind}
	g.change(func() { g.tickets = append(g.tickets, t) })
	return t
}

// wait is the second half of admit.
func (t *ticket) wait(ctx context.Context) error {
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	err := g.awaitLocked(ctx, func() bool { return g.admitsLocked(t) })
	t.inside = err == nil
	return err
}

func (g *gate) admitsLocked(t *ticket) bool {
	switch t.kind {
	case lookupCall:
		return true
	case updateCall:
		return !g.frozen
	case exclusiveCall:
		return t == g.tickets[slices.IndexFunc(g.tickets, func(other *ticket) bool { return other.kind == exclusiveCall })]
	default:
		return !g.frozen && (g.phase == gateOpen || g.phase == gateDraining)
	}
}

// finish tells a drain that the call has its result. It must come before the caller learns that result,
// or the caller's next call could slip in before the gate closes.
func (t *ticket) finish() { t.gate.change(func() { t.finished = true }) }

// leave ends the call, and any freeze that it began.
func (t *ticket) leave() {
	g := t.gate
	g.change(func() {
		if t.kind == exclusiveCall && t.inside {
			g.frozen = false
		}
		t.inside = false
		g.tickets = slices.DeleteFunc(g.tickets, func(other *ticket) bool { return other == t })
	})
}

// freeze holds back new calls, and the results of those under way, until t leaves. What the sandbox does
// after its last snapshot must not reach a caller, since the lease will go on without it.
// t is an exclusive call that was admitted. The caller holds no lock, since updates are waited for.
func (t *ticket) freeze() {
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	g.frozen = true
	_ = g.awaitLocked(context.Background(), func() bool { return !g.insideLocked(updateCall) }) // a shut gate needs no freeze
}

// awaitResult waits out a freeze, and returns an error if the lease left without the result that the caller has.
// It takes no context, because a call that has had its effect must record that even if its caller has gone.
func (g *gate) awaitResult() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.awaitLocked(context.Background(), func() bool { return !g.frozen }); g.resultsLost {
		return err
	}
	return nil
}

// open ends the pending phase, or a move that has failed.
func (g *gate) open() {
	g.change(func() {
		if g.phase != gateShut {
			g.phase = gateOpen
		}
	})
}

// drain begins a move, once the gate is open. The gate closes, and so does the channel, in the same instant
// in which the last call that the move waits for ends.
func (g *gate) drain(ctx context.Context) (<-chan struct{}, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.awaitLocked(ctx, func() bool { return g.phase == gateOpen }); err != nil {
		return nil, err
	}
	g.phase, g.drained = gateDraining, make(chan struct{})
	for _, t := range g.tickets {
		t.early = true
	}
	g.changedLocked()
	return g.drained, nil
}

// endDrain closes a draining gate without waiting any longer.
func (g *gate) endDrain() {
	g.change(func() {
		for _, t := range g.tickets {
			t.early = false
		}
	})
}

// awaitIdle waits until no plain call and no command is inside, or until ctx ends or the gate is shut.
func (g *gate) awaitIdle(ctx context.Context) {
	g.mu.Lock()
	defer g.mu.Unlock()
	_ = g.awaitLocked(ctx, func() bool { return !g.insideLocked(plainCall) && !g.insideLocked(commandCall) })
}

// countConnection counts a connection of the sandbox until done is called.
func (g *gate) countConnection() (done func()) {
	g.change(func() { g.connections++ })
	return func() { g.change(func() { g.connections-- }) }
}

// sandboxDied keeps a drain from waiting for the calls that are inside, since they can have no result.
func (g *gate) sandboxDied() {
	g.change(func() {
		for _, t := range g.tickets {
			t.finished = t.finished || t.inside
		}
	})
}

// shut refuses all calls from now on. Only the first refusal counts.
func (g *gate) shut(refusal error, resultsLost bool) {
	g.change(func() {
		if g.phase != gateShut {
			g.phase, g.refusal, g.resultsLost = gateShut, refusal, resultsLost
		}
	})
}

// err returns the refusal of a shut gate, or nil.
func (g *gate) err() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.refusal
}

func (g *gate) insideLocked(kind callKind) bool {
	return slices.ContainsFunc(g.tickets, func(t *ticket) bool { return t.inside && t.kind == kind })
}

func (g *gate) change(f func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	f()
	g.changedLocked()
}

// changedLocked closes a draining gate that has no call left to wait for, and wakes all who wait.
func (g *gate) changedLocked() {
	awaited := func(t *ticket) bool {
		return t.early && !t.finished && (t.kind == plainCall || t.kind == commandCall || t.kind == followCall && g.connections > 0)
	}
	if g.phase == gateDraining && !slices.ContainsFunc(g.tickets, awaited) {
		g.phase = gateClosed
		close(g.drained)
	}
	if g.changed != nil {
		close(g.changed)
		g.changed = nil
	}
}

// awaitLocked waits until ready is true, and lets go of the mutex meanwhile. ctx matters only if it has to wait.
func (g *gate) awaitLocked(ctx context.Context, ready func() bool) error {
	for g.phase != gateShut && !ready() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if g.changed == nil {
			g.changed = make(chan struct{})
		}
		changed := g.changed
		g.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		g.mu.Lock()
	}
	return g.refusal
}
