package hcl

// The names by which Consul's and Nomad's agents know a server's certificate from a client's.
const (
	ConsulServerName = "server.dc1.consul"
	ConsulClientName = "client.dc1.consul"
	NomadServerName  = "server.global.nomad"
	NomadClientName  = "client.global.nomad"
)

// Security is what an agent proves itself with, and checks others against.
type Security struct {
	CAFile, CertFile, KeyFile string
	// GossipKey is 32 bytes in base64. Consul's agents and Nomad's servers need one.
	GossipKey string
}
