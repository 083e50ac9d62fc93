package agentconfig

import (
	"cmp"
	"net"
	"strconv"
)

// Names that Nomad's configuration and the files in hcl/vault/ agree on.
const (
	// VaultAuthPath is where JWT auth is mounted.
	VaultAuthPath = "jwt-nomad"
	// VaultRoleName names both the role and its policy.
	VaultRoleName = "paddock-jobs"

	vaultAudience = "vault.io"
)

// Vault is a server. Left alone, it is the only one, on loopback, with its data in files and no TLS.
type Vault struct {
	// Address is the IP address that it listens on and advertises.
	Address string
	DataDir string
	Port    int
	// Security turns on TLS.
	Security *Security
	// RaftName makes it a member of a cluster that replicates its data, on the port after Port.
	// That needs Security. Join lists the URLs of the servers that are there already.
	RaftName string
	Join     []string
}

// Encode returns the configuration file.
func (v Vault) Encode() []byte {
	at := func(port int) string { return net.JoinHostPort(cmp.Or(v.Address, loopback), strconv.Itoa(port)) }
	listener := body{"address": at(v.Port), "tls_disable": v.Security == nil}
	file := body{
		"api_addr":           "http://" + at(v.Port),
		"disable_clustering": v.RaftName == "",
		"disable_mlock":      true,
		"storage":            labelled{"file", body{"path": v.DataDir}},
		"listener":           labelled{"tcp", listener},
	}
	if s := v.Security; s != nil {
		file["api_addr"] = "https://" + at(v.Port)
		listener["tls_cert_file"], listener["tls_key_file"] = s.CertFile, s.KeyFile
	}
	if v.RaftName != "" {
		var join []body
		for _, addr := range v.Join {
			join = append(join, body{"leader_api_addr": addr, "leader_ca_cert_file": v.Security.CAFile})
		}
		file["cluster_addr"] = "https://" + at(v.Port+1)
		file["storage"] = labelled{"raft", body{"path": v.DataDir, "node_id": v.RaftName, "performance_multiplier": 1, "retry_join": join}}
	}
	return file.encode()
}
