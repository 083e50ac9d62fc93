package driver

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path"
	"path/filepath"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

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

func (s TaskSpec) validate() error {
	if s.Config.Pool != "" && len(s.Mounts) > 0 {
		return errors.New("volume_mount cannot go with pool: episodes would see each other's files; a lease asks for its own volumes")
	}
	if s.Config.Pool != "" && s.User != "" {
		return errors.New("user cannot go with pool: the template and each command choose the user")
	}
	if err := s.Config.Validate(); err != nil {
		return err
	}
	return runtimes.CheckShape(s.Config.Runtime, s.origin("").Shape)
}

// tenant is the one whose templates the task uses, and whose leases it takes.
func (s TaskSpec) tenant() string { return cmp.Or(s.Namespace, api.DefaultTenant) }

// templateName is a name among one tenant's templates.
type templateName struct{ tenant, name string }

func (s TaskSpec) template() templateName { return templateName{s.tenant(), s.Config.Template} }

// origin is what the task's sandboxes of a template are made from.
func (s TaskSpec) origin(digest string) instance.Origin {
	c := s.Config
	return instance.Origin{
		Runtime: c.Runtime, Template: digest, Placeholders: strings.Join(c.Env(), " "), Granted: s.Grant.Encode(),
		Shape: sandbox.Shape{VCPUs: c.VCPUs, MemoryMB: s.MemoryMB, DiskMB: c.DiskMB, Processes: c.MaxProcs},
	}
}
