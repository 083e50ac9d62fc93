package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/clock"
)

// fault breaks something, waits for outage where it has the choice, and returns once that is mended.
type fault struct {
	kind, victim string
	outage       time.Duration
	do           func(ctx context.Context, outage time.Duration) error
}

// A lane's faults follow each other, and a stage's lanes run side by side.
type (
	lane  []fault
	stage []lane
)

// plan has every fault once, but the drain only if asked. Consul is up while a node is cut off or drained,
// since without it no lease can be declared lost or be paused; and a node has one fault at a time.
func (r *run) plan(random *rand.Rand, drain bool) []stage {
	c := r.cluster
	of := func(kind, victim string, do func(context.Context, time.Duration) error) fault {
		return fault{kind, victim, 2*time.Second + time.Duration(random.IntN(40))*100*time.Millisecond, do}
	}
	// The first node's driver and client are never killed.
	mortal := shuffled(random, c.Nodes[1], c.Nodes[2])
	rest := shuffled(random, c.Nodes[0], mortal[1])
	isolated, filled := rest[0], shuffled(random, rest[1], mortal[0])[0]
	client, drained := c.Nodes[1+random.IntN(nodes-1)], c.Nodes[random.IntN(nodes)]
	servers := lane{of("allocator", r.allocators[1].Name, kill(r.allocators[1])), of("vault", c.Vault.Name, kill(c.Vault))}
	var draining lane
	if f := of("drain", drained.Name, r.drain(drained)); drain {
		draining = lane{f}
	}
	// A new Nomad server gives every node minutes to call, so with one during a cut Nomad never notices that.
	server, noticed := of("server", c.NomadServer.Name, kill(c.NomadServer)), random.IntN(2) == 0
	if noticed {
		draining = append(lane{server}, draining...)
	} else {
		servers = append(servers, server)
	}
	return shuffled(random,
		stage{
			{of("cut", isolated.Name, r.cutOff(isolated, noticed))},
			shuffled(random, of("driver", mortal[0].Name, killDriver(mortal[0])), of("disk", filled.Name, fillDisk(filled))),
			shuffled(random, servers...),
		},
		stage{
			{of("consul", c.Consul.Name, kill(c.Consul))},
			{of("client", client.Name, kill(client.Process))},
		},
		stage{draining},
	)
}

func shuffled[T any](random *rand.Rand, items ...T) []T {
	random.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

// round carries out a plan. After each stage the pool must become whole, and the canaries are checked.
func (r *run) round(ctx context.Context, random *rand.Rand, drain bool) error {
	for _, stage := range r.plan(random, drain) {
		group, groupCtx := errgroup.WithContext(ctx)
		for _, lane := range stage {
			group.Go(func() error { return r.inflict(groupCtx, lane) })
		}
		if err := group.Wait(); err != nil {
			return err
		}
		if err := await(ctx, r.checkWhole); err != nil {
			return fmt.Errorf("after the faults: %w", err)
		}
		if err := errors.Join(r.tendCanaries(ctx), r.readSlotLogs()); err != nil {
			return err
		}
	}
	r.note(func(report *Report) {
		report.Rounds++
		r.say("Round %d is over: %d episodes, %d retries, %d nulls, %d problems",
			report.Rounds, report.Episodes, report.Retries, report.Nulls, len(report.Problems))
	})
	return nil
}

func (r *run) inflict(ctx context.Context, faults lane) error {
	for _, f := range faults {
		// So that the lanes do not all strike at one instant.
		if err := clock.Sleep(ctx, f.outage/4); err != nil {
			return err
		}
		r.say("Fault %s on %s", f.kind, f.victim)
		if err := f.do(ctx, f.outage); err != nil {
			return fmt.Errorf("fault %s on %s: %w", f.kind, f.victim, err)
		}
		r.say("  over: %s", f.kind)
		r.note(func(report *Report) { report.Faults[f.kind]++ })
	}
	return nil
}
