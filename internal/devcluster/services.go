package devcluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"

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

func (c *Cluster) prepareConsul(ctx context.Context) error {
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
	hasGRPCTLS, err := agentconfig.ConsulHasGRPCTLS(ctx, c.programs["consul"])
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
		HasGRPCTLS:  hasGRPCTLS,
	}.Encode())
	// A consistent read needs a leader that has caught up with its log.
	c.Consul = c.newProcess("consul", func(ctx context.Context) error {
		return call(ctx, http.MethodGet, "http://"+c.ConsulAddr+"/v1/catalog/nodes?consistent", "", nil, nil)
	}, c.programs["consul"], "agent", "-config-file", config)
	return err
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

type object = map[string]any

// prepareVault keeps Vault's data in files, so that secrets and tokens survive a restart of the
// process. The key is only in our memory, and so they do not survive the cluster.
func (c *Cluster) prepareVault() error {
	port, err := c.ports.take(1)
	if err != nil {
		return err
	}
	c.VaultAddr = "http://" + hostPort(c.Host, port)
	config, err := c.writeConfig("vault", agentconfig.Vault{DataDir: c.dir.join(runDir, "vault"), Address: c.Host, Port: port}.Encode())

	var key string
	c.Vault = c.newProcess("vault", func(ctx context.Context) error {
		if key == "" {
			var reply struct {
				Keys      []string `json:"keys"`
				RootToken string   `json:"root_token"`
			}
			if err := call(ctx, http.MethodPut, c.VaultAddr+"/v1/sys/init", "", object{"secret_shares": 1, "secret_threshold": 1}, &reply); err != nil {
				return err
			}
			if len(reply.Keys) != 1 {
				return final{errors.New("it gave no key to unseal it with")}
			}
			key, c.VaultToken = reply.Keys[0], reply.RootToken
		}
		if err := call(ctx, http.MethodPut, c.VaultAddr+"/v1/sys/unseal", "", object{"key": key}, nil); err != nil {
			return err
		}
		return call(ctx, http.MethodGet, c.VaultAddr+"/v1/sys/health", "", nil, nil)
	}, c.programs["vault"], "server", "-config", config)
	return err
}

// trustNomad lets tasks log in to Vault with their workload identity, and read their job's secrets.
func (c *Cluster) trustNomad(ctx context.Context) error {
	vault := provision.Endpoint{URL: c.VaultAddr, Token: c.VaultToken, HTTP: httpClient}
	if err := provision.TrustNomad(ctx, vault, c.NomadAddr, ""); err != nil {
		return fmt.Errorf("set up Vault: %w", err)
	}
	return nil
}

// Ports come from below the kernel's range for outgoing connections and Nomad's for jobs, so that
// nothing takes one by chance while its owner is down.
const (
	firstPort = 10000
	portCount = 10000
)

// ports reserves loopback ports against other clusters. A reservation is an abstract Unix socket,
// which has the same scope as the port and goes away with this process. Package toolchaintest
// reserves its servers' ports under the same names.
type ports struct {
	mu       sync.Mutex
	reserved []io.Closer
}

// take reserves count free ports in a row, and returns the first.
func (p *ports) take(count int) (int, error) { return p.retake(0, count) }

// retake is take, but starts at first if those ports are free.
func (p *ports) retake(first, count int) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var err error
	for try := range 200 {
		if try > 0 || first < firstPort {
			first = firstPort + rand.IntN(portCount-count)
		}
		var held []io.Closer
		if held, err = reserveRange(first, count); err == nil {
			p.reserved = append(p.reserved, held...)
			return first, nil
		}
	}
	return 0, fmt.Errorf("find %d free ports from %d to %d: %w", count, firstPort, firstPort+portCount-1, err)
}

func (p *ports) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	closeAll(p.reserved)
	p.reserved = nil
}

func reserveRange(first, count int) (held []io.Closer, err error) {
	for port := first; port < first+count; port++ {
		reservation, err := net.Listen("unix", "@paddock-test-port-"+strconv.Itoa(port))
		if err == nil {
			held = append(held, reservation)
			err = checkFree(port)
		}
		if err != nil {
			closeAll(held)
			return nil, err
		}
	}
	return held, nil
}

// checkFree tries UDP too, which gossip uses.
func checkFree(port int) error {
	tcp, err := net.Listen("tcp4", hostPort(loopback, port))
	if err != nil {
		return err
	}
	defer tcp.Close()
	udp, err := net.ListenPacket("udp4", hostPort(loopback, port))
	if err != nil {
		return err
	}
	return udp.Close()
}

func closeAll(closers []io.Closer) {
	for _, closer := range closers {
		_ = closer.Close()
	}
}

const loopback = "127.0.0.1"

func hostPort(host string, port int) string {
	return net.JoinHostPort(host, strconv.Itoa(port))
}
