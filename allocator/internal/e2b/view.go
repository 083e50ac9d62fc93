package e2b

import (
	"cmp"
	"context"
	"maps"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/envd"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
)

// identity is in every description of a sandbox.
type identity struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
}

// keys are what it takes to use a sandbox.
type keys struct {
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken,omitempty"`
	Domain       string `json:"domain,omitempty"`
}

type withKeys struct {
	identity
	keys
}

type listed struct {
	identity
	StartedAt    time.Time         `json:"startedAt"`
	EndAt        time.Time         `json:"endAt"`
	CPUCount     int               `json:"cpuCount"`
	MemoryMB     int               `json:"memoryMB"`
	DiskSizeMB   int               `json:"diskSizeMB"`
	State        api.State         `json:"state"`
	Metadata     map[string]string `json:"metadata"`
	VolumeMounts []volumeMount     `json:"volumeMounts"`
	// These are required, and null: a paused sandbox is kept until it is killed.
	PausedRetention *int       `json:"pausedRetentionSeconds"`
	ExpiresAt       *time.Time `json:"expiresAt"`
}

type detail struct {
	listed
	keys
	AllowInternetAccess bool `json:"allowInternetAccess"`
	Network             struct {
		rules
		AllowPublicTraffic bool   `json:"allowPublicTraffic"`
		MaskRequestHost    string `json:"maskRequestHost,omitempty"`
	} `json:"network"`
	Lifecycle struct {
		OnTimeout  string `json:"onTimeout"`
		AutoResume bool   `json:"autoResume"`
	} `json:"lifecycle"`
}

func identityOf(lease api.Lease) identity {
	id := identity{SandboxID: lease.ID, TemplateID: lease.Template, Alias: lease.Template, ClientID: "paddock", EnvdVersion: envd.Version}
	if lease.Snapshot != "" {
		id.TemplateID = tagged(lease.Snapshot)
	}
	return id
}

func (f *Front) withKeys(caller tenants.Caller, lease api.Lease) withKeys {
	k := keys{AccessToken: f.signer.accessToken(credentialOf(caller, lease)), Domain: f.config.Domain}
	if lease.Labels[privateLabel] != "" {
		k.TrafficToken = f.signer.signFor(caller, forTraffic, lease.ID)
	}
	return withKeys{identityOf(lease), k}
}

func listedOf(lease api.Lease, shape api.Shape) listed {
	l := listed{
		identity: identityOf(lease), StartedAt: lease.CreatedAt, EndAt: cmp.Or(lease.ExpiresAt, lease.CreatedAt),
		CPUCount: shape.VCPUs, MemoryMB: shape.MemoryMB, DiskSizeMB: shape.DiskMB, State: lease.State,
		Metadata: maps.Clone(lease.Labels), VolumeMounts: []volumeMount{},
	}
	maps.DeleteFunc(l.Metadata, func(key, _ string) bool { return isReservedLabel(key) })
	for _, mount := range lease.Volumes {
		l.VolumeMounts = append(l.VolumeMounts, volumeMount{mount.Name, mount.Path})
	}
	return l
}

// detailOf shows the network that the sandbox has, which its pool may have made less than was asked for.
func (f *Front) detailOf(caller tenants.Caller, lease api.Lease, shape api.Shape) detail {
	d := detail{listed: listedOf(lease, shape), keys: f.withKeys(caller, lease).keys, AllowInternetAccess: len(lease.Egress.Allow) > 0}
	d.Network.rules = rules{AllowOut: append([]string{}, lease.Egress.Allow...), DenyOut: []string{everywhere}}
	d.Network.AllowPublicTraffic, d.Network.MaskRequestHost = f.isPublic(lease), lease.Labels[hostLabel]
	d.Lifecycle.OnTimeout, d.Lifecycle.AutoResume = "kill", credentialOf(caller, lease).autoResume
	if lease.Labels[timeoutLabel] != "" {
		d.Lifecycle.OnTimeout = "pause"
	}
	return d
}

// shapes returns what the sandboxes of each pool get.
func shapes(ctx context.Context, client *api.Client) (map[string]api.Shape, error) {
	pools, err := client.Pools(ctx)
	byPool := make(map[string]api.Shape, len(pools))
	for _, pool := range pools {
		byPool[pool.Name] = pool.Shape
	}
	return byPool, err
}
