package agentconfig

import (
	"cmp"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/driver"
)

// PluginFile is the driver's name in Nomad's plugin directory, and so the label of its plugin block.
const PluginFile = "nomad-driver-paddock"

// NomadAgent is what servers and clients have in common.
type NomadAgent struct {
	Name    string
	DataDir string
	// Address is the IPv4 address that it listens on and advertises. The default is loopback.
	Address  string
	HTTPPort int
	// ConsulAddr is a host and port; VaultAddr is a URL.
	ConsulAddr, VaultAddr string
	ConsulToken           string
	// Security turns on ACLs, mutual TLS between agents and HTTPS. Its CA is also Vault's.
	Security *Security
}

func (a NomadAgent) body(vault body) body {
	address := cmp.Or(a.Address, loopback)
	consul := body{"address": a.ConsulAddr, "auto_advertise": false, "server_auto_join": false, "client_auto_join": false}
	if a.ConsulToken != "" {
		consul["token"] = a.ConsulToken
	}
	vault["enabled"] = true
	file := body{
		"name":                        a.Name,
		"data_dir":                    a.DataDir,
		"bind_addr":                   address,
		"advertise":                   body{"http": address, "rpc": address, "serf": address},
		"disable_update_check":        true,
		"disable_anonymous_signature": true,
		// Many callers share an address, so limits for each address would bind them all.
		"limits": body{"http_max_conns_per_client": 0, "rpc_max_conns_per_client": 0},
		"consul": consul,
		"vault":  vault,
	}
	if s := a.Security; s != nil {
		vault["ca_file"] = s.CAFile
		file["acl"] = body{"enabled": true}
		file["tls"] = body{
			"http": true, "rpc": true, "verify_server_hostname": true,
			"ca_file": s.CAFile, "cert_file": s.CertFile, "key_file": s.KeyFile,
		}
	}
	return file
}

// NomadServer is a server.
type NomadServer struct {
	NomadAgent
	RPCPort, SerfPort int
	// Join lists the gossip addresses of a cluster's servers. Without any, this one starts a cluster.
	Join []string
}

// Encode returns the configuration file.
func (s NomadServer) Encode() []byte {
	file := s.body(body{"default_identity": body{"aud": []string{vaultAudience}, "ttl": "1h"}})
	file["ports"] = body{"http": s.HTTPPort, "rpc": s.RPCPort, "serf": s.SerfPort}
	server := body{
		"enabled": true,
		"default_scheduler_config": body{
			"scheduler_algorithm":             "spread",
			"memory_oversubscription_enabled": true,
			"preemption_config": body{
				"service_scheduler_enabled": true, "batch_scheduler_enabled": true, "system_scheduler_enabled": true,
			},
		},
	}
	if len(s.Join) > 0 {
		server["server_join"] = body{"retry_join": s.Join, "retry_interval": "2s"}
	} else {
		server["bootstrap_expect"] = 1
	}
	if s.Security != nil {
		server["encrypt"] = s.Security.GossipKey
	}
	file["server"] = server
	return file.encode()
}

// NomadClient is a node that runs sandboxes.
type NomadClient struct {
	NomadAgent
	// Servers has the host and RPC port of each server.
	Servers   []string
	PluginDir string
	// MinPort and MaxPort bound the ports that Nomad hands to jobs.
	MinPort, MaxPort int
	// CPUMHz and MemoryMB, if set, are what the node offers to the scheduler, whatever the host has.
	// Its disk then has no bound either.
	CPUMHz, MemoryMB int
	// ReservedMB is the memory that Nomad keeps from jobs.
	ReservedMB int
	Driver     driver.Config
	// OtherDrivers are the task drivers that jobs may use besides Paddock's, such as docker or raw_exec.
	OtherDrivers []string
	// OtherPlugins are the files in PluginDir to load besides the driver, such as a device plugin.
	OtherPlugins []string
}

