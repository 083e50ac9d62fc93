package spares

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/image"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/store"
)

// ErrTemplate marks an error that trying again will not cure, because the template is at fault.
var ErrTemplate = errors.New("the template is not usable")

// ErrVolumes marks a snapshot that did not restore with its volumes. The runtime opens again the
// files that the guest had open in them, and the guest may have removed those since.
var ErrVolumes = errors.New("the snapshot did not restore; its volumes must still have the files that it had open")

const (
	// startLimit bounds one boot or restore, which takes a fifth of a second on a healthy node, or seconds for a microVM.
	startLimit = 5 * time.Minute
	// answerWithin is how long a restored sandbox's agent may take before the next start goes ahead.
	answerWithin = time.Second
	// stallAfter tells a template that is being fetched from one that is in the cache.
	stallAfter = 20 * time.Millisecond
)

// make returns a new sandbox of the claim's origin: restored if there is a snapshot, else booted.
func (p *Pool) make(ctx context.Context, c *Claim) (*instance.Instance, error) {
	switch {
	case c.origin.HasGPUs():
		defer c.stallIfSlow()() // for the GPUs, perhaps
		return p.Boot(ctx, c.origin, spareWeight)
	case c.origin.Snapshot != "":
		return p.restore(ctx, c)
	case c.origin.Mounted != "": // a snapshot would fix the mounts, and what the start command made of them
		return p.Boot(ctx, c.origin, spareWeight)
	}
	root, err := p.acquire(ctx, c)
	if err != nil {
		return nil, err
	}
	defer root.Release()

	// Under gVisor a boot takes less CPU than a restore and leaves the sentry half the heap, so a snapshot
	// pays only by saving a start command. A microVM's pays with the first copy, which also shares its memory.
	slow, vm := root.Manifest.Start != "" || root.Manifest.Ready != "", c.origin.Runtime == runtimes.QEMU
	if !slow && !vm {
		return p.Boot(ctx, c.origin, spareWeight)
	}
	snap, err := p.templates.get(ctx, c.origin, c.stall)
	if err != nil {
		return nil, err
	}
	defer snap.release()

	if snap.taken() {
		inst, err := p.start(ctx, c.origin, spareWeight, snap.dir())
		if err == nil || ctx.Err() != nil {
			return inst, err
		}
		p.cfg.Logger.Warn("dropping a template's snapshot that did not restore", "template", c.origin.Template, "error", err)
		snap.discard()
	}
	if slow {
		defer c.stall()()
	}
	inst, err := p.Boot(ctx, c.origin, spareWeight)
	if err != nil {
		snap.fail(err)
		return nil, err
	}
	if vm { // what this reads into the guest's page cache is then shared, and no copy reads it again
		warm(inst)
	}
	if err := snap.take(ctx, inst); err != nil {
		p.cfg.Logger.Warn("a template has no snapshot, and will be booted", "template", c.origin.Template, "error", err)
	}
	return inst, nil
}

// restore returns a copy of a lease's snapshot. The instance is done already if its guest had broken it.
func (p *Pool) restore(ctx context.Context, c *Claim) (*instance.Instance, error) {
	resume := c.stallIfSlow()
	local, err := p.cfg.Snapshots.Acquire(ctx, c.origin.Snapshot)
	resume()
	if err != nil {
		return nil, err
	}
	defer local.Release()
	inst, err := p.start(ctx, c.origin, spareWeight, local.Dir)
	if err != nil && ctx.Err() == nil && c.origin.Mounted != "" {
		return nil, fmt.Errorf("%w: %w", ErrVolumes, err)
	} else if err != nil {
		return nil, err
	}
	// The snapshot may come from a pool without secrets. Where the guest has made its bundle
	// unwritable, that is its own doing, and no reason to refuse its snapshot.
	if err := p.trust(ctx, inst); err != nil {
		p.cfg.Logger.Debug("a restored sandbox may not trust the cluster's root", "error", err)
	}
	return inst, nil
}

