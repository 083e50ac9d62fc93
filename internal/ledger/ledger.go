// Package ledger is all that Paddock keeps in Consul: nodes, pools, templates, leases, snapshots, volumes, tenants and
// idempotency keys. Ledger has one part for each kind of record, and the parts share one Consul client.
//
// Every record is JSON with a version. Every change that depends on what is there is a check-and-set, so any number
// of processes may write, and no part has a lock or a cache of its own.
package ledger

import (
	"errors"
	"fmt"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
)

// The layout in Consul. Each comment gives the rest of a key, and what is stored there.
const (
	root = "paddock/"

	nodesDir         = root + "nodes/"         // ID: a node's address
	poolsDir         = root + "pools/"         // NAME: the job that owns a pool, and the nodes that run it
	elasticDir       = root + "elastic/"       // NAME: the bounds and the kind of slots of a pool that grows and shrinks
	liveDir          = root + "live/"          // ID: a lease that has not ended
	endedDir         = root + "ended/"         // ID: a lease that has, or the tombstone of one that was never granted
	groupsDir        = root + "groups/"        // ID: the outcome of a group, whose leases exist only if this commits them
	keysDir          = root + "keys/"          // TENANT/HASH: the grant that an idempotency key led to
	quotasDir        = root + "seats/"         // TENANT/...: the leases that count against a quota, and their number
	turnsDir         = root + "turns/"         // ALLOCATOR: what waits in an allocator's queues
	templatesDir     = root + "templates/"     // TENANT/NAME: a template's digest, and those that it had before
	layersDir        = root + "layers/"        // TENANT/DIGEST: a layer that the tenant has lately uploaded, pulled or built
	stepsDir         = root + "steps/"         // TENANT/KEY: what a build step led to
	buildsDir        = root + "builds/"        // TENANT/KEY: how the last build of some content ended
	locksDir         = root + "locks/"         // TENANT/KEY/...: who runs that build and who waits for it, as Consul locks
	snapshotsDir     = root + "snapshots/"     // ID: a snapshot
	snapshotNamesDir = root + "snapshotnames/" // TENANT/NAME: the snapshot that had the name last
	volumesDir       = root + "volumes/"       // TENANT/NAME: a volume, and its last writer
	readersDir       = root + "readers/"       // TENANT/NAME: a mark that changes with each new reader of a volume
	e2bBuildsDir     = root + "e2b/builds/"    // TENANT/ID: the progress of a build that an E2B client polls
	e2bFilesDir      = root + "e2b/files/"     // TENANT/HASH: the layer that such a client uploaded under a hash
	accessDir        = root + "access/"        // the next two, so that one blocking query follows both
	tenantsDir       = accessDir + "tenants/"  // NAME: a tenant and its quota
	tokensDir        = accessDir + "tokens/"   // TENANT/ID: a token's hash and scopes
	storeKey         = root + "store" + suffix // the mark by which the cluster's store is known
	leaderKey        = root + "leader"         // the lock of the elected allocator
)

// Errors that callers tell apart.
var (
	ErrNotFound  = errors.New("no such record")
	ErrPoolTaken = errors.New("the pool's name is taken")
	ErrNewer     = errors.New("a newer Paddock wrote this record; upgrade this program")
)

const (
	// callTimeout bounds every call but a blocking query, so that a hung Consul looks like a dead one.
	callTimeout = 10 * time.Second
	// blockFor is the longest that a blocking query waits for a change.
	blockFor = 30 * time.Second
	// maxConnections stays well under the 100 that older Consul agents allow one address.
	maxConnections = 24
)

// Config says how to reach a Consul agent. Empty fields follow the CONSUL_* variables.
type Config struct {
	Address, Token, CAFile, CertFile, KeyFile string
}

// Ledger holds one part for each kind of record. A caller takes the parts that it needs. All are safe for concurrent use.
type Ledger struct {
	Grants    *Grants
	Leases    *Leases
	Nodes     *Nodes
	Pools     *Pools
	Templates *Templates
	Layers    *Layers
	Builds    *Builds
	Snapshots *Snapshots
	Volumes   *Volumes
	Tenants   *Tenants
	Quotas    *Quotas
	Turns     *Turns
	E2B       *E2B
	Leader    *Leader
	Store     *Store

	kv *client
}

// Open returns a Ledger without calling Consul.
func Open(config Config) (*Ledger, error) {
	c := consul.DefaultConfig()
	for field, value := range map[*string]string{
		&c.Address: config.Address, &c.Token: config.Token,
		&c.TLSConfig.CAFile: config.CAFile, &c.TLSConfig.CertFile: config.CertFile, &c.TLSConfig.KeyFile: config.KeyFile,
	} {
		if value != "" {
			*field = value
		}
	}
	if config.CAFile != "" || config.CertFile != "" {
		c.Scheme = "https"
	}
	c.Transport.MaxConnsPerHost, c.Transport.MaxIdleConnsPerHost = maxConnections, maxConnections
	c.Transport.DisableCompression = true
	agent, err := consul.NewClient(c)
	if err != nil {
		return nil, fmt.Errorf("configure the Consul client: %w", err)
	}
	kv := &client{consul: agent, reads: &batcher{client: agent}, writes: &batcher{client: agent}}
	return newLedger(kv, func(api.Reason) {}), nil
}

func newLedger(kv *client, ended func(api.Reason)) *Ledger {
	snapshots := &Snapshots{kv}
	leases := &Leases{kv: kv, snapshots: snapshots, ended: ended}
	return &Ledger{
		Grants: &Grants{kv: kv, leases: leases, snapshots: snapshots}, Leases: leases, Snapshots: snapshots,
		Nodes: &Nodes{kv}, Pools: &Pools{kv}, Templates: &Templates{kv}, Layers: &Layers{kv}, Builds: &Builds{kv},
		Volumes: &Volumes{kv}, Tenants: &Tenants{kv}, Quotas: &Quotas{kv}, Turns: &Turns{kv}, E2B: &E2B{kv},
		Leader: &Leader{kv}, Store: &Store{kv}, kv: kv,
	}
}

// Counting returns a Ledger on the same connections that calls ended after it has recorded a lease's end.
// Of all who try to end one lease, only one succeeds.
func (l *Ledger) Counting(ended func(api.Reason)) *Ledger { return newLedger(l.kv, ended) }

// Sweeper returns a Sweeper. host names the node that is in touch and reports a lease as its own, or returns "".
// It spares the Sweeper from reading the records of such leases. With a nil host it reads them all.
func (l *Ledger) Sweeper(host func(lease string) (nodeID string)) *Sweeper {
	if host == nil {
		host = func(string) string { return "" }
	}
	return &Sweeper{kv: l.kv, leases: l.Leases, grants: l.Grants, nodes: l.Nodes, pools: l.Pools, host: host}
}
