package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

const (
	// lostWithin is how soon the leases of a lost node must say so.
	lostWithin = 30 * time.Second
	// nomadMissesNode is past the 20 to 30 s in which Nomad misses a node that has called since the server started.
	nomadMissesNode = 40 * time.Second
	// tightMB is room enough for a node to go on, and too little for a verifier's large file.
	tightMB = 100
)

type action = func(ctx context.Context, outage time.Duration) error

func kill(p *devcluster.Process) action {
	return func(ctx context.Context, outage time.Duration) error {
		if err := p.Kill(os.Kill); err != nil {
			return err
		}
		if err := clock.Sleep(ctx, outage); err != nil {
			return err
		}
		return p.Start(ctx)
	}
}

// killDriver leaves it to Nomad to start the next.
func killDriver(n *devcluster.Node) action {
	return func(ctx context.Context, _ time.Duration) error {
		var old int
		err := await(ctx, func(context.Context) (err error) {
			old, err = n.PluginPID()
			return err
		})
		if err == nil {
			err = syscall.Kill(old, syscall.SIGKILL)
		}
		if err != nil {
			return err
		}
		return await(ctx, func(ctx context.Context) error {
			if pid, err := n.PluginPID(); err != nil || pid == old {
				return errors.New("no new driver has started")
			}
			return n.CheckDriver(ctx)
		})
	}
}

// fillDisk takes all but leaveMB of the room on the node's own file system, and whatever comes free.
func fillDisk(n *devcluster.Node, leaveMB int64) action {
	return func(ctx context.Context, outage time.Duration) (err error) {
		ballast, err := os.Create(filepath.Join(n.StateDir, "ballast"))
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, ballast.Close(), os.Remove(ballast.Name())) }()
		for end := time.Now().Add(outage); time.Now().Before(end); {
			if err := grow(ballast, leaveMB<<20); err != nil {
				return fmt.Errorf("fill the disk: %w", err)
			}
			if err := clock.Sleep(ctx, 100*time.Millisecond); err != nil {
				return err
			}
		}
		return nil
	}
}

// grow makes a file longer until its file system has no more than leave bytes free.
func grow(file *os.File, leave int64) error {
	var disk syscall.Statfs_t
	info, err := file.Stat()
	if err := errors.Join(err, syscall.Fstatfs(int(file.Fd()), &disk)); err != nil {
		return err
	}
	surplus := int64(disk.Bavail)*disk.Bsize - leave
	if surplus <= 0 {
		return nil
	}
	err = syscall.Fallocate(int(file.Fd()), 0, 0, info.Size()+surplus)
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EINTR) {
		return nil // it keeps the blocks that it got
	}
	return err
}

// cut is a time for which a node was out of reach, or had not yet learnt what became of its leases.
type cut struct {
	node     string
	from, to time.Time
}

// cutOff lasts until the node's canary is lost, and times that by the lease's own record.
// With forNomad it goes on until Nomad has missed the node too.
func (r *run) cutOff(n *devcluster.Node, forNomad bool) action {
	return func(ctx context.Context, _ time.Duration) error {
		from := time.Now()
		if err := n.Namespace.Cut(); err != nil {
			return err
		}
		cutAt, canary := time.Now(), r.canaries.byNode[n.Name]
		var lease api.Lease
		err := await(ctx, func(ctx context.Context) (err error) {
			if lease, err = r.client.Lease(ctx, canary.id); err == nil && lease.State != api.StateEnded {
				err = fmt.Errorf("lease %s is still %s", lease.ID, lease.State)
			}
			return err
		})
		if err == nil && forNomad {
			err = r.awaitNode(ctx, n, func(stub *nomad.NodeListStub) bool {
				return stub.Status != nomad.NodeStatusReady || time.Since(cutAt) > nomadMissesNode
			})
		}
		if err := errors.Join(err, n.Namespace.Heal()); err != nil {
			return err
		}
		canary.lost = true
		took := lease.ExpiresAt.Sub(cutAt)
		if lease.Reason != api.ReasonNodeLost || lease.Fault != api.FaultPlatform || took > lostWithin {
			r.journal.fail("%s after %s was cut off: %v", took, n.Name, lease.Err())
		}
		r.journal.say("  %s was declared lost after %.1f s, and is back in reach", n.Name, took.Seconds())
		err = await(ctx, r.checkWhole)
		r.journal.recordCut(cut{n.Name, from, time.Now()}, took)
		return err
	}
}

// drain empties a node, and then lets its slots return.
func (r *run) drain(n *devcluster.Node) action {
	return func(ctx context.Context, _ time.Duration) error {
		var id string
		err := r.awaitNode(ctx, n, func(stub *nomad.NodeListStub) bool {
			id = stub.ID
			return stub.Status == nomad.NodeStatusReady
		})
		if err != nil {
			return err
		}
		if _, err := r.nomad.Nodes().UpdateDrain(id, &nomad.DrainSpec{Deadline: time.Hour}, false, writing(ctx)); err != nil {
			return err
		}
		if err := r.awaitNode(ctx, n, func(stub *nomad.NodeListStub) bool { return !stub.Drain }); err != nil {
			return err
		}
		err = await(ctx, func(ctx context.Context) error {
			allocs, _, err := r.nomad.Nodes().Allocations(id, reading(ctx))
			if err == nil && slices.ContainsFunc(allocs, func(a *nomad.Allocation) bool { return !a.ClientTerminalStatus() }) {
				err = errors.New("a slot has not stopped")
			}
			return err
		})
		if err != nil {
			return err
		}
		r.canaries.check(ctx, r.canaries.byNode[n.Name]) // which has to go elsewhere
		_, err = r.nomad.Nodes().ToggleEligibility(id, true, writing(ctx))
		return err
	}
}

func (r *run) awaitNode(ctx context.Context, n *devcluster.Node, wanted func(*nomad.NodeListStub) bool) error {
	return await(ctx, func(ctx context.Context) error {
		stubs, _, err := r.nomad.Nodes().List(reading(ctx))
		for _, stub := range stubs {
			if stub.Name == n.Name && !wanted(stub) {
				return fmt.Errorf("%s is %s, with drain %v", n.Name, stub.Status, stub.Drain)
			}
		}
		return err
	})
}
