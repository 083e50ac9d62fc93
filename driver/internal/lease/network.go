package lease

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/grader"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/internal/guest"
)

// connectionLinger is how long a move still counts a connection that has closed, so that it does not cut in
// between one download of a program and the next.
const connectionLinger = 50 * time.Millisecond

// Narrow checks a caller's list against a pool's ceiling, and returns it in its normal form.
// No list stands for the ceiling.
func Narrow(network *egress.Pool, asked *api.Egress) ([]string, error) {
	list := network.Ceiling()
	if asked != nil {
		var err error
		if list, err = allow.Parse(asked.Allow); err != nil {
			return nil, api.Errorf(api.CodeInvalid, "egress.allow: %v", err)
		}
		if err := network.Ceiling().Covers(list); err != nil {
			return nil, api.EgressTooWide(err)
		}
	}
	return append([]string{}, list.Strings()...), nil
}

// Intersect returns what both lists allow.
func Intersect(a, b []string) []string {
	return append([]string{}, listOf(a).Intersect(listOf(b)).Strings()...)
}

// listOf parses a list that Narrow returned. One that does not parse allows nothing.
func listOf(entries []string) allow.List {
	list, _ := allow.Parse(entries)
	return list
}

// network gives each sandbox of a lease its egress, and knows whether the present one has connections.
type network struct {
	*scope
	pool        *egress.Pool // nil if the slot has gone
	connections connectionLog
	egress      atomic.Pointer[egress.Gate] // nil unless the lease is running
	// inbound counts the connections to ports in the sandbox.
	inbound atomic.Int64
}

// attach lets inst reach what entries allow, until closeEgress. It calls dialed after each connection that was
// made, and disturbed for a fault of the platform. Their locks must not be held around closeEgress or setAllow.
func (n *network) attach(inst *instance.Instance, entries []string, dialed func(), disturbed func(code string)) (closeEgress func()) {
	hooks := n.spans.Watch(egress.Hooks{
		Record: n.record, Disturbed: disturbed,
		Connecting: func() func(egress.Record) { return func(egress.Record) {} },
	})
	beginSpan := hooks.Connecting
	hooks.Connecting = func() func(egress.Record) {
		endSpan, closed := beginSpan(), n.gate.countConnection()
		return func(r egress.Record) {
			endSpan(r)
			if r.Verdict == egress.VerdictRefused {
				closed()
			} else {
				time.AfterFunc(connectionLinger, closed)
			}
		}
	}
	gate := n.pool.NewGate(listOf(entries), hooks)
	n.egress.Store(gate)
	inst.ServeEgress(watchedEgress{gate, dialed})
	return gate.Close
}

// attachCopy lets a sandbox that only grades reach what entries allow. Its connections are recorded as the lease's,
// but no move waits for them, and their faults do not mark the lease.
func (n *network) attachCopy(inst *instance.Instance, entries []string, disturbed func(code string)) grader.Network {
	gate := n.pool.NewGate(listOf(entries), egress.Hooks{Record: n.record, Disturbed: disturbed})
	inst.ServeEgress(gate)
	return grader.Network{Allow: func(entries []string) { gate.SetAllow(listOf(entries)) }, Close: gate.Close}
}

func (n *network) detach() { n.egress.Store(nil) }

func (n *network) setAllow(entries []string) {
	if gate := n.egress.Load(); gate != nil {
		gate.SetAllow(listOf(entries))
	}
}

func (n *network) connected() bool {
	gate := n.egress.Load()
	return n.inbound.Load() > 0 || gate != nil && gate.Open() > 0
}

func (n *network) record(r egress.Record) {
	n.host.Metrics.Connected(r)
	connection := api.Connection{
		Lease: n.ID, Host: r.Host, Port: r.Port, Address: r.Address, Verdict: string(r.Verdict), Reason: r.Reason,
		BytesSent: r.BytesSent, BytesReceived: r.BytesReceived, StartedAt: r.StartedAt.UTC(), EndedAt: r.EndedAt.UTC(),
		Secrets: r.Secrets, Omitted: r.Omitted,
	}
	n.recorder.add(api.Record{Kind: api.KindConnection, Connection: &connection})
	if err := n.connections.add(connection); err != nil {
		n.log.Error("a connection was not recorded", "error", err)
	}
}

// watchedEgress calls dialed before the guest gets a connection.
type watchedEgress struct {
	*egress.Gate
	dialed func()
}

func (e watchedEgress) Dial(ctx context.Context, host string, port uint16) (net.Conn, error) {
	conn, err := e.Gate.Dial(ctx, host, port)
	if err == nil {
		e.dialed()
	}
	return conn, err
}

// Conn is a connection to a port in the sandbox.
type Conn struct {
	*guest.Conn
	// Life ends with the sandbox.
	Life context.Context
	gate *gate
}

// Read drops what the guest sends after the snapshot of a pause, since the lease goes on from before that.
func (c Conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if lost := c.gate.awaitResult(); lost != nil {
		return 0, lost
	}
	return n, err
}

const (
	connectionsFile  = "connections.jsonl"
	connectionsBytes = 1 << 20
)

// connectionLog keeps a lease's connections as lines of JSON in two files. When the newer is full it replaces the
// older, so a lease keeps its latest 4,000 or so, whatever its guest does.
type connectionLog struct {
	dir string
	mu  sync.Mutex
}

type connectionLine struct {
	Version int `json:"version"`
	// Dropped marks the first line of a file whose making dropped older records.
	Dropped    bool           `json:"dropped,omitempty"`
	Connection api.Connection `json:"connection"`
}

func (c *connectionLog) add(connection api.Connection) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	path, line := filepath.Join(c.dir, connectionsFile), connectionLine{Version: recordVersion, Connection: connection}
	if info, err := os.Stat(path); err == nil && info.Size() > connectionsBytes {
		_, err := os.Stat(path + ".old")
		line.Dropped = err == nil
		if err := os.Rename(path, path+".old"); err != nil {
			return err
		}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(file).Encode(line), file.Close())
}

func (c *connectionLog) list() (api.ConnectionList, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	list := api.ConnectionList{Connections: []api.Connection{}}
	for _, name := range []string{connectionsFile + ".old", connectionsFile} {
		data, err := os.ReadFile(filepath.Join(c.dir, name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return list, err
		}
		for text := range bytes.Lines(data) {
			var line connectionLine
			if err := json.Unmarshal(text, &line); err != nil { // torn by a full disk
				list.Truncated = true
				continue
			}
			list.Connections = append(list.Connections, line.Connection)
			list.Truncated = list.Truncated || line.Dropped
		}
	}
	return list, nil
}

// unchangedDuring keeps the files as they are while f reads them.
func (c *connectionLog) unchangedDuring(f func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return f()
}
