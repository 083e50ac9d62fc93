package devcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/devcluster/netns"
	"github.com/paddock-rl/paddock/internal/egress/authority"
	"github.com/paddock-rl/paddock/internal/egress/secret"
	"github.com/paddock-rl/paddock/internal/provision"
)

const (
	driverName = "paddock"
	// nodeMarker tells the descendants of one client from those of another.
	nodeMarker = "PADDOCK_DEV_NODE"
	// jobPorts is how many ports each node can hand to jobs.
	jobPorts = 16
	// driverTimeout is how long the driver may be unhealthy before a start fails.
	driverTimeout = 15 * time.Second

	// What each node claims to have: room for MaxSlots and for other jobs, on any host.
	nodeCPUMHz   = 1_000_000
	nodeMemoryMB = 1 << 20

	// Under a node's own directory.
	nodeDataDir   = "nomad"
	nodeStateDir  = "driver"
	nodePluginDir = "plugins"
)

// Node is a Nomad client with the driver. Its Name is Nomad's name for it.
type Node struct {
	*Process
	// Addr is the URL of the client's own HTTP API.
	Addr string
	// MetricsAddr is the HOST:PORT of the driver's /metrics.
	MetricsAddr string
	// StateDir is the driver's, and DataDir the client's.
	StateDir, DataDir string
	// Namespace is nil without Config.Isolate.
	Namespace *netns.Namespace

	listen         string
	unhealthySince time.Time
}

func (c *Cluster) nomadAgent(name, dataDir, host string, port int) agentconfig.NomadAgent {
	return agentconfig.NomadAgent{Name: name, DataDir: dataDir, Address: host, HTTPPort: port, ConsulAddr: c.ConsulAddr, VaultAddr: c.VaultAddr}
}

func (c *Cluster) prepareNomad(ctx context.Context) error {
	port, err := c.ports.take(3)
	if err != nil {
		return err
	}
	c.NomadAddr = "http://" + hostPort(c.Host, port)
	if c.nomad, err = nomad.NewClient(&nomad.Config{Address: c.NomadAddr, HttpClient: httpClient}); err != nil {
		return err
	}
	config, err := c.writeConfig("nomad", agentconfig.NomadServer{
		NomadAgent: c.nomadAgent("server", c.dir.join(runDir, "nomad"), c.Host, port),
		RPCPort:    port + 1,
		SerfPort:   port + 2,
	}.Encode())
	if err != nil {
		return err
	}
	c.NomadServer = c.newProcess("nomad", func(ctx context.Context) error {
		return provision.CheckSigningKey(ctx, provision.Endpoint{URL: c.NomadAddr, HTTP: httpClient})
	}, c.programs["nomad"], "agent", "-config", config)
	for i := range c.config.Nodes {
		if err := c.prepareNode(ctx, i, hostPort(c.Host, port+1)); err != nil {
			return err
		}
	}
	return nil
}

func (c *Cluster) prepareNode(ctx context.Context, index int, serverAddr string) error {
	name, host := "node-"+strconv.Itoa(index+1), loopback
	port, err := c.ports.take(3 + jobPorts)
	if err != nil {
		return err
	}
	n := &Node{
		StateDir: c.dir.join(nodesDir, name, nodeStateDir),
		DataDir:  c.dir.join(nodesDir, name, nodeDataDir),
	}
	if c.network != nil {
		if n.Namespace, err = c.network.Add(name); err != nil {
			return err
		}
		host = n.Namespace.Addr.String()
	}
	n.Addr, n.listen = "http://"+hostPort(host, port), hostPort(host, port+1)
	n.MetricsAddr = hostPort(host, port+2+jobPorts)
	if c.config.DiskMB > 0 {
		err = mountDisk(ctx, n.StateDir, c.config.DiskMB)
	} else {
		err = c.dir.restoreKept(name)
	}
	if err != nil {
		return err
	}
	pluginDir := c.dir.join(nodesDir, name, nodePluginDir)
	plugins, err := c.linkPlugins(pluginDir, index)
	if err != nil {
		return err
	}
	settings := c.driverConfig(n.StateDir)
	settings.Listen, settings.NodeClass = n.listen, cmp.Or(at(c.config.Classes, index), api.ClassCPU)
	settings.MetricsListen = n.MetricsAddr
	// The nodes share their volumes, as they would on a network file system.
	settings.VolumeDir, settings.RuntimeDir = c.dir.join(volumesDir), c.dir.join(runtimesDir, name)
	if settings.Egress, err = c.egressConfig(name); err != nil {
		return err
	}
	if c.config.Driver != nil {
		c.config.Driver(&settings)
	}
	size := at(c.config.Sizes, index)
	config, err := c.writeConfig(name, append(agentconfig.NomadClient{
		NomadAgent: c.nomadAgent(name, n.DataDir, host, port),
		Servers:    []string{serverAddr},
		PluginDir:  pluginDir,
		MinPort:    port + 2,
		MaxPort:    port + 1 + jobPorts,
		CPUMHz:     cmp.Or(size.CPUMHz, nodeCPUMHz),
		MemoryMB:   cmp.Or(size.MemoryMB, nodeMemoryMB),
		Driver:     settings,

		OtherDrivers: []string{"raw_exec"},
	}.Encode(), plugins...))
	argv := []string{c.programs["nomad"], "agent", "-config", config}
	if n.Namespace != nil {
		argv = n.Namespace.Argv(argv...)
	}
	n.Process = c.newProcess(name, n.ready, argv...)
	n.env = []string{nodeMarker + "=" + n.StateDir}
	c.Nodes = append(c.Nodes, n)
	return err
}

