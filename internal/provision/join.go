package provision

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/egress/authority"
	"github.com/paddock-rl/paddock/internal/pki"
	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

const joinKind = "join"

// join is all that one machine knows of its cluster. A node's has no secret of a server.
type join struct {
	Version int    `json:"version"`
	Kind    string `json:"kind"`
	Name    string `json:"name"`
	machine
	Servers   []string `json:"servers"`
	VaultAddr string   `json:"vault_addr"`
	Store     string   `json:"store"`

	CA           string       `json:"ca"`
	ConsulGossip string       `json:"consul_gossip_key"`
	Agent        keypair.Pair `json:"agent"`

	// For a node.
	Egress keypair.Pair `json:"egress,omitzero"`

	// For a server.
	NomadGossip string       `json:"nomad_gossip_key,omitempty"`
	APIToken    string       `json:"api_token,omitempty"`
	API         keypair.Pair `json:"api,omitzero"`
}

// join returns a machine's tokens, with new certificates.
func (c *cluster) join(name string) (j join, err error) {
	j = join{
		Version: formatVersion, Kind: joinKind, Name: name, machine: *c.Machines[name],
		Servers: c.servers(), VaultAddr: https(c.host(), vaultPort), Store: c.Store, CA: c.CA.Cert, ConsulGossip: c.ConsulGossip,
	}
	serves := []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	both := []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}
	var agentErr error
	if j.isServer() {
		j.NomadGossip, j.APIToken = c.NomadGossip, c.APIToken
		j.Agent, agentErr = issue(c.CA, name, both, agentconfig.ConsulServerName, agentconfig.NomadServerName, j.Address, c.DNSName)
		j.API, err = issue(c.CA, name, serves, j.Address, c.DNSName)
	} else {
		j.Agent, agentErr = issue(c.CA, name, both, agentconfig.ConsulClientName, agentconfig.NomadClientName)
		j.Egress, err = issueEgress(c.root.path(ClusterDir), name)
	}
	return j, errors.Join(agentErr, err)
}

func readJoin(path string) (j join, err error) {
	if err := readRecord(path, joinKind, &j); err != nil {
		return j, fmt.Errorf("--join: %w", err)
	}
	needed := []string{j.Name, j.VaultAddr, j.Store, j.CA, j.ConsulGossip, j.Agent.Key, j.Tokens.ConsulAgent, j.Tokens.Consul, j.Tokens.Vault}
	if len(j.Servers) == 0 || slices.Contains(needed, "") {
		return j, fmt.Errorf("--join: %s lacks a part: have `paddock bootstrap` write it again", path)
	}
	return j, nil
}

// peers lists the other servers, each as at gives it.
func (j join) peers(at func(host string, port int) string, port int) (peers []string) {
	for _, address := range j.Servers {
		if address != j.Address {
			peers = append(peers, at(address, port))
		}
	}
	return peers
}

func (m *machine) certRole() pki.Role {
	if m.isServer() {
		return pki.Allocator
	}
	return pki.Node
}

// serviceFiles returns the variables of Paddock's own services.
func (j join) serviceFiles(r root) map[string][]byte {
	files := map[string][]byte{ConfigDir + "/certs.env": envFile("", map[string]string{
		"PADDOCK_CERT_ROLE": string(j.certRole()),
		"VAULT_ADDR":        j.VaultAddr,
		"VAULT_CACERT":      r.path(caFile),
		"VAULT_TOKEN":       j.Tokens.Vault,
	})}
	if j.isServer() {
		files[ConfigDir+"/allocator.env"] = envFile("", map[string]string{
			"PADDOCK_LISTEN":    hostPort(j.Address, apiPort),
			"PADDOCK_STORE":     j.Store,
			"CONSUL_HTTP_ADDR":  localConsul,
			"CONSUL_HTTP_TOKEN": j.Tokens.Consul,
			"NOMAD_ADDR":        https(j.Address, nomadHTTPPort),
			"NOMAD_CACERT":      r.path(caFile),
			"NOMAD_TOKEN":       j.Tokens.Nomad,
		})
	}
	return files
}

const caYears, certYears = 20, 2

// skew is how far behind a new machine's clock may be.
const skew = 24 * time.Hour

// newCA makes the CA of Consul, Nomad, Vault and the API. It is not in Vault, which needs it to start.
func newCA() (keypair.Pair, error) {
	return keypair.New(&x509.Certificate{
		Subject:   pkix.Name{CommonName: "Paddock cluster CA"},
		NotBefore: time.Now().Add(-skew), NotAfter: time.Now().AddDate(caYears, 0, 0),
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
	}, nil)
}

// issue has ca sign a machine's certificate for the given host names and addresses, less the empty ones.
func issue(ca keypair.Pair, machine string, usages []x509.ExtKeyUsage, names ...string) (keypair.Pair, error) {
	signer, err := tls.X509KeyPair([]byte(ca.Cert), []byte(ca.Key))
	if err != nil {
		return keypair.Pair{}, fmt.Errorf("load the cluster's CA: %w", err)
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Paddock"}, OrganizationalUnit: []string{machine}},
		NotBefore: time.Now().Add(-skew), NotAfter: time.Now().AddDate(certYears, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: usages,
	}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if name != "" {
			template.DNSNames = append(template.DNSNames, name)
		}
	}
	return keypair.New(template, &signer)
}

// issueEgress makes a node's intermediate under the egress root in dir, which it makes if need be.
func issueEgress(dir, machine string) (keypair.Pair, error) {
	root := authority.Files{CertFile: filepath.Join(dir, "egress-root.pem"), KeyFile: filepath.Join(dir, "egress-root-key.pem")}
	if err := authority.CreateRoot(root); err != nil {
		return keypair.Pair{}, err
	}
	return authority.NewIntermediate(root, machine)
}
