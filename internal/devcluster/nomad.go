package devcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strconv"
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
