package api

import (
	"strings"
	"time"
)

// Egress lists what a sandbox may reach: host names, *.wildcards, addresses and CIDRs, each with an
// optional port. An empty list is no network. It can only narrow the pool's list.
type Egress struct {
	Allow []string `json:"allow"`
}

// tooWide is part of the protocol: it tells this refusal from that of a token, which has the same code.
const tooWide = "egress.allow can only narrow the pool's list"

// EgressTooWide returns the refusal of a list that the pool's does not cover.
func EgressTooWide(why error) error { return Errorf(CodeForbidden, "%s: %v", tooWide, why) }

// IsEgressTooWide reports whether err is such a refusal, also one that came in a reply.
func IsEgressTooWide(err error) bool {
	return CodeOf(err) == CodeForbidden && strings.Contains(err.Error(), tooWide)
}

// Connection records a connection that has ended or was refused, or a refused lookup.
type Connection struct {
	Lease string `json:"lease"`
	Host  string `json:"host"`
	// Port is 0 for a lookup.
	Port uint16 `json:"port"`
	// Address is what Host resolved to.
	Address string `json:"address,omitempty"`
	// Verdict is allowed, refused, failed (allowed, but not to be had) or cut (the list was narrowed).
	Verdict       string    `json:"verdict"`
	Reason        string    `json:"reason,omitempty"`
	BytesSent     int64     `json:"bytes_sent"`
	BytesReceived int64     `json:"bytes_received"`
	StartedAt     time.Time `json:"started_at"`
	EndedAt       time.Time `json:"ended_at"`
	// Secrets names the secrets that were put into its requests.
	Secrets []string `json:"secrets,omitempty"`
	// Omitted counts the refusals before this one that came too fast to get a record each.
	Omitted int `json:"omitted,omitempty"`
}

// ConnectionList is the latest of a lease's connections, oldest first.
type ConnectionList struct {
	Connections []Connection `json:"connections"`
	// Truncated says that older records have been dropped.
	Truncated bool `json:"truncated"`
}

const (
	// TunnelProtocol is the Upgrade that turns POST /v1/leases/{id}/tunnels/{port} into a TCP connection.
	TunnelProtocol = "tcp"
	// SandboxAuthorization reaches a server in the sandbox as Authorization, which itself never does.
	SandboxAuthorization = "Sandbox-Authorization"
)
