package driver

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/runtimes"
)

// retireEvery is how often a node that has earlier builds of a runtime looks for their last use.
const retireEvery = 5 * time.Minute

// Runtimes says what the node can run sandboxes with, and why not with the rest of what it is
// configured for. It waits, as long as ctx lets it, for each runtime's first check.
// changed is closed once the answer is out of date.
func (n *Node) Runtimes(ctx context.Context) (all []runtimes.Status, changed <-chan struct{}) {
	select {
	case <-n.runtimes.Checked():
	case <-ctx.Done():
	}
	return n.runtimes.Statuses()
}

// requireRuntime refuses a task whose runtime the node lacks. No other runtime ever stands in for it.
func (n *Node) requireRuntime(ctx context.Context, name string) error {
	if n.canRun(name) {
		return nil
	}
	n.Runtimes(ctx)
	_, err := n.runtimes.Get(name, "")
	if err != nil && !errors.Is(err, runtimes.ErrAbsent) {
		return fmt.Errorf("%w: %w", ErrRetry, err)
	}
	return err
}

func (n *Node) canRun(name string) bool {
	_, err := n.runtimes.Get(name, "")
	return err == nil
}

// followRuntimes offers the slots and builds of a runtime that opens late.
func (n *Node) followRuntimes() {
	for {
		_, changed := n.runtimes.Statuses()
		n.offerChanged()
		select {
		case <-n.ctx.Done():
			return
		case <-changed:
		}
	}
}

// retireBuilds removes each earlier build once no sandbox and no snapshot in the cluster needs it.
func (n *Node) retireBuilds() {
	for {
		_, changed := n.runtimes.Statuses()
		var again <-chan time.Time
		if n.runtimes.HasEarlier() {
			needed, err := n.neededBuilds()
			if err == nil {
				err = n.runtimes.Retire(needed)
			}
			if err != nil && n.ctx.Err() == nil {
				n.log.Warn("earlier builds of the runtimes are kept for now", "error", err)
			}
			again = time.After(retireEvery)
		}
		select {
		case <-n.ctx.Done():
			return
		case <-changed:
		case <-again:
		}
	}
}

func (n *Node) neededBuilds() (map[string]bool, error) {
	// Leases first: one that is paused after this has its snapshot in the list below.
	needed := map[string]bool{}
	for _, l := range n.liveLeases() {
		if b := l.Instance(); b != nil {
			needed[b.Origin.Build] = true
		}
	}
	for record, err := range n.ledger.Snapshots.List(n.ctx, "") {
		if err != nil {
			return nil, err
		}
		needed[record.Snapshot.Needs.Build] = true
	}
	return needed, nil
}

// RuntimeStatus says whether the node can run sandboxes with one runtime.
type RuntimeStatus = runtimes.Status

// RuntimeQEMU is the name of the runtime for microVMs.
const RuntimeQEMU = runtimes.QEMU