func (p *Pool) acquire(ctx context.Context, c *Claim) (*image.Root, error) {
	defer c.stallIfSlow()()
	return p.root(ctx, c.origin)
}

func (p *Pool) root(ctx context.Context, origin instance.Origin) (*image.Root, error) {
	root, err := p.cfg.Cache.Acquire(ctx, origin.Template)
	if errors.Is(err, image.ErrInvalid) || errors.Is(err, store.ErrNotFound) {
		return nil, fmt.Errorf("%w: %w", ErrTemplate, err)
	} else if err != nil {
		return nil, fmt.Errorf("loading template %s: %w", origin.Template, err)
	}
	return root, nil
}

// Boot makes a sandbox from nothing, and runs its template's start command until it is ready.
func (p *Pool) Boot(ctx context.Context, origin instance.Origin, weight int) (*instance.Instance, error) {
	inst, err := p.start(ctx, origin, weight, "")
	// A runtime gives its reason as text alone.
	if err != nil && origin.Mounted != "" && strings.Contains(err.Error(), syscall.ENOTDIR.Error()) {
		return nil, fmt.Errorf("%w: it has a file where a volume is to be mounted: %w", ErrTemplate, err)
	} else if err != nil {
		return nil, err
	}
	if err = errors.Join(prepareRoot(ctx, inst), p.trust(ctx, inst)); err == nil {
		err = startService(ctx, inst)
	}
	if err != nil {
		p.kill(inst)
		return nil, err
	}
	return inst, nil
}

// start boots a sandbox, or restores it if snapshot names a directory, and connects to its agent.
func (p *Pool) start(ctx context.Context, origin instance.Origin, weight int, snapshot string) (*instance.Instance, error) {
	rt, err := p.cfg.Runtimes.Get(origin.Runtime, origin.Build)
	if err != nil && origin.Build != "" {
		return nil, fmt.Errorf("%w: %w", snapshots.ErrUnusable, err)
	} else if err != nil {
		return nil, err
	}
	origin.Build = rt.Info().Build
	root, err := p.root(ctx, origin)
	if err != nil {
		return nil, err
	}
	spec := sandbox.Spec{
		ID: strings.ToLower(rand.Text()[:16]), Shape: origin.Shape, Weight: weight, Layers: root.Layers, Mounts: origin.Mounts(),
	}
	release, err := p.attachGPUs(ctx, origin, &spec)
	if err != nil {
		root.Release()
		return nil, err
	}
	select {
	case p.starting <- struct{}{}:
	case <-ctx.Done():
		release()
		root.Release()
		return nil, ctx.Err()
	}
	endTurn := sync.OnceFunc(func() { <-p.starting })
	defer endTurn()
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()

	var sb sandbox.Sandbox
	if snapshot == "" {
		sb, err = rt.Boot(ctx, spec)
	} else {
		sb, err = rt.Restore(ctx, spec, snapshot)
	}
	if err != nil {
		release()
		root.Release()
		return nil, fmt.Errorf("starting a sandbox: %w", err)
	}
	if origin.Snapshot != "" { // its guest may have stopped its agent, and must not hold up other starts with that
		defer time.AfterFunc(answerWithin, endTurn).Stop()
	}
	inst := instance.Open(ctx, spec.ID, origin, root, gpuSandbox{sb, release}, p.cfg.Instance)
	// A guest that broke its sandbox before the snapshot has broken the copy too, and the copy's lease says so.
	if failure, ok := errors.AsType[*instance.Failure](inst.Err()); ok && origin.Snapshot != "" && failure.Reason.Fault() == api.FaultGuest {
		return inst, nil
	}
	if err := inst.Err(); err != nil {
		p.kill(inst)
		// Not wrapped: this must not pass for a guest's failure.
		return nil, errors.New("starting a sandbox: " + err.Error())
	}
	if origin.Snapshot == "" { // a template starts with no network; a lease's snapshot waits for its lease's
		inst.ServeEgress(nil)
	}
	return inst, nil
}

