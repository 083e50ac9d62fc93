package provision

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"

	"github.com/gofrs/flock"
	"github.com/google/uuid"

	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

const (
	clusterFile = ClusterDir + "/cluster.json"
	clusterKind = "cluster"
)

// cluster is the first server's record of the machines and the secrets. A secret that Paddock chooses
// is saved here before any service is given it, so a run that is cut short loses nothing.
type cluster struct {
	Version int    `json:"version"`
	Kind    string `json:"kind"`
	// First names the machine that has this record.
	First   string `json:"first"`
	Store   string `json:"store"`
	DNSName string `json:"dns_name,omitempty"`

	CA           keypair.Pair `json:"ca"`
	ConsulGossip string       `json:"consul_gossip_key"`
	NomadGossip  string       `json:"nomad_gossip_key"`
	// These four tokens may do anything.
	APIToken       string `json:"api_token"`
	ConsulToken    string `json:"consul_token"`
	NomadToken     string `json:"nomad_token"`
	VaultToken     string `json:"vault_token,omitempty"`
	VaultUnsealKey string `json:"vault_unseal_key,omitempty"`

	Machines map[string]*machine `json:"machines"`
	Tenants  []string            `json:"tenants,omitempty"`

	root root
	lock *flock.Flock
}

// machine is a server if it has an address, and otherwise a node.
type machine struct {
	Address string `json:"address,omitempty"`
	Tokens  tokens `json:"tokens"`
}

func (m *machine) isServer() bool { return m.Address != "" }

// tokens are one machine's own.
type tokens struct {
	ConsulAgent string `json:"consul_agent"`
	// Consul is for a server's allocator, or a node's driver.
	Consul string `json:"consul"`
	// Vault is for renewing the certificate of that allocator or driver.
	Vault string `json:"vault,omitempty"`
	// Nomad is for a server's allocator.
	Nomad string `json:"nomad,omitempty"`
}

func newMachine(address string) *machine {
	return &machine{Address: address, Tokens: tokens{ConsulAgent: uuid.NewString(), Consul: uuid.NewString()}}
}

// openCluster locks the record until close, and reads it. If there is none, First is empty.
func openCluster(r root) (*cluster, error) {
	if err := errors.Join(os.MkdirAll(r.path(ConfigDir), 0o755), os.MkdirAll(r.path(ClusterDir), 0o700)); err != nil {
		return nil, err
	}
	c := &cluster{root: r, lock: flock.New(r.path(ClusterDir), flock.SetFlag(os.O_RDONLY))}
	locked, err := c.lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock %s: %w", c.lock, err)
	}
	if !locked {
		return nil, fmt.Errorf("another `paddock bootstrap` or `paddock configure` is running: it has locked %s", c.lock)
	}
	err = readRecord(r.path(clusterFile), clusterKind, c)
	if errors.Is(err, fs.ErrNotExist) {
		return c, nil
	}
	if err == nil && (c.Machines[c.First] == nil || slices.Contains(slices.Collect(maps.Values(c.Machines)), nil)) {
		err = fmt.Errorf("%s is damaged: a machine is missing", r.path(clusterFile))
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *cluster) close() { _ = c.lock.Close() }

func (c *cluster) save() error { return writeRecord(c.root.path(clusterFile), c) }

// create chooses the secrets of a new cluster.
func (c *cluster) create(name, address, store string) (err error) {
	c.Version, c.Kind, c.First, c.Store = formatVersion, clusterKind, name, store
	c.Machines = map[string]*machine{name: newMachine(address)}
	c.ConsulGossip, c.NomadGossip = base64.StdEncoding.EncodeToString(random(32)), base64.StdEncoding.EncodeToString(random(32))
	c.ConsulToken, c.NomadToken, c.APIToken = uuid.NewString(), uuid.NewString(), "pdk_"+hex.EncodeToString(random(20))
	c.CA, err = newCA()
	return err
}

func random(n int) []byte {
	secret := make([]byte, n)
	_, _ = rand.Read(secret) // never fails
	return secret
}

func (c *cluster) names() []string { return slices.Sorted(maps.Keys(c.Machines)) }

// servers lists the servers' addresses, beginning with the first server's.
func (c *cluster) servers() []string {
	addresses := []string{c.Machines[c.First].Address}
	for _, name := range c.names() {
		if m := c.Machines[name]; m.isServer() && name != c.First {
			addresses = append(addresses, m.Address)
		}
	}
	return addresses
}

// host stands for the servers wherever only one can be named.
func (c *cluster) host() string { return cmp.Or(c.DNSName, c.servers()[0]) }