func (c *Cluster) driverConfig(stateDir string) driver.Config {
	return driver.Config{
		StateDir: stateDir,
		Store:    c.dir.join(storeDir),
		Sentry:   c.programs["paddock-sentry"],
		Runsc:    c.programs["runsc"],
		Agent:    c.programs["paddock-guest"],
		QEMU:     c.qemu,
		Spares:   c.config.Spares,
		CacheMB:  c.config.CacheMB,
		Consul:   driver.ConsulConfig{Address: c.ConsulAddr},
		Vault:    secret.Config{Address: c.VaultAddr},
		TLS:      driver.TLSConfig(c.nodeCerts),

		WatchdogSeconds: c.config.WatchdogSeconds,
	}
}

// egressConfig gives a node a new intermediate, under a root that the directory keeps.
func (c *Cluster) egressConfig(name string) (driver.EgressConfig, error) {
	root := authority.Files{CertFile: c.dir.join(certsDir, "egress-root.pem"), KeyFile: c.dir.join(certsDir, "egress-root-key.pem")}
	own := authority.Files{CertFile: c.dir.join(nodesDir, name, "egress.pem"), KeyFile: c.dir.join(nodesDir, name, "egress-key.pem")}
	err := authority.CreateRoot(root)
	if err == nil {
		err = authority.CreateIntermediate(root, own, name)
	}
	return driver.EgressConfig{AllowPrivate: true, CertFile: own.CertFile, KeyFile: own.KeyFile}, err
}

// ready reaches the driver too, since after a restart the server still reports the earlier state. It
// asks the server through the client: a call that succeeds makes the client send its first heartbeat
// now, where it would otherwise wait for up to 10 s.
func (n *Node) ready(ctx context.Context) error {
	var nodes []*nomad.NodeListStub
	if err := call(ctx, http.MethodGet, n.Addr+"/v1/nodes", "", nil, &nodes); err != nil {
		return err
	}
	i := slices.IndexFunc(nodes, func(stub *nomad.NodeListStub) bool { return stub.Name == n.Name })
	if i < 0 || nodes[i].Status != nomad.NodeStatusReady {
		return errors.New("the server does not list it as ready")
	}
	if err := n.checkHealth(nodes[i].Drivers[driverName]); err != nil {
		return err
	}
	return n.CheckDriver(ctx)
}

// CheckDriver passes if the driver listens for allocators, which it does once it has taken over its leases.
func (n *Node) CheckDriver(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", n.listen)
	if err != nil {
		return err
	}
	return conn.Close()
}

func (n *Node) checkHealth(info *nomad.DriverInfo) error {
	if info == nil {
		return errors.New("it has not loaded the driver")
	}
	if info.Healthy {
		n.unhealthySince = time.Time{}
		return nil
	}
	if n.unhealthySince.IsZero() {
		n.unhealthySince = time.Now()
	}
	err := fmt.Errorf("the driver is unhealthy: %s", info.HealthDescription)
	if time.Since(n.unhealthySince) > driverTimeout {
		return final{err}
	}
	return err
}

