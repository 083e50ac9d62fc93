package soak

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// canary is a lease that is held through the faults, with a file and a process in it.
type canary struct {
	id, word string
	// lost says that its end has been accounted for.
	lost bool
}

// canaries holds a canary on each node. Only the goroutine that runs the rounds adds and removes them.
type canaries struct {
	client  *api.Client
	journal *journal
	byNode  map[string]*canary
}

// renew checks each canary, and sees to it that every node has one.
func (c *canaries) renew(ctx context.Context) (err error) {
	var surplus []string
	defer func() {
		for _, id := range surplus {
			err = errors.Join(err, c.client.Release(ctx, id))
		}
	}()
	for node, one := range c.byNode {
		c.check(ctx, one)
		if !one.lost {
			lease, err := c.client.Lease(ctx, one.id)
			if err != nil {
				return err
			}
			if lease.Node == node {
				continue
			}
			c.journal.note(func(report *Report) { report.MovedCanaries++ })
			surplus = append(surplus, one.id)
		}
		delete(c.byNode, node)
	}
	// A lease cannot ask for a node. Holding on to those that land elsewhere leaves the next no choice.
	for len(c.byNode) < nodes {
		lease, err := c.client.CreateLease(ctx, api.LeaseRequest{TTLSeconds: api.Seconds(time.Hour), WaitSeconds: api.Seconds(waitLimit)})
		if err != nil {
			return fmt.Errorf("lease a canary: %w", err)
		}
		if c.byNode[lease.Node] != nil {
			surplus = append(surplus, lease.ID)
			continue
		}
		one := &canary{id: lease.ID, word: rand.Text()}
		if err := c.sh(ctx, one.id, "echo "+one.word+" >/word; sleep infinity >/dev/null 2>&1 & echo $! >/pid"); err != nil {
			return fmt.Errorf("start a canary: %w", err)
		}
		c.byNode[lease.Node] = one
	}
	return nil
}

func (c *canaries) check(ctx context.Context, one *canary) {
	if one.lost {
		return
	}
	err := c.sh(ctx, one.id, `[ "$(</word)" = `+one.word+` ] && [ "$(</proc/$(</pid)/comm)" = sleep ]`)
	if err != nil && ctx.Err() == nil {
		one.lost = true
		c.journal.fail("the canary %s did not survive: %v", one.id, err)
		_ = c.client.Release(ctx, one.id) // the check for leftovers would tell
	}
}

func (c *canaries) release(ctx context.Context) error {
	for _, one := range c.byNode {
		if err := c.client.Release(ctx, one.id); err != nil {
			return err
		}
	}
	return nil
}

func (c *canaries) sh(ctx context.Context, lease, command string) error {
	req := api.ExecRequest{Program: api.Program{Command: command}}
	result, err := c.client.Exec(ctx, lease, req)
	// A lease that was moved waits for a slot among the episodes.
	for deadline := time.Now().Add(waitLimit); api.CodeOf(err) == api.CodeNoCapacity && time.Now().Before(deadline); {
		result, err = c.client.Exec(ctx, lease, req)
	}
	if err == nil && (result.ExitCode == nil || *result.ExitCode != 0) {
		err = fmt.Errorf("%s failed: %s", command, result.Stderr)
	}
	return err
}
