package driver

import (
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/egress/secret"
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
