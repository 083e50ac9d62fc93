package wire

// The network's calls. After the reply to OpDial or OpConnect the stream carries the connection's
// own bytes.
const (
	OpDial Op = "dial" // by the host: Endpoint without a host

	OpLookup  Op = "lookup"  // by the agent: Endpoint without a port → the ports, none if refused
	OpConnect Op = "connect" // by the agent: Endpoint
)

// ProxyAddress is where the agent is an HTTP proxy. The port is below the ephemeral range.
const ProxyAddress = "127.0.0.2:15128"

// MaxEndpoint bounds the JSON of an Endpoint.
const MaxEndpoint = 2 << 10

// Endpoint is one end of a TCP connection.
type Endpoint struct {
	Host string `json:"host,omitempty"`
	Port uint16 `json:"port,omitempty"`
}
