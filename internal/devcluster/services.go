package devcluster

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"

	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/provision"
)

// httpClient keeps no connection, so that it has none to a process that was killed.
// The clients of Consul and Vault are not used here, because they read their caller's environment.
var httpClient = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

// call sends in and reads out as JSON. Either may be nil.
func call(ctx context.Context, method, url, token string, in, out any) error {
	return provision.Endpoint{URL: url, Token: token, HTTP: httpClient}.Call(ctx, method, "", in, out)
}

// writeConfig returns the path of the file.
func (c *Cluster) writeConfig(name string, content []byte) (string, error) {
	path := c.dir.join(runDir, name+".hcl")
	return path, os.WriteFile(path, content, 0o600)
}

func (c *Cluster) prepareConsul() error {
	// Consul's data names its address. It works on another, but goes on listing the old one as its peer.
	port, err := c.ports.retake(c.dir.state.ConsulPort, 3)
	if err != nil {
		return err
	}
	c.dir.state.ConsulPort = port
	if err := c.dir.save(); err != nil {
		return err
	}
	c.ConsulAddr = hostPort(c.Host, port)
	major, minor, err := c.consulVersion()
	if err != nil {
		return err
	}
	config, err := c.writeConfig("consul", agentconfig.Consul{
		DataDir:     c.dir.join(consulDir),
		Address:     c.Host,
		HTTPAddress: c.Host,
		HTTPPort:    port,
		RPCPort:     port + 1,
		SerfPort:    port + 2,
		HasGRPCTLS:  major > 1 || minor >= 14,
	}.Encode())
	// A consistent read needs a leader that has caught up with its log.
	c.Consul = c.newProcess("consul", func(ctx context.Context) error {
		return call(ctx, http.MethodGet, "http://"+c.ConsulAddr+"/v1/catalog/nodes?consistent", "", nil, nil)
	}, c.programs["consul"], "agent", "-config-file", config)
	return err
}

func (c *Cluster) consulVersion() (major, minor int, err error) {
	out, err := exec.Command(c.programs["consul"], "version").Output()
	if err == nil {
		_, err = fmt.Sscanf(string(out), "Consul v%d.%d", &major, &minor)
	}
	if err != nil {
		return 0, 0, fmt.Errorf("read the version of %s: %w", c.programs["consul"], err)
	}
	return major, minor, nil
}

// StartAllocator starts one more allocator, and returns it with its URL.
func (c *Cluster) StartAllocator(ctx context.Context) (*Process, string, error) {
	p, addr, err := c.prepareAllocator()
	if err != nil {
		return nil, "", err
	}
	return p, addr, p.Start(ctx)
}

func (c *Cluster) prepareAllocator() (*Process, string, error) {
	port, err := c.ports.take(1)
	if err != nil {
		return nil, "", err
	}
	name, addr := "allocator", "http://"+hostPort(loopback, port)
	if c.Allocator != nil {
		name = fmt.Sprintf("allocator-%d", port)
	}
	args := append([]string{
		c.programs["paddock"], "allocator",
		"--listen", hostPort(loopback, port),
		"--consul", c.ConsulAddr,
		"--nomad", c.NomadAddr,
		"--node-ca", c.allocatorCerts.CAFile,
		"--node-cert", c.allocatorCerts.CertFile,
		"--node-key", c.allocatorCerts.KeyFile,
		"--store", c.dir.join(storeDir),
		"--build-pool", PoolJob,
		"--e2b-domain", e2bDomain(addr),
	}, c.config.AllocatorArgs...)
	p := c.newProcess(name, func(ctx context.Context) error {
		return call(ctx, http.MethodGet, addr+"/healthz", "", nil, nil)
	}, args...)
	p.env = []string{"PADDOCK_TOKEN=" + c.Token}
	return p, addr, nil
}
