package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/paddock-rl/paddock/internal/egress/allow"
)

// ErrRefused is wrapped by the errors of connections that a Gate forbids.
var ErrRefused = errors.New("refused")

var (
	errClosed = errors.New("the sandbox's network was closed")
	errCut    = errors.New("the lease's list no longer allows it")
)

// New connections are slowed past this rate. Each is recorded, so this bounds the records too.
const (
	dialsPerSecond = 200
	dialBurst      = 2000
)

// Gate is one sandbox's way out. It is safe for concurrent use, and trusts none of its arguments.
type Gate struct {
	pool      *Pool
	hooks     Hooks
	refusals  *refusals
	dials     *rate.Limiter
	bandwidth *rate.Limiter // nil without a cap
	// upstreams bounds the connections behind intercepted ones, of which one may need many.
	upstreams chan struct{}
	// busy counts all that may still call a hook. It is raised under mu, while not closed.
	busy sync.WaitGroup

	mu     sync.Mutex
	list   allow.List // within the pool's ceiling
	open   map[*connection]struct{}
	closed bool
}

// NewGate returns a Gate that allows what both list and the pool's ceiling allow.
func (p *Pool) NewGate(list allow.List, hooks Hooks) *Gate {
	if hooks.Record == nil {
		hooks.Record = func(Record) {}
	}
	if hooks.Disturbed == nil {
		hooks.Disturbed = func(string) {}
	}
	if hooks.Connecting == nil {
		hooks.Connecting = func() func(Record) { return func(Record) {} }
	}
	if hooks.Requesting == nil {
		hooks.Requesting = func(Request) func(int) { return func(int) {} }
	}
	g := &Gate{
		pool: p, hooks: hooks, refusals: newRefusals(), dials: rate.NewLimiter(dialsPerSecond, dialBurst),
		upstreams: make(chan struct{}, p.config.MaxConnections),
		list:      list.Intersect(p.ceiling), open: map[*connection]struct{}{},
	}
	if perSecond := float64(p.config.BandwidthMbits) * 1e6 / 8; perSecond > 0 {
		g.bandwidth = rate.NewLimiter(rate.Limit(perSecond), int(min(perSecond/10, 4<<20)))
	}
	return g
}

// SetAllow replaces the list, again within the ceiling. When it returns, the connections that are
// no longer allowed have been cut and recorded.
func (g *Gate) SetAllow(list allow.List) {
	list = list.Intersect(g.pool.ceiling)
	var cut []*connection
	g.mu.Lock()
	g.list = list
	for c := range g.open {
		if !list.Allows(c.host, c.port) || c.addr.IsValid() && g.guard(c.host, c.addr, c.port) != nil {
			c.cancel(errCut)
			cut = append(cut, c)
		}
	}
	g.mu.Unlock()
	for _, c := range cut {
		<-c.ended
	}
}

// Open returns the number of connections that are open or being made.
func (g *Gate) Open() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.open)
}

// Close ends and records every connection, and refuses all that follow. It is safe to repeat.
func (g *Gate) Close() {
	g.mu.Lock()
	g.closed = true
	for c := range g.open {
		c.cancel(errClosed)
	}
	g.mu.Unlock()
	g.busy.Wait()
	if r, ok := g.refusals.rest(); ok {
		g.hooks.Record(r)
	}
}

// enter raises busy, unless g is closed.
func (g *Gate) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.busy.Add(1)
	}
	return !g.closed
}

// Lookup answers the guest's DNS from the lists alone. It returns nil for a name that is refused,
// and otherwise the ports of the ceiling, so that an address that the guest has cached stays good
// when the list is widened.
func (g *Gate) Lookup(name string) []uint16 {
	if !g.enter() {
		return nil
	}
	defer g.busy.Done()
	host, err := allow.ParseHost(name)
	if err != nil {
		g.refuse(printable(name), 0, err)
		return nil
	}
	g.mu.Lock()
	list := g.list
	g.mu.Unlock()
	if len(list.Ports(host)) == 0 {
		g.refuse(host.String(), 0, errors.New("the name is not on the lease's list"))
		return nil
	}
	return g.pool.ceiling.Ports(host)
}

// Dial connects the guest to port on a name or an address. The connection has CloseWrite. Once
// cut it gives an error, never io.EOF. It is recorded when closed, and ctx bounds only its making.
func (g *Gate) Dial(ctx context.Context, name string, port uint16) (net.Conn, error) {
	if !g.enter() {
		return nil, fmt.Errorf("%w: %w", ErrRefused, errClosed)
	}
	defer g.busy.Done()
	host, err := allow.ParseHost(name)
	if err != nil {
		g.refuse(printable(name), port, err)
		return nil, fmt.Errorf("%w: %w", ErrRefused, err)
	}
	c, err := g.admit(host, port)
	if err != nil {
		g.refuse(host.String(), port, err)
		return nil, fmt.Errorf("%w: %w", ErrRefused, err)
	}
	if err := c.start(ctx); err != nil {
		return nil, err
	}
	return c, nil
}

