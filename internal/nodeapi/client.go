package nodeapi

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/paddock-rl/paddock/api"
)

const (
	connectTimeout = 10 * time.Second
	// idleConnections lets a burst of a thousand commands find its connections again.
	idleConnections = 2048
	// watchSilence is how long a watch may be quiet before the node counts as unreachable.
	watchSilence = 5 * Heartbeat
)

// Client calls one node. The node's refusals are of type *api.Error; any other error leaves
// the outcome unknown. Only the caller's context limits how long a call takes.
type Client struct {
	addr      string
	transport *http.Transport
}

// NewClient returns a client for the node at addr, a host and port.
func NewClient(addr string, config *tls.Config) *Client {
	return &Client{addr: addr, transport: &http.Transport{
		DialTLSContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return dial(ctx, addr, config) },
		// net/http sends an upload in pieces of 32 KiB, and each should leave with its framing in one call.
		WriteBufferSize:     33 << 10,
		MaxIdleConnsPerHost: idleConnections,
		IdleConnTimeout:     time.Minute,
		DisableCompression:  true,
		// A node asks for an upload's body when the lease takes the call, which a move can hold up.
		ExpectContinueTimeout: time.Hour,
	}}
}

// Close drops the idle connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// RoundTrip sends r to the node, whatever host it names.
func (c *Client) RoundTrip(r *http.Request) (*http.Response, error) {
	out, target := *r, *r.URL
	target.Scheme, target.Host = "https", c.addr
	out.URL, out.Host = &target, ""
	return c.transport.RoundTrip(&out)
}

// Health returns nil if the node answers.
func (c *Client) Health(ctx context.Context) error {
	return c.call(ctx, http.MethodGet, "/node/v1/health", nil, nil)
}

// Watch calls each for every event, until ctx is done or the stream breaks or falls silent.
func (c *Client) Watch(ctx context.Context, each func(Event)) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(watchSilence, func() { cancel(errors.New("the watch fell silent")) })
	defer silence.Stop()
	reply, err := c.send(ctx, http.MethodGet, "/node/v1/watch", nil, nil)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	for decoder := json.NewDecoder(reply.Body); ; {
		var event Event
		if err := decoder.Decode(&event); err != nil {
			return fmt.Errorf("watch the node at %s: %w", c.addr, err)
		}
		silence.Reset(watchSilence)
		each(event)
	}
}

// Hold takes slots, or fails with no_capacity.
func (c *Client) Hold(ctx context.Context, request HoldRequest) (hold Hold, err error) {
	err = c.call(ctx, http.MethodPost, "/node/v1/holds", request, &hold)
	return hold, err
}

// Ready waits up to ReadyPoll for a hold's sandboxes, and keeps the hold alive.
func (c *Client) Ready(ctx context.Context, grant string) (hold Hold, err error) {
	err = c.call(ctx, http.MethodPost, "/node/v1/holds/"+grant+"/ready", nil, &hold)
	return hold, err
}

// Confirm turns a hold whose grant is committed into leases.
func (c *Client) Confirm(ctx context.Context, grant string) ([]api.Lease, error) {
	var reply Leases
	err := c.call(ctx, http.MethodPost, "/node/v1/holds/"+grant+"/confirm", nil, &reply)
	return reply.Leases, err
}

// Drop gives up a hold whose grant can no longer be committed.
func (c *Client) Drop(ctx context.Context, grant string) error {
	return c.call(ctx, http.MethodDelete, "/node/v1/holds/"+grant, nil, nil)
}

// Read returns those of the leases that the node knows.
func (c *Client) Read(ctx context.Context, leases []Route) ([]api.Lease, error) {
	var reply Leases
	err := c.call(ctx, http.MethodPost, "/node/v1/leases/read", ReadRequest{Leases: leases}, &reply)
	return reply.Leases, err
}

// Prefetch has the node start to fetch templates, named by digest.
func (c *Client) Prefetch(ctx context.Context, templates []string) error {
	return c.call(ctx, http.MethodPost, "/node/v1/prefetch", PrefetchRequest{Templates: templates}, nil)
}

// Blobs returns the digests of the blobs that the node depends on.
func (c *Client) Blobs(ctx context.Context) ([]string, error) {
	var reply Blobs
	err := c.call(ctx, http.MethodGet, "/node/v1/blobs", nil, &reply)
	return reply.InUse, err
}

// Unsent returns what the node holds of a lease's trajectory.
func (c *Client) Unsent(ctx context.Context, lease Route) (map[uint64]string, error) {
	var reply Unsent
	err := c.call(ctx, http.MethodPost, "/node/v1/trajectories/read", lease, &reply)
	return reply.Placements, err
}

// Release ends a lease.
func (c *Client) Release(ctx context.Context, lease Route) error {
	header := http.Header{}
	lease.SetHeaders(header)
	reply, err := c.send(ctx, http.MethodDelete, "/v1/leases/"+lease.ID, header, nil)
	if err != nil {
		return err
	}
	return reply.Body.Close()
}

// SetHeaders marks a call as forwarded for r.
func (r Route) SetHeaders(header http.Header) {
	header.Set(TenantHeader, r.Tenant)
	header.Set(EpochHeader, fmt.Sprint(r.Epoch))
}

func (c *Client) call(ctx context.Context, method, path string, in, out any) error {
	var body []byte
	if in != nil {
		var err error
		if body, err = json.Marshal(in); err != nil {
			return err
		}
	}
	reply, err := c.send(ctx, method, path, nil, body)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	// Reading to the end lets the connection be used again.
	data, err := io.ReadAll(reply.Body)
	if err == nil && out != nil {
		err = json.Unmarshal(data, out)
	}
	if err != nil {
		return fmt.Errorf("read the reply of the node at %s: %w", c.addr, err)
	}
	return nil
}

func (c *Client) send(ctx context.Context, method, path string, header http.Header, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "https://"+c.addr+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if header != nil {
		request.Header = header
	}
	api.SendTrace(ctx, request.Header)
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	} else {
		// Every call without a body is safe to repeat. The empty entry is not sent: it lets
		// the transport try again when a kept connection turns out to be closed.
		request.Header["Idempotency-Key"] = nil
	}
	reply, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("reach the node at %s: %w", c.addr, err)
	}
	if reply.StatusCode < http.StatusMultipleChoices {
		return reply, nil
	}
	defer reply.Body.Close()
	var failure api.ErrorBody
	if data, err := io.ReadAll(reply.Body); err != nil || json.Unmarshal(data, &failure) != nil || failure.Error == nil {
		return nil, fmt.Errorf("the node at %s answered %s", c.addr, reply.Status)
	}
	return nil, failure.Error
}

// CloseSlots returns the allocations of the closure that are empty.
func (c *Client) CloseSlots(ctx context.Context, closure Closure) ([]string, error) {
	var reply Closed
	err := c.call(ctx, http.MethodPost, "/node/v1/closures", closure, &reply)
	return reply.Empty, err
}

// Fork takes the snapshot for a fork. Consul has its record on return.
func (c *Client) Fork(ctx context.Context, request ForkRequest) (snapshot Snapshot, err error) {
	err = c.call(ctx, http.MethodPost, "/node/v1/fork", request, &snapshot)
	return snapshot, err
}

// RemoveVolume deletes a volume's files.
func (c *Client) RemoveVolume(ctx context.Context, dir string) error {
	return c.call(ctx, http.MethodPost, "/node/v1/volumes/remove", RemoveVolumeRequest{Dir: dir}, nil)
}
