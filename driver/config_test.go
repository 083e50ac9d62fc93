package driver_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

func TestBadConfigNamesItsSetting(t *testing.T) {
	tls := driver.TLSConfig{CAFile: "a", CertFile: "b", KeyFile: "c"}
	for setting, change := range map[string]func(*driver.Config){
		"state_dir":      func(c *driver.Config) { c.StateDir = "relative" },
		"volume_dir":     func(c *driver.Config) { c.VolumeDir = "relative" },
		"runtime_dir":    func(c *driver.Config) { c.RuntimeDir = "relative" },
		"store":          func(c *driver.Config) { c.Store = "" },
		"spares":         func(c *driver.Config) { c.Spares = -1 },
		"metrics_listen": func(c *driver.Config) { c.MetricsListen = "4682" },
		"cache_mb":       func(c *driver.Config) { c.CacheMB = -1 },
		"watchdog":       func(c *driver.Config) { c.WatchdogSeconds = -1 },
		"tls.ca_file":    func(c *driver.Config) { c.Listen = "127.0.0.1:1" },
		"listen":         func(c *driver.Config) { c.Listen, c.TLS = "no port", tls },
		"advertise":      func(c *driver.Config) { c.Listen, c.TLS = "0.0.0.0:1", tls },
		"qemu.kernel":    func(c *driver.Config) { c.QEMU = &driver.QEMUConfig{} },
		"qemu.root":      func(c *driver.Config) { c.QEMU = &driver.QEMUConfig{Kernel: "/k", Root: "relative"} },
		"qemu.binary":    func(c *driver.Config) { c.QEMU = &driver.QEMUConfig{Kernel: "/k", Binary: "relative"} },
		"proxy":          func(c *driver.Config) { c.Egress.Proxy = "ftp://x" },
	} {
		config := driver.Config{StateDir: "/state", Store: "/store"}
		require.NoError(t, config.Validate())
		change(&config)
		assert.ErrorContains(t, config.Validate(), setting)
	}
}

func TestBadTaskNamesItsFieldAndLeavesNoSlot(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.addSlots(t, 1)
	secret := []egress.Secret{{Env: "A", Path: "p", Field: "f", Hosts: []string{"a.test"}}}
	for field, change := range map[string]func(*driver.TaskSpec){
		"runtime":       func(s *driver.TaskSpec) { s.Config.Runtime = "docker" },
		"no block":      func(s *driver.TaskSpec) { s.Config.Runtime, s.MemoryMB = "qemu", 256 },
		"at most 255":   func(s *driver.TaskSpec) { s.Config.Runtime, s.MemoryMB, s.Config.VCPUs = "qemu", 256, 1024 },
		"template":      func(s *driver.TaskSpec) { s.Config.Template = "a b" },
		"pool":          func(s *driver.TaskSpec) { s.Config.Pool = "a b" },
		"vcpus":         func(s *driver.TaskSpec) { s.Config.VCPUs = -1 },
		"disk_mb":       func(s *driver.TaskSpec) { s.Config.DiskMB = 1 },
		"max_processes": func(s *driver.TaskSpec) { s.Config.MaxProcs = 1 << 20 },
		"command":       func(s *driver.TaskSpec) { s.Config.Command = "true" },
		"work_dir":      func(s *driver.TaskSpec) { s.Config.Pool, s.Config.WorkDir = "", "relative" },
		"memory":        func(s *driver.TaskSpec) { s.MemoryMB = 10 },
		"user":          func(s *driver.TaskSpec) { s.User = "nobody" },
		"volume_mount":  func(s *driver.TaskSpec) { s.Mounts = []sandbox.Mount{{Source: "/", Target: "/host"}} },
		"allow_private": func(s *driver.TaskSpec) { s.Config.Egress.Allow = []string{"10.0.0.0/8"} },
		"cert_file":     func(s *driver.TaskSpec) { s.Config.Egress.Allow, s.Config.Secrets = []string{"a.test"}, secret },
		"name is taken": func(s *driver.TaskSpec) { s.JobID = "another" },
		"token": func(s *driver.TaskSpec) {
			s.Env["VAULT_TOKEN"], s.Config = "hvs.0123456789", driver.TaskConfig{Command: "echo", Args: []string{"-hvs.0123456789"}}
		},
	} {
		spec := slotSpec(t, 1)
		change(&spec)
		_, err := r.node.Start(t.Context(), spec)
		assert.ErrorContains(t, err, field)
		assert.NotErrorIs(t, err, driver.ErrRetry)
	}
	r.restart(t)
	r.awaitLeased(t, 1, 0)
}
