// Package provision makes real machines a cluster. Configure writes one machine's configuration.
// Bootstrap, on the first server, prepares Vault and the ACLs and writes what other machines join with.
package provision

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gofrs/flock"
	"github.com/google/uuid"

	"github.com/paddock-rl/paddock/internal/atomicfile"
	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

// Where things lie on a machine. deploy/provision.sh and the units in deploy/systemd agree with these.
const (
	ConfigDir = "/etc/paddock"
	StateDir  = "/var/lib/paddock"
	PluginDir = "/usr/lib/paddock/plugins"
	// ClusterDir, on the first server, has every secret of the cluster.
	ClusterDir = ConfigDir + "/cluster"
	JoinDir    = ClusterDir + "/join"

	tlsDir = ConfigDir + "/tls"
	caFile = tlsDir + "/ca.pem"
)

const (
	nomadHTTPPort, nomadRPCPort, nomadSerfPort    = 4646, 4647, 4648
	consulHTTPPort, consulRPCPort, consulSerfPort = 8500, 8300, 8301
	vaultPort                                     = 8200
	apiPort, driverPort, driverMetricsPort        = 4680, 4681, 4682
	minJobPort, maxJobPort                        = 20000, 32000

	localConsul = "127.0.0.1:8500"

	// formatVersion is that of the cluster's record and of join files.
	formatVersion = 1
)

func hostPort(host string, port int) string { return fmt.Sprintf("%s:%d", host, port) }

func https(host string, port int) string { return "https://" + hostPort(host, port) }

// root is the absolute directory that stands for "/".
type root string

func newRoot(dir string) (root, error) {
	if dir == "" {
		return "/", nil
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return root(dir), checkText("--root", dir)
}

func (r root) path(names ...string) string {
	return filepath.Join(append([]string{string(r)}, names...)...)
}

// writeAll writes files by their names under the root, and returns their paths. Only a CA's certificate is for all to read.
func (r root) writeAll(files map[string][]byte) (paths []string, _ error) {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		mode := fs.FileMode(0o600)
		if name == caFile {
			mode = 0o644
		}
		if err := writeFile(r.path(name), files[name], mode); err != nil {
			return nil, err
		}
		paths = append(paths, r.path(name))
	}
	return paths, nil
}

// writeFile replaces a file, and makes its directory if need be.
func writeFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(path, data, mode)
}

func writeRecord(path string, record any) error {
	data, err := json.MarshalIndent(record, "", "  ")
	if err != nil {
		return err
	}
	return writeFile(path, append(data, '\n'), 0o600)
}

// readRecord reads a file of writeRecord, which must be of the given kind.
func readRecord(path, kind string, record any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var head struct {
		Version int    `json:"version"`
		Kind    string `json:"kind"`
	}
	if err := json.Unmarshal(data, &head); err != nil || head.Kind != kind {
		return fmt.Errorf("%s is damaged, or is no %s file", path, kind)
	}
	if head.Version != formatVersion {
		return fmt.Errorf("%s has version %d, and this program reads version %d: upgrade it", path, head.Version, formatVersion)
	}
	if err := json.Unmarshal(data, record); err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

// inQuotes escapes what a shell and systemd both give a meaning to between double quotes.
var inQuotes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "$", `\$`, "`", "\\`")

// envFile writes each variable on a line that starts with prefix: "export " for a shell, nothing for systemd.
func envFile(prefix string, variables map[string]string) []byte {
	var file bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		fmt.Fprintf(&file, "%s%s=\"%s\"\n", prefix, name, inQuotes.Replace(variables[name]))
	}
	return file.Bytes()
}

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