// PluginPID returns the process that serves the node's driver. It fails while there is none, or
// while Nomad is starting and has several.
func (n *Node) PluginPID() (int, error) {
	var pids []int
	for _, pid := range processesWith(nodeMarker + "=" + n.StateDir) {
		if argv := commandLine(pid); len(argv) > 0 && filepath.Base(argv[0]) == agentconfig.PluginFile {
			pids = append(pids, pid)
		}
	}
	if len(pids) != 1 {
		return 0, fmt.Errorf("%s has %d plugin processes", n.Name, len(pids))
	}
	return pids[0], nil
}

// Size is what a node offers to Nomad's scheduler. A zero field is as good as boundless.
type Size struct{ CPUMHz, MemoryMB int }

// Plugin is one more Nomad plugin, such as a device plugin.
type Plugin struct {
	// Path is its program. Nomad knows the plugin by the file's name.
	Path string
	// Config is the HCL inside its config block.
	Config string
	// Nodes are the indexes, in Cluster.Nodes, of those that load it. Nil means all.
	Nodes []int
}

var plainName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]*$`)

// checkNodes refuses settings for nodes that do not exist.
func (c Config) checkNodes() error {
	if most := max(len(c.Classes), len(c.Sizes)); most > c.Nodes {
		return fmt.Errorf("there are classes or sizes for %d nodes, and only %d nodes", most, c.Nodes)
	}
	for _, class := range c.Classes {
		if class != "" && !plainName.MatchString(class) {
			return fmt.Errorf("the node class %q must be made of letters, digits, - and _", class)
		}
	}
	if c.Slots > 0 && len(c.Classes) == c.Nodes && !slices.Contains(c.Classes, api.ClassCPU) && !slices.Contains(c.Classes, "") {
		return fmt.Errorf("the pool %s needs a node of the class %s", api.DefaultPool, api.ClassCPU)
	}
	for _, plugin := range c.Plugins {
		if !plainName.MatchString(filepath.Base(plugin.Path)) {
			return fmt.Errorf("the name of the plugin %q must be made of letters, digits, - and _", plugin.Path)
		}
		if slices.ContainsFunc(plugin.Nodes, func(i int) bool { return i < 0 || i >= c.Nodes }) {
			return fmt.Errorf("the plugin %s is for the nodes %v, which must be from 0 to %d", plugin.Path, plugin.Nodes, c.Nodes-1)
		}
	}
	return nil
}

// at is the zero value past the end of list.
func at[T any](list []T, i int) (item T) {
	if i < len(list) {
		item = list[i]
	}
	return item
}

// linkPlugins fills a node's plugin directory, and returns the blocks for all in it but the driver.
func (c *Cluster) linkPlugins(dir string, node int) (blocks []byte, err error) {
	err = errors.Join(os.MkdirAll(dir, 0o700), os.Symlink(c.programs[agentconfig.PluginFile], filepath.Join(dir, agentconfig.PluginFile)))
	if err != nil {
		return nil, err
	}
	for _, plugin := range c.config.Plugins {
		if plugin.Nodes != nil && !slices.Contains(plugin.Nodes, node) {
			continue
		}
		path, err := filepath.Abs(plugin.Path)
		if err == nil {
			_, err = exec.LookPath(path)
		}
		if err == nil {
			err = os.Symlink(path, filepath.Join(dir, filepath.Base(path)))
		}
		if err != nil {
			return nil, fmt.Errorf("add a plugin: %w", err)
		}
		blocks = fmt.Appendf(blocks, "plugin %q {\n  config {\n%s\n  }\n}\n", filepath.Base(path), plugin.Config)
	}
	return blocks, nil
}

// mountDisk puts a new file system at dir. It lies in a sparse file, and its loop device goes with the mount.
func mountDisk(ctx context.Context, dir string, sizeMB int) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	image := dir + ".img"
	for _, argv := range [][]string{
		// With no blocks kept for root, a full disk is full for the driver.
		{"mkfs.ext4", "-q", "-m", "0", "-O", "^has_journal", image, strconv.Itoa(sizeMB) + "M"},
		{"mount", "-o", "loop,noinit_itable,nobarrier", image, dir},
	} {
		if out, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("make a node's disk: %s: %w: %s", argv[0], err, strings.TrimSpace(string(out)))
		}
	}
	return os.Chmod(dir, 0o700)
}
