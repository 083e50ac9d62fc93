package api

import (
	"context"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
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

// SetEgress replaces what a sandbox may reach, and cuts the connections that are no longer allowed.
// It fails with forbidden for an entry outside the pool's list.
func (c *Client) SetEgress(ctx context.Context, lease string, egress Egress) (Lease, error) {
	if egress.Allow == nil {
		egress.Allow = []string{}
	}
	return fetch[Lease](ctx, c, to(routes.SetEgress, lease).withJSON(egress))
}

// ResetEgress gives a sandbox the whole of its pool's list.
func (c *Client) ResetEgress(ctx context.Context, lease string) (Lease, error) {
	return fetch[Lease](ctx, c, to(routes.ResetEgress, lease))
}

// Connections lists the latest connections that a sandbox made or was refused.
func (c *Client) Connections(ctx context.Context, lease string) (ConnectionList, error) {
	return fetch[ConnectionList](ctx, c, to(routes.ListConnections, lease))
}

// Tunnel is a TCP connection to a server in a sandbox.
type Tunnel interface {
	io.ReadWriteCloser
	// CloseWrite gives the server end of input, and leaves its reply to be read.
	CloseWrite() error
}

// Dial connects to a port on the sandbox's loopback. It fails with not_found if nothing listens there.
// Once it has returned, cancelling ctx does not close the tunnel.
func (c *Client) Dial(ctx context.Context, lease string, port uint16) (Tunnel, error) {
	var tunnel Tunnel
	req := to(routes.OpenTunnel, lease, strconv.Itoa(int(port)))
	req.upgrade = TunnelProtocol
	err := c.send(ctx, req, func(resp *http.Response) error {
		var ok bool
		tunnel, ok = resp.Body.(Tunnel)
		if !ok {
			_ = resp.Body.Close()
			return foreignReply(CodeInvalid, "%s without a connection to use; a proxy must pass on HTTP/1.1 upgrades", resp.Status)
		}
		return nil
	})
	return tunnel, err
}
