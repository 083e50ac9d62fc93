package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// firstOutput is the command of every row that is timed "to first output", on both sides.
var firstOutput = []string{"sh", "-c", "echo ready"}

// rig is what a scenario runs on: a cluster of one node, and bare runsc.
type rig struct {
	scale
	// dir is removed with the rig. Scenarios may put files in it.
	dir string
	// bin has Paddock's programs.
	bin     string
	cluster *devcluster.Cluster
	node    *devcluster.Node
	// driver is the process id of the node's plugin.
	driver int
	api    *api.Client
	ledger *ledger.Ledger
	nomad  *nomad.Client
	bare   *bare
}

func startRig(ctx context.Context, config devcluster.Config, s scale) (*rig, error) {
	dir, err := os.MkdirTemp("", "paddock-bench-")
	if err != nil {
		return nil, err
	}
	r := &rig{scale: s, dir: dir, bin: config.BinDir}
	if err := r.start(ctx, config); err != nil {
		return nil, errors.Join(err, r.close())
	}
	return r, nil
}

func (r *rig) start(ctx context.Context, config devcluster.Config) (err error) {
	config.Dir = filepath.Join(r.dir, "cluster")
	if r.cluster, err = devcluster.Start(ctx, config); err != nil {
		return err
	}
	r.node = r.cluster.Nodes[0]
	if r.driver, err = r.node.PluginPID(); err != nil {
		return err
	}
	// A retry would pass a failure off as a slow sample.
	if r.api, err = api.NewClient(api.Config{Addr: r.cluster.Addr, Token: r.cluster.Token, RetryFor: -1}); err != nil {
		return err
	}
	if r.ledger, err = ledger.Open(ledger.Config{Address: r.cluster.ConsulAddr}); err != nil {
		return err
	}
	if r.nomad, err = nomad.NewClient(&nomad.Config{Address: r.cluster.NomadAddr}); err != nil {
		return err
	}
	r.bare, err = newBare(ctx, r.dir)
	return err
}

func (r *rig) close() error {
	if r.cluster != nil {
		if err := r.cluster.Stop(); err != nil {
			return fmt.Errorf("stop the cluster in %s: %w", r.dir, err)
		}
	}
	// Bare runsc leaves this mount, once for each of the sandboxes that started together.
	for err := error(nil); err == nil; {
		err = unix.Unmount(filepath.Join(r.dir, "null-netns"), unix.MNT_DETACH)
	}
	return os.RemoveAll(r.dir)
}

// withLease holds a lease for as long as use runs.
func (r *rig) withLease(ctx context.Context, req api.LeaseRequest, use func(lease string) error) error {
	lease, err := r.api.CreateLease(ctx, req)
	if err != nil {
		return fmt.Errorf("take a lease: %w", err)
	}
	return errors.Join(use(lease.ID), r.api.Release(ctx, lease.ID))
}

// exec runs a command that has to succeed, and returns its stdout.
func (r *rig) exec(ctx context.Context, lease string, argv ...string) (string, error) {
	result, err := r.api.Exec(ctx, lease, api.ExecRequest{Program: api.Program{Argv: argv}})
	if err != nil {
		return "", fmt.Errorf("run %q: %w", argv, err)
	}
	if result.ExitCode == nil || *result.ExitCode != 0 {
		return "", fmt.Errorf("%q failed in the sandbox: %q", argv, result.Stderr)
	}
	return result.Stdout, nil
}

// awaitOutput runs firstOutput.
func (r *rig) awaitOutput(ctx context.Context, lease string) error {
	out, err := r.exec(ctx, lease, firstOutput...)
	if err == nil && out == "" {
		return fmt.Errorf("%q printed nothing", firstOutput)
	}
	return err
}

// leaseToOutput times a new lease from its request to the output of firstOutput.
func (r *rig) leaseToOutput(ctx context.Context, req api.LeaseRequest) (ms float64, err error) {
	began := time.Now()
	err = r.withLease(ctx, req, func(lease string) error {
		err := r.awaitOutput(ctx, lease)
		ms = millisecondsSince(began)
		return err
	})
	return ms, err
}

func (r *rig) pool(ctx context.Context, name string) (api.Pool, error) {
	pools, err := r.api.Pools(ctx)
	for _, pool := range pools {
		if pool.Name == name {
			return pool, nil
		}
	}
	return api.Pool{}, err
}

func (r *rig) storeDir() string { return filepath.Join(r.cluster.Dir, "store") }

// cacheDir holds the node's unpacked templates.
func (r *rig) cacheDir() string { return filepath.Join(r.node.StateDir, "cache") }