// Encode returns the configuration file.
func (c NomadClient) Encode() []byte {
	file := c.body(body{"address": c.VaultAddr, "jwt_auth_backend_path": VaultAuthPath})
	file["plugin_dir"] = c.PluginDir
	file["ports"] = body{"http": c.HTTPPort}
	client := body{
		"enabled":           true,
		"servers":           c.Servers,
		"node_class":        c.Driver.NodeClass,
		"network_interface": "lo",
		"network_speed":     1000,
		"min_dynamic_port":  c.MinPort,
		"max_dynamic_port":  c.MaxPort,
		"max_kill_timeout":  "1h",
		"reserved":          body{"memory": c.ReservedMB},
		// Nomad counts running allocations towards these limits, and past one drops the logs of
		// every allocation as soon as it ends.
		"gc_max_allocs":            10000,
		"gc_disk_usage_threshold":  99,
		"gc_inode_usage_threshold": 99,
		"options": map[string]string{
			"fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean",
			"driver.allowlist":     strings.Join(append([]string{"paddock"}, c.OtherDrivers...), ","),
		},
	}
	if cmp.Or(c.Address, loopback) != loopback {
		// Nomad would take the interface of the default route, which may be another or missing.
		client["network_interface"] = fmt.Sprintf(`{{ GetAllInterfaces | include "address" %q | limit 1 | attr "name" }}`,
			"^"+regexp.QuoteMeta(c.Address)+"(/|$)")
	}
	if c.CPUMHz > 0 || c.MemoryMB > 0 {
		client["cpu_total_compute"], client["memory_total_mb"], client["disk_total_mb"] = c.CPUMHz, c.MemoryMB, 1<<22
	}
	file["client"] = client
	// Without this Nomad never asks a driver for a task's stats.
	file["telemetry"] = body{"publish_allocation_metrics": true}
	file["plugin"] = c.plugins()
	return file.encode()
}

func (c NomadClient) plugins() []labelled {
	plugins := []labelled{{PluginFile, body{"config": pluginConfig(reflect.ValueOf(c.Driver))}}}
	if !slices.Contains(c.OtherDrivers, "docker") {
		// Nomad's Docker driver calls the host's daemon as it is loaded, even if it is not allowed.
		plugins = append(plugins, labelled{"docker", body{"config": body{"endpoint": "unix:///dev/null"}}})
	}
	if slices.Contains(c.OtherDrivers, "raw_exec") {
		plugins = append(plugins, labelled{"raw_exec", body{"config": body{"enabled": true}}})
	}
	for _, name := range c.OtherPlugins {
		plugins = append(plugins, labelled{name, body{"config": body{}}})
	}
	return plugins
}

// untemplate keeps text as it is through the second reading that Nomad gives a plugin's config,
// in which every string is a template of HCL 2.
var untemplate = strings.NewReplacer("$", `${"$"}`, "%", `${"%"}`)

// pluginConfig names a struct's fields by the tags that the plugin decodes them with.
func pluginConfig(config reflect.Value) body {
	block := body{}
	for _, field := range reflect.VisibleFields(config.Type()) {
		name, _, _ := strings.Cut(field.Tag.Get("msgpack"), ",")
		if field.Anonymous || name == "" || name == "-" {
			continue
		}
		switch value := config.FieldByIndex(field.Index).Interface().(type) {
		case string:
			if value != "" {
				block[name] = untemplate.Replace(value)
			}
		case bool, int, float64:
			block[name] = value
		case []string:
			items := make([]string, len(value))
			for i, item := range value {
				items[i] = untemplate.Replace(item)
			}
			block[name] = items
		default:
			switch nested := reflect.Indirect(reflect.ValueOf(value)); nested.Kind() {
			case reflect.Invalid: // a block that is left out
			case reflect.Struct:
				block[name] = pluginConfig(nested)
			default:
				panic(fmt.Sprintf("agentconfig: cannot write the setting %s, a %s", name, field.Type))
			}
		}
	}
	return block
}
