package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/clock"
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

// plan has every fault, but the drain only if asked. Consul is up while a node is cut off or drained,
// since without it no lease can be declared lost or be paused; and a node has one fault at a time, beside a killed stub.
func (r *run) plan(random *rand.Rand, drain bool) []stage {
	c := r.cluster
	of := func(kind, victim string, do func(context.Context, time.Duration) error) fault {
		return fault{kind, victim, 2*time.Second + time.Duration(random.IntN(40))*100*time.Millisecond, do}
	}
	// The first node's driver and client are never killed.
	mortal := shuffled(random, c.Nodes[1], c.Nodes[2])
	rest := shuffled(random, c.Nodes[0], mortal[1])
	isolated, filled := rest[0], shuffled(random, rest[1], mortal[0])[0]
	client, order := c.Nodes[1+random.IntN(nodes-1)], shuffled(random, slices.Clone(c.Nodes)...)
	drained, tightened := order[0], order[1]
	// Few episodes write a large file, so this one lasts longer.
	tight := of("tight-disk", tightened.Name, fillDisk(tightened, tightMB))
	tight.outage *= 3
	stubs := func() lane {
		return lane{of("stub", "a sandbox", r.killStub(random.Uint64())), of("stub", "a sandbox", r.killStub(random.Uint64()))}
	}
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
			shuffled(random, of("driver", mortal[0].Name, killDriver(mortal[0])), of("full-disk", filled.Name, fillDisk(filled, 0))),
			shuffled(random, servers...),
		},
		stage{
			{of("consul", c.Consul.Name, kill(c.Consul))},
			{of("client", client.Name, kill(client.Process))},
			stubs(),
		},
		stage{draining, {tight}, stubs()},
	)
}

func shuffled[T any](random *rand.Rand, items ...T) []T {
	random.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

// rounds carries out plans until enough episodes have begun. The first is carried out whole.
func (r *run) rounds(ctx context.Context) error {
	random := rand.New(rand.NewPCG(r.Seed, faultStream))
	enough := func() bool { return int(r.started.Load()) >= r.Episodes }
	for i := 0; i == 0 || !enough(); i++ {
		for _, stage := range r.plan(random, i%drainEvery == 0) {
			if i > 0 && enough() {
				return nil
			}
			if err := r.runStage(ctx, stage); err != nil {
				return err
			}
		}
		r.journal.note(func(report *Report) { report.Rounds++ })
		r.journal.say("Round %d is over", i+1)
	}
	return nil
}

// runStage returns once the pools are whole again, and the canaries have been checked.
func (r *run) runStage(ctx context.Context, lanes stage) error {
	group, groupCtx := errgroup.WithContext(ctx)
	for _, lane := range lanes {
		group.Go(func() error { return r.inflict(groupCtx, lane) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if err := await(ctx, r.checkWhole); err != nil {
		return fmt.Errorf("after the faults: %w", err)
	}
	if err := errors.Join(r.canaries.renew(ctx), r.readSlotLogs()); err != nil {
		return err
	}
	return clock.Sleep(ctx, r.Calm)
}

func (r *run) inflict(ctx context.Context, faults lane) error {
	for _, f := range faults {
		// So that the lanes do not all strike at one instant.
		if err := clock.Sleep(ctx, f.outage/4); err != nil {
			return err
		}
		r.journal.say("Fault %s on %s", f.kind, f.victim)
		over := r.journal.recordFault(f)
		if err := f.do(ctx, f.outage); err != nil {
			return fmt.Errorf("fault %s on %s: %w", f.kind, f.victim, err)
		}
		r.journal.say("  over: %s", f.kind)
		over()
	}
	return nil
}
