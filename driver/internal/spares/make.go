package spares

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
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

// make returns a new sandbox of the order's origin: restored if there is a snapshot, else booted.
func (s *Pool) make(ctx context.Context, o *Claim) (*instance.Instance, error) {
	switch {
	case o.origin.HasGPUs():
		defer o.stallIfSlow()() // for the GPUs, perhaps
		return s.Boot(ctx, o.origin, spareWeight)
	case o.origin.Snapshot != "":
		return s.restore(ctx, o)
	case o.origin.Mounted != "": // a snapshot would fix the mounts, and what the start command made of them
		return s.Boot(ctx, o.origin, spareWeight)
	}
	root, err := s.acquire(ctx, o)
	if err != nil {
		return nil, err
	}
	defer root.Release()

	// Under gVisor a boot takes less CPU than a restore and leaves the sentry half the heap, so a snapshot
	// pays only by saving a start command. A microVM's pays with the first copy, which also shares its memory.
	slow, vm := root.Manifest.Start != "" || root.Manifest.Ready != "", o.origin.Runtime == runtimes.QEMU
	if !slow && !vm {
		return s.Boot(ctx, o.origin, spareWeight)
	}
	snap, err := s.snapshots.get(ctx, o.origin, o.stall)
	if err != nil {
		return nil, err
	}
	defer snap.release()

	if snap.taken() {
		b, err := s.start(ctx, o.origin, spareWeight, snap.dir())
		if err == nil || ctx.Err() != nil {
			return b, err
		}
		s.cfg.Logger.Warn("dropping a template's snapshot that did not restore", "template", o.origin.Template, "error", err)
		snap.spoil()
	}
	if slow {
		defer o.stall()()
	}
	b, err := s.Boot(ctx, o.origin, spareWeight)
	if err != nil {
		snap.fail(err)
		return nil, err
	}
	if vm { // what this reads into the guest's page cache is then shared, and no copy reads it again
		warm(b)
	}
	if err := snap.take(ctx, b); err != nil {
		s.cfg.Logger.Warn("a template has no snapshot, and will be booted", "template", o.origin.Template, "error", err)
	}
	return b, nil
}

// restore returns a copy of a lease's snapshot. The box is done already if its guest had broken it.
func (s *Pool) restore(ctx context.Context, o *Claim) (*instance.Instance, error) {
	resume := o.stallIfSlow()
	local, err := s.cfg.Snapshots.Acquire(ctx, o.origin.Snapshot)
	if resume(); err != nil {
		return nil, err
	}
	defer local.Release()
	b, err := s.start(ctx, o.origin, spareWeight, local.Dir)
	if err != nil && ctx.Err() == nil && o.origin.Mounted != "" {
		return nil, fmt.Errorf("%w: %w", ErrVolumes, err)
	} else if err != nil {
		return nil, err
	}
	// The snapshot may come from a pool without secrets. Where the guest has made its bundle
	// unwritable, that is its own doing, and no reason to refuse its snapshot.
	if err := s.trust(ctx, b); err != nil {
		s.cfg.Logger.Debug("a restored sandbox may not trust the cluster's root", "error", err)
	}
	return b, nil
}

func (s *Pool) acquire(ctx context.Context, o *Claim) (*image.Root, error) {
	defer o.stallIfSlow()()
	return s.root(ctx, o.origin)
}

func (s *Pool) root(ctx context.Context, origin instance.Origin) (*image.Root, error) {
	root, err := s.cfg.Cache.Acquire(ctx, origin.Template)
	if errors.Is(err, image.ErrInvalid) || errors.Is(err, store.ErrNotFound) {
		return nil, fmt.Errorf("%w: %w", ErrTemplate, err)
	} else if err != nil {
		return nil, fmt.Errorf("loading template %s: %w", origin.Template, err)
	}
	return root, nil
}

// Boot makes a sandbox from nothing, and runs its template's start command until it is ready.
func (s *Pool) Boot(ctx context.Context, origin instance.Origin, weight int) (*instance.Instance, error) {
	b, err := s.start(ctx, origin, weight, "")
	// A runtime gives its reason as text alone.
	if err != nil && origin.Mounted != "" && strings.Contains(err.Error(), syscall.ENOTDIR.Error()) {
		return nil, fmt.Errorf("%w: it has a file where a volume is to be mounted: %w", ErrTemplate, err)
	} else if err != nil {
		return nil, err
	}
	if err = errors.Join(furnish(ctx, b), s.trust(ctx, b)); err == nil {
		err = startService(ctx, b)
	}
	if err != nil {
		s.kill(b)
		return nil, err
	}
	return b, nil
}

// start boots a sandbox, or restores it if snapshot names a directory, and connects to its agent.
func (s *Pool) start(ctx context.Context, origin instance.Origin, weight int, snapshot string) (*instance.Instance, error) {
	rt, err := s.cfg.Runtimes.Get(origin.Runtime, origin.Build)
	if err != nil && origin.Build != "" {
		return nil, fmt.Errorf("%w: %w", snapshots.ErrUnusable, err)
	} else if err != nil {
		return nil, err
	}
	origin.Build = rt.Info().Build
	root, err := s.root(ctx, origin)
	if err != nil {
		return nil, err
	}
	spec := sandbox.Spec{
		ID: strings.ToLower(rand.Text()[:16]), Shape: origin.Shape, Weight: weight, Layers: root.Layers, Mounts: origin.Mounts(),
	}
	release, err := s.equip(ctx, origin, &spec)
	if err != nil {
		root.Release()
		return nil, err
	}
	select {
	case s.starting <- struct{}{}:
	case <-ctx.Done():
		release()
		root.Release()
		return nil, ctx.Err()
	}
	endTurn := sync.OnceFunc(func() { <-s.starting })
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
	b := instance.Open(ctx, spec.ID, origin, root, claimant{sb, release}, s.cfg.Instance)
	// A guest that broke its sandbox before the snapshot has broken the copy too, and the copy's lease says so.
	if failure, ok := errors.AsType[*instance.Failure](b.Err()); ok && origin.Snapshot != "" && failure.Reason.Fault() == api.FaultGuest {
		return b, nil
	}
	if err := b.Err(); err != nil {
		s.kill(b)
		// Not wrapped: this must not pass for a guest's failure.
		return nil, errors.New("starting a sandbox: " + err.Error())
	}
	if origin.Snapshot == "" { // a template starts with no network; a lease's snapshot waits for its lease's
		b.ServeEgress(nil)
	}
	return b, nil
}

// prime warms a spare and puts it to sleep. A copy of a lease's snapshot must stay as it was, so nothing runs in that.
func (s *Pool) prime(b *instance.Instance) {
	if b.Origin.Snapshot != "" {
		b.Sleep(true)
		return
	}
	warm(b)
	b.Sleep(b.Manifest().Start != "")
}

// warm runs a no-op, so that the first command finds warm caches.
func warm(b *instance.Instance) {
	agent, done, err := b.Use()
	if err != nil {
		return
	}
	defer done()
	// Its result does not matter: an image may have no shell.
	noop := b.Command("prime", api.Program{Argv: []string{"sh", "-c", ":"}})
	noop.MaxOutput = 1024
	ctx, cancel := context.WithTimeout(b.Life(), time.Second)
	defer cancel()
	if _, err := agent.Run(ctx, noop); err != nil {
		_ = b.WithWatchdog(func(ctx context.Context) error { return agent.Kill(ctx, noop.ID) })
	}
	_ = b.WithWatchdog(func(ctx context.Context) error { return agent.Forget(ctx, noop.ID) })
}
