package lease

import (
	"context"
	"net"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/internal/guest"
)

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

// SetEgress replaces what the sandbox may reach. When it returns, connections that are no longer
// allowed have been cut. No list stands for the pool's.
func (l *Lease) SetEgress(ctx context.Context, asked *api.Egress) (api.Lease, error) {
	ctx, done, err := l.beginSwap(ctx)
	if err != nil {
		return api.Lease{}, err
	}
	defer done()
	entries, err := Narrow(l.network, asked)
	if err == nil && l.Checkpoint { // the next checkpoint may come too late to keep a rollback from reopening it
		err = l.host.Shelf.Narrow(ctx, l.ID, l.Epoch, entries)
	}
	if err != nil {
		return api.Lease{}, err
	}
	l.mu.Lock()
	before, gate := l.state.View.Egress, l.gate
	l.state.View.Egress.Allow = entries
	// Unlike the rest of the record, a stale list would be dangerous: a restart would reopen it.
	if err = l.write(); err != nil {
		l.state.View.Egress = before
	} else {
		l.Record(api.Record{Kind: api.KindEgress, Egress: &api.Egress{Allow: entries}})
	}
	view := l.viewLocked()
	l.mu.Unlock()
	if err == nil && gate != nil {
		gate.SetAllow(listOf(entries))
	}
	return view, err
}

// openGateLocked gives b its way out. The gate's hooks take the lease's mutex, so the gate must not
// be closed or changed under it.
func (l *Lease) openGateLocked(b *instance.Instance) *egress.Gate {
	gate := l.network.NewGate(listOf(l.state.View.Egress.Allow), l.spans.Watch(egress.Hooks{
		Record: l.recordConnection,
		Disturbed: func(code string) {
			l.mu.Lock()
			defer l.mu.Unlock()
			if l.box == b {
				l.disturbLocked(code)
			}
		},
	}))
	b.ServeEgress(watchedGate{gate, l})
	return gate
}

// watchedGate notes on disk that the sandbox has connections, so that the next driver can tell that
// its predecessor's death cut some.
type watchedGate struct {
	*egress.Gate
	lease *Lease
}

func (g watchedGate) Dial(ctx context.Context, host string, port uint16) (net.Conn, error) {
	conn, err := g.Gate.Dial(ctx, host, port)
	if err == nil {
		g.lease.mu.Lock()
		defer g.lease.mu.Unlock()
		g.lease.noteConnectedLocked(true)
	}
	return conn, err
}

func (l *Lease) noteConnectedLocked(connected bool) {
	if l.state.Connected != connected && l.goneLocked() == nil {
		l.state.Connected = connected
		l.saveLocked()
	}
}

func (l *Lease) connected() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.connectedLocked()
}

func (l *Lease) connectedLocked() bool { return l.inbound > 0 || l.gate != nil && l.gate.Open() > 0 }

// Conn is a connection to a port in the sandbox.
type Conn struct {
	*guest.Conn
	// Life ends with the sandbox.
	Life  context.Context
	lease *Lease
}

// Read withholds what the guest says after the snapshot of a pause, since it will not have said it.
func (c Conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if paused := c.lease.overtaken(); paused != nil {
		return 0, paused
	}
	return n, err
}

// Dial runs f with a connection to a port in the sandbox, as one call.
func (l *Lease) Dial(ctx context.Context, port uint16, f func(Conn) error) error {
	return l.Do(func(b *instance.Instance, agent *guest.Client) error {
		conn, err := agent.Dial(ctx, port)
		if err != nil {
			return err
		}
		defer conn.Close()
		l.countInbound(+1)
		defer l.countInbound(-1)
		return f(Conn{Conn: conn, Life: b.Life(), lease: l})
	})
}

func (l *Lease) countInbound(change int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inbound += change
	l.noteConnectedLocked(true) // Inspect clears it
}
