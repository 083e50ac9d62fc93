// Package devcluster runs a whole Paddock cluster on loopback: Consul, Vault, a Nomad server, Nomad
// clients with the driver, and an allocator. It is what `paddock dev`, the tests and the benchmark start.
package devcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/devcluster/netns"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Defaults and limits of a Config.
const (
	DefaultSlots = 4
	MaxSlots     = 2000
	MaxNodes     = 32

	defaultSpares = 16
	stopTimeout   = 2 * time.Minute
)

// Config describes a cluster. Only Dir is required.
type Config struct {
	// Dir holds all of the cluster's files. A later cluster on it has this one's templates and token.
	Dir string
	// BinDir holds paddock, paddock-guest, paddock-init and nomad-driver-paddock. The default is the
	// directory of the running program. What is not there is looked for on PATH.
	BinDir string
	// Slots is the size of the pool "default" over all nodes: DefaultSlots if 0, no pool if negative.
	Slots int
	// Nodes is the number of Nomad clients: one if 0.
	Nodes int
	// Classes and Sizes are those of the first nodes. The default class is "cpu", the only one that the pool "default" uses.
	Classes []string
	Sizes   []Size
	Plugins []Plugin
	// Isolate puts each node in a network namespace. All else then listens on the host's address in
	// their network, but for the allocators.
	Isolate bool
	// DiskMB gives each driver a file system of that size for its state. Its cache then ends with the cluster.
	DiskMB int
	// Spares is each node's budget of spare sandboxes: the driver's default if 0, none if negative.
	Spares int
	// CacheMB bounds each node's cache of templates: the driver's default if 0.
	CacheMB int
	// WatchdogSeconds is how long each node waits for a silent agent: the driver's default if 0.
	WatchdogSeconds int
	// Driver, if set, may change each node's settings.
	Driver func(*driver.Config)
	// AllocatorArgs are more flags for each `paddock allocator`. They override the cluster's own.
	AllocatorArgs []string
	// Env has KEY=value entries for every child, over those of this process.
	Env []string
	// Log gets a line for each step, and the report of a child that dies.
	Log io.Writer
}

// Cluster is a running cluster. Its addresses stay the same when a part is started again.
type Cluster struct {
	// Dir is Config.Dir, absolute and without symbolic links.
	Dir string
	// Addr is the allocator's URL, and Token its bearer token.
	Addr, Token string
	// NomadAddr and VaultAddr are URLs. ConsulAddr is a host and port.
	NomadAddr, ConsulAddr, VaultAddr string
	// VaultToken is a root token.
	VaultToken string
	// NoMicroVMs says why the nodes have no qemu block, or is nil. With one they allow emulation.
	NoMicroVMs error

	Consul, Vault, NomadServer, Allocator *Process
	Nodes                                 []*Node

	// Host is the address of the servers, at which nodes reach this machine.
	Host string

	config                    Config
	network                   *netns.Network
	log                       *log.Logger
	dir                       *directory
	programs                  map[string]string
	qemu                      *driver.QEMUConfig
	ports                     ports
	nodeCerts, allocatorCerts nodeapi.Certs
	nomad                     *nomad.Client
	// deaths carries the children that ended unasked, to Supervise.
	deaths chan *Process

	stop func() error

	mu        sync.Mutex
	processes []*Process
	stopped   bool
}

// Start returns once the pool is warm and Dir/env is written. The cluster does not depend on ctx
// after that. If Start fails, or ctx is done first, nothing is left running.
func Start(ctx context.Context, config Config) (*Cluster, error) {
	config.Slots = cmp.Or(config.Slots, DefaultSlots)
	config.Nodes = cmp.Or(config.Nodes, 1)
	config.Spares = max(cmp.Or(config.Spares, defaultSpares), 0)
	if config.Log == nil {
		config.Log = io.Discard
	}
	switch {
	case config.Slots > MaxSlots:
		return nil, fmt.Errorf("slots must be at most %d, not %d", MaxSlots, config.Slots)
	case config.Nodes < 1 || config.Nodes > MaxNodes:
		return nil, fmt.Errorf("nodes must be from 1 to %d, not %d", MaxNodes, config.Nodes)
	case os.Geteuid() != 0:
		return nil, errors.New("a local cluster needs root, for mounts and cgroups: run it with sudo")
	}
	if err := config.checkNodes(); err != nil {
		return nil, err
	}

	dir, err := openDirectory(config.Dir)
	if err != nil {
		return nil, err
	}
	c := &Cluster{
		Dir:    dir.path,
		Token:  dir.state.Token,
		Host:   loopback,
		config: config,
		log:    log.New(config.Log, "", 0),
		dir:    dir,
		deaths: make(chan *Process, 2*MaxNodes),
	}
	c.stop = sync.OnceValue(c.shutDown)
	if err := c.start(ctx); err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return nil, errors.Join(err, c.Stop())
	}
	return c, nil
}

