package driver

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path"
	"path/filepath"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/egress/secret"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Config is the plugin's block in the Nomad agent's configuration.
type Config struct {
	// StateDir holds the node's leases, sandboxes and caches.
	StateDir string `msgpack:"state_dir"`
	// Listen is where allocators reach the node. Without it the node runs no pool.
	Listen string `msgpack:"listen"`
	// Advertise is Listen as allocators see it, if that differs.
	Advertise string `msgpack:"advertise"`
	// MetricsListen is where Prometheus reaches the node, in plain HTTP and with no token. Without it the node serves no metrics.
	MetricsListen string `msgpack:"metrics_listen"`
	// NodeClass repeats the client's node_class, which Nomad does not pass on.
	NodeClass string `msgpack:"node_class"`
	// Store is a directory or a bucket's URL.
	Store string `msgpack:"store"`
	// StoreKey is the path in Vault of the key that encrypts the store, read with the agent's VAULT_TOKEN.
	StoreKey string `msgpack:"store_key"`
	// Sentry and Agent are the paths of paddock-sentry and paddock-guest.
	Sentry string `msgpack:"sentry"`
	Agent  string `msgpack:"agent"`
	// Runsc is the path of a release of gVisor to run in place of paddock-sentry.
	Runsc string `msgpack:"runsc"`
	// GVisorPlatform is "systrap", the default, or "kvm".
	GVisorPlatform string `msgpack:"gvisor_platform"`
	// NvidiaCLI is the path of nvidia-container-cli, which finds GPUs by their UUIDs. The default is on PATH.
	NvidiaCLI string `msgpack:"nvidia_cli"`
	// QEMU is nil on a node that runs no microVMs.
	QEMU *QEMUConfig `msgpack:"qemu"`
	// RuntimeDir holds copies of the runtimes' programs, also of earlier ones that snapshots need. The default is in StateDir.
	RuntimeDir string `msgpack:"runtime_dir"`
	// VolumeDir holds the leases' volumes. Without it the node takes no lease that has one.
	VolumeDir string `msgpack:"volume_dir"`
	// TrajectoryMB bounds what is recorded of a lease while it is on this node. DisableTrajectories records nothing.
	TrajectoryMB        int  `msgpack:"trajectory_mb"`
	DisableTrajectories bool `msgpack:"disable_trajectories"`
	// Spares is how many sandboxes the node keeps ready for resets, beyond one for each free slot.
	Spares int `msgpack:"spares"`
	// WatchdogSeconds is how long an agent may take over a call that it should answer at once.
	WatchdogSeconds int `msgpack:"watchdog_seconds"`
	// GradingMemoryMB bounds the memory limits of the sandboxes that grades hold at once, which take no slot.
	// The default is a quarter of the machine's memory.
	GradingMemoryMB int `msgpack:"grading_memory_mb"`
	// CacheMB bounds the templates kept on the node. Their snapshots, and those of leases, each get a quarter as much.
	CacheMB int           `msgpack:"cache_mb"`
	Consul  ConsulConfig  `msgpack:"consul"`
	TLS     TLSConfig     `msgpack:"tls"`
	Egress  EgressConfig  `msgpack:"egress"`
	Vault   secret.Config `msgpack:"vault"`
}

// QEMUConfig is the block that lets a node run microVMs.
type QEMUConfig = runtimes.QEMUConfig

// EgressConfig is what the operator decides about sandboxes' connections.
type EgressConfig struct {
	// AllowPrivate lets jobs use resolve, ca_file and private CIDRs, which reach the node's own
	// network and files.
	AllowPrivate bool `msgpack:"allow_private"`
	// Proxy and ProxyResolves are those of egress.Options.
	Proxy         string `msgpack:"proxy"`
	ProxyResolves bool   `msgpack:"proxy_resolves"`
	// CertFile and KeyFile are this node's intermediate under the cluster's root. Secrets need them.
	CertFile string `msgpack:"cert_file"`
	KeyFile  string `msgpack:"key_file"`
}

// ConsulConfig says how to reach the local Consul agent. Empty fields follow CONSUL_* variables.
type ConsulConfig struct {
	Address  string `msgpack:"address"`
	Token    string `msgpack:"token"`
	CAFile   string `msgpack:"ca_file"`
	CertFile string `msgpack:"cert_file"`
	KeyFile  string `msgpack:"key_file"`
}

// TLSConfig names the files that the node proves itself with, and checks allocators against.
type TLSConfig struct {
	CAFile   string `msgpack:"ca_file"`
	CertFile string `msgpack:"cert_file"`
	KeyFile  string `msgpack:"key_file"`
}

// TaskConfig is the config block of a task in a job.
type TaskConfig struct {
	// Pool makes the task a slot of that pool. Without it the task runs Command with Args.
	Pool     string   `msgpack:"pool" json:"pool,omitempty"`
	Runtime  string   `msgpack:"runtime" json:"runtime"`
	Template string   `msgpack:"template" json:"template"`
	VCPUs    int      `msgpack:"vcpus" json:"vcpus"`
	DiskMB   int      `msgpack:"disk_mb" json:"disk_mb"`
	MaxProcs int      `msgpack:"max_processes" json:"max_processes"`
	Command  string   `msgpack:"command" json:"command,omitempty"`
	Args     []string `msgpack:"args" json:"args,omitempty"`
	WorkDir  string   `msgpack:"work_dir" json:"work_dir,omitempty"`
	// SpareCores lets a slot without a GPU run on a node of the class gpu.
	SpareCores bool `msgpack:"spare_cores" json:"spare_cores,omitempty"`
	egress.Policy
}

