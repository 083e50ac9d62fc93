package hcl

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/paddock-rl/paddock/driver"
)

// PluginFile is the driver's name in Nomad's plugin directory, and so the label of its plugin block.
const PluginFile = "nomad-driver-paddock"

// NomadAgent is what servers and clients have in common.
type NomadAgent struct {
	Name     string
	DataDir  string
	HTTPPort int
	// ConsulAddr is a host and port; VaultAddr is a URL.
	ConsulAddr, VaultAddr string
}

func (a NomadAgent) body() body {
	return body{
		"name":                        a.Name,
		"data_dir":                    a.DataDir,
		"bind_addr":                   loopback,
		"advertise":                   body{"http": loopback, "rpc": loopback, "serf": loopback},
		"disable_update_check":        true,
		"disable_anonymous_signature": true,
		// Every caller has the same address, so limits for each address would bind them all.
		"limits": body{"http_max_conns_per_client": 0, "rpc_max_conns_per_client": 0},
		"consul": body{
			"address":          a.ConsulAddr,
			"auto_advertise":   false,
			"server_auto_join": false,
			"client_auto_join": false,
		},
	}
}

// NomadServer is the only server of a cluster.
type NomadServer struct {
	NomadAgent
	RPCPort, SerfPort int
}

// Encode returns the configuration file.
func (s NomadServer) Encode() []byte {
	file := s.body()
	file["ports"] = body{"http": s.HTTPPort, "rpc": s.RPCPort, "serf": s.SerfPort}
	file["server"] = body{
		"enabled":          true,
		"bootstrap_expect": 1,
		"default_scheduler_config": body{
			"scheduler_algorithm":             "spread",
			"memory_oversubscription_enabled": true,
		},
	}
	file["vault"] = body{"enabled": true, "default_identity": body{"aud": []string{vaultAudience}, "ttl": "1h"}}
	return file.encode()
}

// NomadClient is a node that runs sandboxes.
type NomadClient struct {
	NomadAgent
	// ServerAddr is the host and RPC port of the server.
	ServerAddr string
	PluginDir  string
	// MinPort and MaxPort bound the ports that Nomad hands to jobs.
	MinPort, MaxPort int
	// CPUMHz and MemoryMB are what the node offers to the scheduler, whatever the host has.
	CPUMHz, MemoryMB int
	Driver           driver.Config
}

// Encode returns the configuration file.
func (c NomadClient) Encode() []byte {
	file := c.body()
	file["plugin_dir"] = c.PluginDir
	file["ports"] = body{"http": c.HTTPPort}
	file["client"] = body{
		"enabled":           true,
		"servers":           []string{c.ServerAddr},
		"node_class":        c.Driver.NodeClass,
		"network_interface": "lo",
		"network_speed":     1000,
		"min_dynamic_port":  c.MinPort,
		"max_dynamic_port":  c.MaxPort,
		"cpu_total_compute": c.CPUMHz,
		"memory_total_mb":   c.MemoryMB,
		"disk_total_mb":     1 << 22,
		"max_kill_timeout":  "1h",
		// Nomad counts running allocations towards these limits, and past one drops the logs of
		// every allocation as soon as it ends.
		"gc_max_allocs":            10000,
		"gc_disk_usage_threshold":  99,
		"gc_inode_usage_threshold": 99,
		"options": map[string]string{
			"fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean",
			"driver.allowlist":     "paddock,raw_exec",
		},
	}
	file["vault"] = body{"enabled": true, "address": c.VaultAddr, "jwt_auth_backend_path": VaultAuthPath}
	// Without this Nomad never asks a driver for a task's stats.
	file["telemetry"] = body{"publish_allocation_metrics": true}
	file["plugin"] = []labelled{
		{PluginFile, body{"config": pluginConfig(reflect.ValueOf(c.Driver))}},
		// Nomad's Docker driver calls the host's daemon as it is loaded, even if it is not allowed.
		{"docker", body{"config": body{"endpoint": "unix:///dev/null"}}},
		{"raw_exec", body{"config": body{"enabled": true}}},
	}
	return file.encode()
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
				panic(fmt.Sprintf("hcl: cannot write the setting %s, a %s", name, field.Type))
			}
		}
	}
	return block
}
