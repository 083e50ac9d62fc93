package agentconfig

import (
	"cmp"
	"context"
	"fmt"
	"os/exec"
)

// Consul is an agent with its data on disk. Left alone, it is the only server of a cluster on loopback.
type Consul struct {
	// Name is the agent's node name, and Address the IP address at which other agents reach it.
	Name, Address string
	// HTTPAddress is where it serves plain HTTP. The default is loopback.
	HTTPAddress                 string
	DataDir                     string
	HTTPPort, RPCPort, SerfPort int
	// Client makes it an agent that is no server.
	Client bool
	// Join lists the gossip addresses of a cluster's servers. A server without any starts a cluster.
	Join []string
	// HasGRPCTLS is for Consul 1.14 and later, which opens a fixed port unless told not to.
	// Earlier versions refuse the setting.
	HasGRPCTLS bool
	// Security turns on ACLs that deny by default, and encryption between agents.
	Security *Security
	// Token is the agent's own. ManagementToken, on the first server, is created with all rights.
	Token, ManagementToken string
}

// ConsulHasGRPCTLS runs a consul program to find the HasGRPCTLS that its version needs.
func ConsulHasGRPCTLS(ctx context.Context, program string) (bool, error) {
	var major, minor int
	out, err := exec.CommandContext(ctx, program, "version").Output()
	if err == nil {
		_, err = fmt.Sscanf(string(out), "Consul v%d.%d", &major, &minor)
	}
	if err != nil {
		return false, fmt.Errorf("read the version of %s: %w", program, err)
	}
	return major > 1 || minor >= 14, nil
}

// Encode returns the configuration file. It has the settings' old names, which every version reads.
func (c Consul) Encode() []byte {
	ports := body{"http": c.HTTPPort, "server": c.RPCPort, "serf_lan": c.SerfPort, "serf_wan": -1, "dns": -1, "grpc": -1}
	if c.HasGRPCTLS {
		ports["grpc_tls"] = -1
	}
	file := body{
		"server":                      !c.Client,
		"node_name":                   cmp.Or(c.Name, "paddock-dev"),
		"data_dir":                    c.DataDir,
		"bind_addr":                   cmp.Or(c.Address, loopback),
		"client_addr":                 cmp.Or(c.HTTPAddress, loopback),
		"disable_update_check":        true,
		"disable_anonymous_signature": true,
		// The default suits slow servers, and makes the first election five times as long.
		"performance": body{"raft_multiplier": 1},
		"limits":      body{"http_max_conns_per_client": 10000},
		"connect":     body{"enabled": false},
		"ports":       ports,
	}
	if len(c.Join) > 0 {
		file["retry_join"], file["retry_interval"] = c.Join, "2s"
	} else if !c.Client {
		file["bootstrap_expect"] = 1
	}
	if s := c.Security; s != nil {
		tokens := body{"agent": c.Token}
		if c.ManagementToken != "" {
			tokens["master"] = c.ManagementToken
		}
		file["primary_datacenter"] = "dc1"
		file["acl"] = body{"enabled": true, "default_policy": "deny", "down_policy": "extend-cache", "tokens": tokens}
		file["encrypt"] = s.GossipKey
		file["ca_file"], file["cert_file"], file["key_file"] = s.CAFile, s.CertFile, s.KeyFile
		file["verify_incoming"], file["verify_outgoing"], file["verify_server_hostname"] = true, true, true
	}
	return file.encode()
}