// What a setting of zero stands for.
const (
	defaultCacheMB         = 50 << 10
	defaultWatchdogSeconds = 30
	defaultRuntime         = nodeapi.DefaultRuntime
	defaultTemplate        = nodeapi.DefaultTemplate
	defaultVCPUs           = nodeapi.DefaultVCPUs
	defaultDiskMB          = nodeapi.DefaultDiskMB
	defaultMaxProcs        = nodeapi.DefaultProcesses
)

// Validate returns an error that names the setting at fault.
func (c Config) Validate() error {
	if err := (egress.Options{Proxy: c.Egress.Proxy}).Validate(); err != nil {
		return err
	}
	if err := runtimes.CheckPlatform(c.GVisorPlatform); err != nil {
		return fmt.Errorf("gvisor_platform: %w", err)
	}
	if c.QEMU != nil {
		if err := c.QEMU.Validate(); err != nil {
			return err
		}
	}
	if _, _, err := net.SplitHostPort(c.MetricsListen); err != nil && c.MetricsListen != "" {
		return fmt.Errorf("metrics_listen must be HOST:PORT: %w", err)
	}
	switch {
	case !filepath.IsAbs(c.StateDir):
		return fmt.Errorf("state_dir must be an absolute path, not %q", c.StateDir)
	case c.RuntimeDir != "" && !filepath.IsAbs(c.RuntimeDir):
		return fmt.Errorf("runtime_dir must be an absolute path, not %q", c.RuntimeDir)
	case c.VolumeDir != "" && !filepath.IsAbs(c.VolumeDir):
		return fmt.Errorf("volume_dir must be an absolute path, not %q", c.VolumeDir)
	case c.Store == "":
		return errors.New("store is required: a directory or a bucket's URL")
	case c.Spares < 0:
		return fmt.Errorf("spares must not be negative, and is %d", c.Spares)
	case c.TrajectoryMB < 0 || c.TrajectoryMB > 1024:
		return fmt.Errorf("trajectory_mb must be from 1 to 1024, not %d", c.TrajectoryMB)
	case c.WatchdogSeconds < 0 || c.WatchdogSeconds > 3600:
		return fmt.Errorf("watchdog_seconds must be from 1 to 3600, not %d", c.WatchdogSeconds)
	case c.GradingMemoryMB < 0:
		return fmt.Errorf("grading_memory_mb must not be negative, and is %d", c.GradingMemoryMB)
	case c.CacheMB < 0:
		return fmt.Errorf("cache_mb must not be negative, and is %d", c.CacheMB)
	case c.Listen == "":
		return nil
	case c.TLS.CAFile == "" || c.TLS.CertFile == "" || c.TLS.KeyFile == "":
		return errors.New("listen needs tls.ca_file, tls.cert_file and tls.key_file; `paddock certs` makes them")
	}
	if _, _, err := net.SplitHostPort(c.Listen); err != nil {
		return fmt.Errorf("listen must be HOST:PORT: %w", err)
	}
	host, _, err := net.SplitHostPort(cmp.Or(c.Advertise, c.Listen))
	if err != nil {
		return fmt.Errorf("advertise must be HOST:PORT: %w", err)
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		return errors.New("advertise must name an address that allocators can reach, since listen does not")
	}
	return nil
}

func (c Config) withDefaults() Config {
	c.RuntimeDir = cmp.Or(c.RuntimeDir, filepath.Join(c.StateDir, "runtimes"))
	c.CacheMB = cmp.Or(c.CacheMB, defaultCacheMB)
	c.WatchdogSeconds = cmp.Or(c.WatchdogSeconds, defaultWatchdogSeconds)
	return c
}

func (c Config) cacheBytes() int64 { return int64(c.CacheMB) << 20 }

// Validate returns an error that names the field at fault.
func (c TaskConfig) Validate() error {
	c = c.withDefaults()
	if c.Runtime != runtimes.GVisor && c.Runtime != runtimes.QEMU {
		return fmt.Errorf("runtime must be %q or %q, not %q", runtimes.GVisor, runtimes.QEMU, c.Runtime)
	}
	if err := api.CheckName("template", c.Template); err != nil {
		return err
	}
	for _, field := range []struct {
		name             string
		value, low, high int
	}{
		{"vcpus", c.VCPUs, 1, 1024},
		{"disk_mb", c.DiskMB, 16, 16 << 20},
		{"max_processes", c.MaxProcs, 16, 32768},
	} {
		if field.value < field.low || field.value > field.high {
			return fmt.Errorf("%s must be from %d to %d, not %d", field.name, field.low, field.high, field.value)
		}
	}
	if err := c.Policy.Validate(); err != nil {
		return err
	}
	switch {
	case c.WorkDir != "" && !path.IsAbs(c.WorkDir):
		return fmt.Errorf("work_dir must be an absolute path, not %q", c.WorkDir)
	case c.Pool == "" && c.SpareCores:
		return errors.New("spare_cores needs pool: an ordinary task runs on a node of any class")
	case c.Pool == "":
		return nil
	case c.Command != "" || len(c.Args) > 0 || c.WorkDir != "":
		return errors.New("pool cannot go with command, args or work_dir: a slot runs what its leases ask for")
	}
	return api.CheckName("pool", c.Pool)
}

func (c TaskConfig) withDefaults() TaskConfig {
	c.Runtime = cmp.Or(c.Runtime, defaultRuntime)
	c.Template = cmp.Or(c.Template, defaultTemplate)
	c.VCPUs = cmp.Or(c.VCPUs, defaultVCPUs)
	c.DiskMB = cmp.Or(c.DiskMB, defaultDiskMB)
	c.MaxProcs = cmp.Or(c.MaxProcs, defaultMaxProcs)
	return c
}