func (c *Cluster) start(ctx context.Context) (err error) {
	if c.programs, err = findPrograms(ctx, c.config.BinDir); err != nil {
		return err
	}
	c.qemu, c.NoMicroVMs = findQEMU(c.programs["paddock-guest"])
	if err := c.sweep(ctx); err != nil {
		return fmt.Errorf("clean up after the last cluster in %s: %w", c.Dir, err)
	}
	if err := c.prepare(ctx); err != nil {
		return err
	}

	c.log.Printf("Starting Consul, Vault and Nomad; their logs are in %s", c.dir.join(logsDir))
	group, groupCtx := errgroup.WithContext(ctx)
	// step runs a part of the start-up once the steps that it needs have succeeded.
	step := func(run func(context.Context) error, needs ...<-chan struct{}) <-chan struct{} {
		done := make(chan struct{})
		group.Go(func() error {
			for _, need := range needs {
				select {
				case <-need:
				case <-groupCtx.Done():
					return groupCtx.Err()
				}
			}
			if err := run(groupCtx); err != nil {
				return err
			}
			close(done)
			return nil
		})
		return done
	}
	consul, vault, server := step(c.Consul.Start), step(c.Vault.Start), step(c.NomadServer.Start)
	step(c.trustNomad, vault, server)
	forPool := []<-chan struct{}{
		step(c.nameBase, step(c.importBase), consul),
		step(c.Allocator.Start, consul),
	}
	for _, n := range c.Nodes {
		forPool = append(forPool, step(n.Start, consul, vault, server))
	}
	if c.config.Slots > 0 {
		step(c.startPool, forPool...)
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return c.writeEnv()
}

// prepare makes the directories, picks the ports and writes every configuration file.
func (c *Cluster) prepare(ctx context.Context) (err error) {
	if err := c.dir.prepare(c.programs); err != nil {
		return err
	}
	if c.nodeCerts, c.allocatorCerts, err = nodeapi.WriteCerts(c.dir.join(certsDir)); err != nil {
		return err
	}
	if c.config.Isolate {
		if c.network, err = netns.New(); err != nil {
			return err
		}
		c.Host = c.network.HostAddr.String()
	}
	if err := c.prepareConsul(ctx); err != nil {
		return err
	}
	if err := c.prepareVault(); err != nil {
		return err
	}
	if err := c.prepareNomad(ctx); err != nil {
		return err
	}
	c.Allocator, c.Addr, err = c.prepareAllocator()
	return err
}

// Supervise starts again each child that dies, until ctx is done. It fails if one cannot be started,
// or dies again within a few seconds.
func (c *Cluster) Supervise(ctx context.Context) error {
	const minLife = 3 * time.Second
	revived := map[*Process]time.Time{}
	for {
		select {
		case <-ctx.Done():
			return nil
		case p := <-c.deaths:
			if time.Since(revived[p]) < minLife {
				return fmt.Errorf("%s keeps dying: see %s", p.Name, p.LogPath)
			}
			c.log.Printf("Starting %s again", p.Name)
			if err := p.Start(ctx); err != nil && ctx.Err() == nil {
				return err
			}
			revived[p] = time.Now()
		}
	}
}

// Stop ends the cluster and every job in it, and leaves no process, mount or cgroup. It is safe to repeat.
func (c *Cluster) Stop() error {
	return c.stop()
}

// shutDown kills the children instead of asking them to stop. Only Consul's data and the store are kept, and
// both survive a kill. Asked to stop, Nomad would wait for every lease to end and then leave its tasks running.
func (c *Cluster) shutDown() error {
	defer c.dir.close()
	defer c.ports.release()

	c.mu.Lock()
	c.stopped = true
	processes := c.processes
	c.mu.Unlock()

	err := c.dir.removeEnv()
	var killed sync.WaitGroup
	for _, p := range processes {
		killed.Go(func() { _ = p.Kill(os.Kill) }) // fails only for one that is not running
	}
	killed.Wait()

	if c.programs == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	err = errors.Join(err, c.sweep(ctx))
	if c.network != nil {
		err = errors.Join(err, c.network.Close())
	}
	return err
}