func (g *Gate) admit(host allow.Host, port uint16) (*connection, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch limit := g.pool.config.MaxConnections; {
	case g.closed:
		return nil, errClosed
	case !g.list.Allows(host, port):
		return nil, fmt.Errorf("port %d of %s is not on the lease's list", port, host)
	case len(g.open) >= limit:
		return nil, fmt.Errorf("the sandbox has %d connections open, which is the pool's max_connections", limit)
	}
	c := newConnection(g, host, port)
	g.open[c] = struct{}{}
	g.busy.Add(1)
	return c, nil
}

// leave is the last step of every connection that admit returned.
func (g *Gate) leave(c *connection, r Record) {
	defer g.busy.Done()
	c.report(r)
	g.hooks.Record(r)
	g.mu.Lock()
	delete(g.open, c)
	g.mu.Unlock()
	close(c.ended)
}

func (g *Gate) refuse(host string, port uint16, why error) {
	now := time.Now()
	r := Record{Host: host, Port: port, Verdict: VerdictRefused, Reason: why.Error(), StartedAt: now, EndedAt: now}
	if r, ok := g.refusals.admit(r); ok {
		g.hooks.Connecting()(r)
		g.hooks.Record(r)
	}
}

// printable makes text from outside short and safe for a terminal.
func printable(text string) string {
	const limit = 400
	text = text[:min(len(text), limit)]
	for _, c := range []byte(text) {
		if c < ' ' || c > '~' {
			return strconv.QuoteToASCII(text)
		}
	}
	return text
}

// Codes that a Gate gives to Hooks.Disturbed.
const (
	// DisturbedSecretUnavailable: Vault gave no value, or the node could not end TLS.
	DisturbedSecretUnavailable = "secret_unavailable"
	// DisturbedProxyUnavailable: the operator's proxy was down, or refused the node's password.
	DisturbedProxyUnavailable = "proxy_unavailable"
)

// Verdict is what became of a connection or a lookup.
type Verdict string

// The verdicts.
const (
	// VerdictAllowed: the connection was made. It may have a Reason if it ended badly.
	VerdictAllowed Verdict = "allowed"
	// VerdictRefused: the list, the address guard or a limit forbade it, or one of its requests.
	VerdictRefused Verdict = "refused"
	// VerdictFailed: it was allowed, but the upstream or a secret could not be had.
	VerdictFailed Verdict = "failed"
	// VerdictCut: the list was narrowed while it was open.
	VerdictCut Verdict = "cut"
)

// Record describes a connection that has ended, or a lookup that was refused.
type Record struct {
	Host string `json:"host"`
	// Port is 0 for a lookup.
	Port uint16 `json:"port"`
	// Address is what Host resolved to.
	Address string  `json:"address,omitempty"`
	Verdict Verdict `json:"verdict"`
	Reason  string  `json:"reason,omitempty"`
	// BytesSent and BytesReceived are counted as the guest sees them.
	BytesSent     int64     `json:"bytes_sent"`
	BytesReceived int64     `json:"bytes_received"`
	StartedAt     time.Time `json:"started_at"`
	EndedAt       time.Time `json:"ended_at"`
	// Secrets holds the Env of each secret that was put into a request.
	Secrets []string `json:"secrets,omitempty"`
	// Omitted counts the refusals before this one that came too fast to get a record each.
	Omitted int `json:"omitted,omitempty"`
}

// Hooks tell a Gate's owner what happens. Any may be nil. They are called from many goroutines,
// also from within SetAllow and Close, and never after Close has returned. They must not call
// those two, nor wait for a lock that is held around them.
type Hooks struct {
	Record func(Record)
	// Disturbed is called before the guest can see the failure.
	Disturbed func(code string)
	// Connecting is called when what will have a Record begins, and its result with that Record.
	Connecting func() (ended func(Record))
	// Requesting is called when a request to a secret's host begins, and its result with the reply's
	// status, or with 0 if there was none.
	Requesting func(Request) (ended func(status int))
}

// Request describes a request that a Gate reads. It has no path and no header, which may hold credentials.
type Request struct {
	Method, Scheme, Host string
	Port                 uint16
}

// refusals bounds the records of refusals, which cost a guest nothing to cause.
type refusals struct {
	limit *rate.Limiter

	mu      sync.Mutex
	last    Record
	omitted int
}

func newRefusals() *refusals { return &refusals{limit: rate.NewLimiter(10, 100)} }

// admit returns r, and whether to pass it on.
func (f *refusals) admit(r Record) (Record, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	// One getaddrinfo asks for a name several times.
	if r.Port == 0 && f.last.Port == 0 && r.Host == f.last.Host && r.StartedAt.Sub(f.last.StartedAt) < time.Second {
		return r, false
	}
	f.last = r
	if !f.limit.Allow() {
		f.omitted++
		return r, false
	}
	r.Omitted, f.omitted = f.omitted, 0
	return r, true
}

// rest returns the last refusal, if it was omitted.
func (f *refusals) rest() (Record, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	r, omitted := f.last, f.omitted
	r.Omitted, f.omitted = omitted-1, 0
	return r, omitted > 0
}