// prime warms a spare and puts it to sleep. A copy of a lease's snapshot must stay as it was, so nothing runs in that.
func (p *Pool) prime(inst *instance.Instance) {
	if inst.Origin.Snapshot != "" {
		inst.Sleep(true)
		return
	}
	warm(inst)
	inst.Sleep(inst.Manifest().Start != "")
}

// warm runs a no-op, so that the first command finds warm caches.
func warm(inst *instance.Instance) {
	agent, done, err := inst.Use()
	if err != nil {
		return
	}
	defer done()
	// Its result does not matter: an image may have no shell.
	noop := inst.Command("prime", api.Program{Argv: []string{"sh", "-c", ":"}})
	noop.MaxOutput = 1024
	ctx, cancel := context.WithTimeout(inst.Life(), time.Second)
	defer cancel()
	if _, err := agent.Run(ctx, noop); err != nil {
		_ = inst.WithWatchdog(func(ctx context.Context) error { return agent.Kill(ctx, noop.ID) })
	}
	_ = inst.WithWatchdog(func(ctx context.Context) error { return agent.Forget(ctx, noop.ID) })
}

const (
	// adoptFor is short, since the node serves none of its leases until it has them all.
	adoptFor   = 2 * time.Second
	adoptEvery = 250 * time.Millisecond
)

// Adopt takes over a sandbox that an earlier driver made, and gives it weight. If it has died since, the instance is done.
// An error costs the sandbox, so a system call that fails, as for want of descriptors, gets more tries.
func (p *Pool) Adopt(ctx context.Context, id string, origin instance.Origin, weight int) (*instance.Instance, error) {
	for deadline := time.Now().Add(adoptFor); ; {
		inst, err := p.adopt(ctx, id, origin, weight)
		_, system := errors.AsType[syscall.Errno](err)
		if !system || errors.Is(err, fs.ErrNotExist) || time.Now().After(deadline) {
			return inst, err
		}
		p.cfg.Logger.Warn("a sandbox could not be adopted; trying again", "sandbox", id, "error", err)
		if clock.Sleep(ctx, adoptEvery) != nil {
			return nil, err
		}
	}
}

func (p *Pool) adopt(ctx context.Context, id string, origin instance.Origin, weight int) (*instance.Instance, error) {
	root, err := p.root(ctx, origin)
	if err != nil {
		return nil, err
	}
	sb, err := p.cfg.Runtimes.Adopt(ctx, origin.Runtime, id)
	if err != nil {
		root.Release()
		return nil, fmt.Errorf("adopting sandbox %s: %w", id, err)
	}
	if origin.HasGPUs() {
		sb = gpuSandbox{sb, p.gpuLocks.add(origin.Grant().IDs())}
	}
	inst := instance.Open(ctx, id, origin, root, sb, p.cfg.Instance)
	inst.ForgetVictims()
	_ = inst.SetWeight(weight) // it fails only if the sandbox has died, which the instance finds
	return inst, nil
}

// Sweep kills every sandbox that keep does not name: an earlier driver's spares, and what it left half
// made. It must be called before the first claim.
//
// It kills them all at once, since the node serves no lease until it has returned.
func (p *Pool) Sweep(ctx context.Context, keep map[string]bool) error {
	var mu sync.Mutex
	var errs []error
	note := func(err error) {
		mu.Lock()
		defer mu.Unlock()
		errs = append(errs, err)
	}
	var killers sync.WaitGroup
	for _, rt := range p.cfg.Runtimes.All() {
		ids, err := rt.List()
		note(err)
		for _, id := range ids {
			if keep[id] {
				continue
			}
			killers.Go(func() {
				sb, err := rt.Adopt(ctx, id)
				if err == nil {
					err = sb.Kill(ctx)
				}
				note(err)
			})
		}
	}
	killers.Wait()
	return errors.Join(errs...)
}
