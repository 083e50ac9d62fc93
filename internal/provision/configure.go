package provision

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/egress/secret"
	"github.com/paddock-rl/paddock/internal/pki"
	"github.com/paddock-rl/paddock/internal/pki/keypair"
	"github.com/paddock-rl/paddock/internal/store"
)

// The roles of a machine. That of a node is also its class in Nomad.
const (
	Server = "server"
	CPU    = "cpu"
	GPU    = "gpu"
)

// Machine is what an operator says of one machine. Errors name its fields as `paddock configure` does.
type Machine struct {
	// Root, if set, goes before every path that Paddock uses.
	Root          string
	Role, Address string
	// JoinFile is from Bootstrap. A server without one is the first, and needs the next three.
	JoinFile             string
	Name, Store, DNSName string
	// HasGRPCTLS is that of agentconfig.Consul.
	HasGRPCTLS bool

	// Driver has a node's own settings. Its addresses, credentials, store and state are filled in.
	Driver                     driver.Config
	ReservedMB                 int
	OtherDrivers, OtherPlugins []string
}

// Configure writes a machine's configuration, and returns the files' paths. It starts nothing and is
// safe to repeat. On the first server, the first run also chooses the cluster's secrets.
func Configure(m Machine) ([]string, error) {
	r, err := newRoot(m.Root)
	if err == nil {
		err = m.check()
	}
	if err != nil {
		return nil, err
	}
	var j join
	var managementToken string
	if m.JoinFile != "" {
		j, err = m.checkJoin(r)
	} else {
		j, managementToken, err = m.configureFirst(r)
	}
	if err != nil {
		return nil, err
	}

	files := j.serviceFiles(r)
	files[caFile] = []byte(j.CA)
	pair := func(name string, p keypair.Pair) (certFile, keyFile string) {
		certFile, keyFile = tlsDir+"/"+name+".pem", tlsDir+"/"+name+"-key.pem"
		files[certFile], files[keyFile] = []byte(p.Cert), []byte(p.Key)
		return r.path(certFile), r.path(keyFile)
	}
	forConsul := agentconfig.Security{CAFile: r.path(caFile)}
	forConsul.CertFile, forConsul.KeyFile = pair("agent", j.Agent)
	forNomad := forConsul
	forConsul.GossipKey, forNomad.GossipKey = j.ConsulGossip, j.NomadGossip

	files[ConfigDir+"/consul.d/paddock.hcl"] = agentconfig.Consul{
		Name: j.Name, Address: m.Address, DataDir: r.path(StateDir, "consul"),
		HTTPPort: consulHTTPPort, RPCPort: consulRPCPort, SerfPort: consulSerfPort, HasGRPCTLS: m.HasGRPCTLS,
		Client: !j.isServer(), Join: j.peers(hostPort, consulSerfPort),
		Security: &forConsul, Token: j.Tokens.ConsulAgent, ManagementToken: managementToken,
	}.Encode()
	nomad := agentconfig.NomadAgent{
		Name: j.Name, Address: m.Address, DataDir: r.path(StateDir, "nomad"), HTTPPort: nomadHTTPPort,
		ConsulAddr: localConsul, ConsulToken: j.Tokens.ConsulAgent, VaultAddr: j.VaultAddr, Security: &forNomad,
	}
	const nomadFile = ConfigDir + "/nomad.d/paddock.hcl"
	if j.isServer() {
		pair("api", j.API)
		files[ConfigDir+"/token"] = []byte(j.APIToken + "\n")
		files[nomadFile] = agentconfig.NomadServer{
			NomadAgent: nomad, RPCPort: nomadRPCPort, SerfPort: nomadSerfPort, Join: j.peers(hostPort, nomadSerfPort),
		}.Encode()
		vault := agentconfig.Vault{
			Address: m.Address, Port: vaultPort, DataDir: r.path(StateDir, "vault"),
			Security: &forNomad, RaftName: j.Name, Join: j.peers(https, vaultPort),
		}
		files[ConfigDir+"/vault.d/paddock.hcl"] = vault.Encode()
		// Vault alone does not make its directory.
		err = errors.Join(os.MkdirAll(r.path(StateDir), 0o755), os.MkdirAll(vault.DataDir, 0o700))
	} else {
		settings := m.driverConfig(r, j)
		settings.Egress.CertFile, settings.Egress.KeyFile = pair("egress", j.Egress)
		files[nomadFile] = agentconfig.NomadClient{
			NomadAgent: nomad, Servers: j.peers(hostPort, nomadRPCPort), PluginDir: r.path(PluginDir),
			MinPort: minJobPort, MaxPort: maxJobPort, ReservedMB: m.ReservedMB,
			Driver: settings, OtherDrivers: m.OtherDrivers, OtherPlugins: m.OtherPlugins,
		}.Encode()
		err = settings.Validate()
	}
	if err != nil {
		return nil, err
	}
	return r.writeAll(files)
}

func (m Machine) check() error {
	switch {
	case !slices.Contains([]string{Server, CPU, GPU}, m.Role):
		return fmt.Errorf("--role must be %s, %s or %s, not %.80q", Server, CPU, GPU, m.Role)
	case m.ReservedMB < 0:
		return fmt.Errorf("--reserved-mb must not be negative, and is %d", m.ReservedMB)
	case m.JoinFile == "" && m.Role != Server:
		return errors.New("a node needs --join, with the file that `paddock bootstrap --node NAME` writes on the first server")
	case m.JoinFile != "" && m.Name+m.Store+m.DNSName != "":
		return errors.New("--name, --store and --dns-name are for the first server; a join file has them")
	}
	return cmp.Or(checkAddress("--address", m.Address), checkPrograms("--allow-driver", m.OtherDrivers), checkPrograms("--plugin", m.OtherPlugins))
}

