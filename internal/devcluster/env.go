package devcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/atomicfile"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

// marker is set to the cluster's directory for each child. Plugins, executors and tasks inherit it,
// which is how they are found once their parents are gone.
const marker = "PADDOCK_DEV_CLUSTER"

// findPrograms returns the absolute path of each program that a cluster runs, by name.
func findPrograms(ctx context.Context, dir string) (map[string]string, error) {
	if dir == "" {
		self, err := os.Executable()
		if err != nil {
			return nil, err
		}
		dir = filepath.Dir(self)
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	programs := map[string]string{}
	for _, name := range []string{"paddock", "paddock-guest", "paddock-sentry", agentconfig.PluginFile} {
		if programs[name], err = toolchain.FromEnv().Own(ctx, dir, name); err != nil {
			return nil, err
		}
	}
	others := slices.Clone(toolchain.Programs)
	if toolchain.FromEnv().Runsc != "" {
		others = append(others, "runsc")
	}
	for _, name := range others {
		if programs[name], err = toolchain.FromEnv().Get(ctx, name); err != nil {
			return nil, err
		}
	}
	// PATH may lead through another cluster's links, or through our predecessor's.
	for name, path := range programs {
		resolved, err := filepath.EvalSymlinks(path)
		if err != nil {
			return nil, err
		}
		if filepath.Base(resolved) == name {
			programs[name] = resolved
		}
	}
	return programs, nil
}

// foreign says whether an entry of an environment could point a client or an agent at another cluster.
func foreign(entry string) bool {
	prefixes := []string{"NOMAD_", "CONSUL_", "VAULT_", "PADDOCK_ADDR=", "PADDOCK_TOKEN=", "NOTIFY_SOCKET="}
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
}

// UnsetForeignEnv removes such entries from this process's environment. The client libraries of Consul,
// Nomad and Vault would otherwise take TLS settings and tokens that are meant for another cluster.
func UnsetForeignEnv() {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); foreign(entry) {
			_ = os.Unsetenv(name)
		}
	}
}

func (c *Cluster) childEnv() []string {
	env := append(slices.DeleteFunc(os.Environ(), foreign), marker+"="+c.Dir, "CHECKPOINT_DISABLE=1", "PATH="+c.path())
	if sockets, err := os.Readlink(c.dir.join(socketsDir)); err == nil {
		env = append(env, "PLUGIN_UNIX_SOCKET_DIR="+sockets)
	}
	return append(env, c.config.Env...)
}

func (c *Cluster) path() string {
	return strings.TrimSuffix(c.dir.join(binDir)+":"+os.Getenv("PATH"), ":")
}

// Env returns KEY=value entries that point paddock, nomad, consul, vault and E2B's SDKs at the cluster,
// put the programs on PATH, and give the job files in jobs/ their variables.
func (c *Cluster) Env() []string {
	var metrics []string
	for _, n := range c.Nodes {
		metrics = append(metrics, n.MetricsAddr)
	}
	return []string{
		"PADDOCK_ADDR=" + c.Addr,
		"PADDOCK_TOKEN=" + c.Token,
		"PADDOCK_NODE_METRICS=" + strings.Join(metrics, " "),
		"E2B_API_URL=" + c.Addr,
		"E2B_SANDBOX_URL=" + c.Addr,
		"E2B_VOLUME_API_URL=" + c.Addr,
		"E2B_DOMAIN=" + e2bDomain(c.Addr),
		"E2B_API_KEY=e2b_" + strings.TrimPrefix(c.Token, "pdk_"), // older SDKs refuse any other prefix
		"NOMAD_ADDR=" + c.NomadAddr,
		"CONSUL_HTTP_ADDR=" + c.ConsulAddr,
		"VAULT_ADDR=" + c.VaultAddr,
		"VAULT_TOKEN=" + c.VaultToken,
		"PATH=" + c.path(),
		"CHECKPOINT_DISABLE=1",
		"NOMAD_VAR_paddock_token=" + c.Token,
		"NOMAD_VAR_paddock_certs=" + c.dir.join(certsDir),
		"NOMAD_VAR_paddock_consul_addr=" + c.ConsulAddr,
		"NOMAD_VAR_paddock_nomad_addr=" + c.NomadAddr,
		"NOMAD_VAR_paddock_store=" + c.dir.join(storeDir),
		"NOMAD_VAR_paddock_build_pool=" + PoolJob,
	}
}

// e2bDomain needs no DNS, since curl and browsers take every name under localhost for loopback.
func e2bDomain(addr string) string {
	return "localhost" + addr[strings.LastIndex(addr, ":"):]
}

// EnvFile is the path of a shell script that exports Env.
func (c *Cluster) EnvFile() string {
	return c.dir.join(envFile)
}

func (c *Cluster) writeEnv() error {
	var script strings.Builder
	for _, entry := range c.Env() {
		name, value, _ := strings.Cut(entry, "=")
		word := ShellQuote(value)
		if name == "PATH" { // the reader keeps its own, which may have a virtual environment that this process lacks
			word = ShellQuote(c.dir.join(binDir)) + `"${PATH:+:$PATH}"`
		}
		fmt.Fprintf(&script, "export %s=%s\n", name, word)
	}
	return atomicfile.Write(c.dir.join(envFile), []byte(script.String()), 0o600)
}

// ShellQuote makes s one word of a POSIX shell.
func ShellQuote(s string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:"
	if s != "" && strings.Trim(s, plain) == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// findQEMU returns the nodes' qemu block. It installs nothing, since most clusters never run a microVM.
func findQEMU(agent string) (*driver.QEMUConfig, error) {
	cache := toolchain.FromEnv()
	program, err := cache.FindQEMU()
	var kernel string
	if err == nil {
		kernel, err = cache.FindKernel()
	}
	if errors.Is(err, toolchain.ErrMissing) {
		return nil, errors.New("QEMU or the guest kernel is not installed: run `paddock setup`")
	} else if err != nil {
		return nil, err
	}
	// It must be of the same build as the agent.
	init, err := exec.LookPath(filepath.Join(filepath.Dir(agent), "paddock-init"))
	if err != nil {
		return nil, fmt.Errorf("paddock-init is not in %s: run `make build`", filepath.Dir(agent))
	}
	return &driver.QEMUConfig{Root: program.Root, Binary: program.Binary, Kernel: kernel, Init: init, AllowEmulation: true}, nil
}

// QEMU returns the nodes' qemu block, which is nil with NoMicroVMs, and the path of their agent.
func (c *Cluster) QEMU() (block *driver.QEMUConfig, agent string) {
	return c.qemu, c.programs["paddock-guest"]
}