// checkJoin reads the join file, and refuses one that is for another machine or another cluster.
func (m Machine) checkJoin(r root) (join, error) {
	j, err := readJoin(m.JoinFile)
	switch {
	case err != nil:
		return j, err
	case j.isServer() && m.Role != Server:
		return j, fmt.Errorf("%s is for the server %s, not for a node", m.JoinFile, j.Name)
	case !j.isServer() && m.Role == Server:
		return j, fmt.Errorf("%s is for the node %s, not for a server", m.JoinFile, j.Name)
	case j.isServer() && j.Address != m.Address:
		return j, fmt.Errorf("%s is for the server at %s, not at %s", m.JoinFile, j.Address, m.Address)
	case exists(r.path(clusterFile)):
		return j, errors.New("this machine is a cluster's first server, and takes no --join")
	}
	if ca, err := os.ReadFile(r.path(caFile)); err == nil && string(ca) != j.CA {
		return j, fmt.Errorf("this machine belongs to another cluster: stop its services, and remove %s and %s", r.path(ConfigDir), r.path(StateDir))
	}
	return j, nil
}

// configureFirst makes or checks the cluster's record on the first server, and returns that server's part of it.
func (m Machine) configureFirst(r root) (j join, managementToken string, err error) {
	if err := cmp.Or(checkName("--name", m.Name), checkStore(m.Store)); err != nil {
		return j, "", err
	}
	if m.DNSName != "" {
		if err := checkDNSName("--dns-name", m.DNSName); err != nil {
			return j, "", err
		}
	}
	if !exists(r.path(clusterFile)) && exists(r.path(caFile)) {
		return j, "", fmt.Errorf("this machine is in a cluster already: give --join, or on the first server restore %s", r.path(clusterFile))
	}
	c, err := openCluster(r)
	if err != nil {
		return j, "", err
	}
	defer c.close()
	if c.First == "" {
		if err := c.create(m.Name, m.Address, m.Store); err != nil {
			return j, "", err
		}
	}
	if address := c.servers()[0]; m.Name != c.First || m.Address != address || m.Store != c.Store {
		return j, "", fmt.Errorf("this cluster began with --name %s --address %s --store %s, and its data depends on them", c.First, address, c.Store)
	}
	c.DNSName = cmp.Or(m.DNSName, c.DNSName)
	if err := c.save(); err != nil {
		return j, "", err
	}
	j, err = c.join(c.First)
	return j, c.ConsulToken, err
}

func (m Machine) driverConfig(r root, j join) driver.Config {
	settings := m.Driver
	settings.StateDir, settings.Store = r.path(StateDir, "driver"), j.Store
	settings.Listen, settings.NodeClass = hostPort(m.Address, driverPort), m.Role
	settings.MetricsListen = hostPort(m.Address, driverMetricsPort)
	settings.Consul = driver.ConsulConfig{Address: localConsul, Token: j.Tokens.Consul}
	settings.Vault = secret.Config{Address: j.VaultAddr, CAFile: r.path(caFile)}
	settings.TLS = driver.TLSConfig(pki.Files(r.path(StateDir, "tls")))
	return settings
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

var (
	// namePattern fits a Consul node, a Nomad namespace, the names of their policies, and a file.
	namePattern    = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)
	programPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)
)

func checkName(flag, name string) error {
	if !namePattern.MatchString(name) {
		return fmt.Errorf("%s %.80q must be 1 to 63 lower-case letters, digits and inner hyphens", flag, name)
	}
	return nil
}

func checkDNSName(flag, name string) error {
	_, notAddress := netip.ParseAddr(name)
	for label := range strings.SplitSeq(name, ".") {
		if !namePattern.MatchString(label) || notAddress == nil {
			return fmt.Errorf("%s %.80q must be a host name in lower case", flag, name)
		}
	}
	return nil
}

func checkAddress(flag, address string) error {
	ip, err := netip.ParseAddr(address)
	if err != nil || !ip.Is4() || !ip.IsGlobalUnicast() {
		return fmt.Errorf("%s %.80q must be the IPv4 address at which the other machines reach that one", flag, address)
	}
	return nil
}

// checkText refuses what a file of variables has no way to hold.
func checkText(flag, text string) error {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
		return fmt.Errorf("%s %.80q must be UTF-8 with no control character", flag, text)
	}
	return nil
}

func checkStore(location string) error {
	if !filepath.IsAbs(location) && !strings.HasPrefix(location, "s3://") && !strings.HasPrefix(location, "file:///") {
		return fmt.Errorf("--store %.80q must be an s3:// URL, or the absolute path of a directory that every machine mounts", location)
	}
	if err := store.CheckLocation(location); err != nil {
		return fmt.Errorf("--store: %w", err)
	}
	return checkText("--store", location)
}

func checkPrograms(flag string, names []string) error {
	for _, name := range names {
		if !programPattern.MatchString(name) {
			return fmt.Errorf("%s %.80q must be one name of letters, digits and . _ -", flag, name)
		}
	}
	return nil
}
