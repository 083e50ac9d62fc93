// Package leasetest makes real leases that need no sandbox, for tests of the tables that hold them.
package leasetest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/meter"
	"github.com/paddock-rl/paddock/driver/internal/metrics"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/driver/internal/workers"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Host makes leases.
type Host struct {
	// Network is the egress of every slot. It allows nothing.
	Network *egress.Pool
	host    *lease.Host
}

// NewHost returns a Host whose leases call changed when they end.
func NewHost(t *testing.T, changed func(*lease.Lease)) *Host {
	network, err := egress.NewPool(egress.Policy{}, egress.Options{}, "")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, network.Close(context.Background())) })
	logger := hclog.NewNullLogger()
	accounts, err := meter.Open(meter.Config{Dir: t.TempDir(), Logger: logger})
	require.NoError(t, err)
	return &Host{Network: network, host: &lease.Host{
		Dir: t.TempDir(), Moves: lease.NewMoveQueue(), Logger: logger, Meter: accounts, Metrics: metrics.New(),
		Network: func(string) *egress.Pool { return network }, DiskLow: func() bool { return false }, Changed: changed,
	}}
}

// Lease returns an unconfirmed lease whose sandbox has failed. Such a lease keeps its slot until it ends.
func (h *Host) Lease(terms lease.Terms) (*lease.Lease, error) {
	name := fmt.Sprintf("%s-%d", terms.ID, terms.Epoch)
	if err := os.MkdirAll(filepath.Join(h.host.Dir, name), 0o700); err != nil {
		return nil, err
	}
	view := api.Lease{ID: terms.ID, Node: "node", State: api.StateFailed, Reason: api.ReasonGuestDied}
	record := map[string]any{"terms": terms, "state": map[string]any{"view": view, "ttl": time.Hour}}
	if err := statefile.Write(filepath.Join(h.host.Dir, name, "lease.json"), 1, record); err != nil {
		return nil, err
	}
	return lease.Load(context.Background(), h.host, name)
}

// Spares stands in for a spares.Pool that never has one ready. Its claims must not be waited for or cancelled.
type Spares struct{ Demand spares.Demand }

// Claim returns a claim that never finishes.
func (*Spares) Claim(instance.Origin) *spares.Claim { return new(spares.Claim) }

// Ready returns nothing.
func (*Spares) Ready() map[instance.Origin]int { return nil }

// Want keeps demand.
func (s *Spares) Want(demand spares.Demand) { s.Demand = demand }

// Slots returns an active table with one spare for resets.
func Slots(pool *Spares) *slots.Table {
	table := slots.New(slots.Config{
		Spares: pool, ResetSpares: 1, Describe: func() nodeapi.Status { return nodeapi.Status{} }, Changed: func() {},
		CanRun: func(string) bool { return true }, ShortOfDisk: func(int) bool { return false }, Unleased: func(map[meter.Pool]int) {},
	})
	table.SetActive(true)
	return table
}

// Slot describes a slot of the default pool. Its task and its allocation are both named by its index.
func (h *Host) Slot(index int) slots.Spec {
	id := strconv.Itoa(index)
	return slots.Spec{
		TaskID: id, AllocID: id, Index: index, Network: h.Network, Log: &Log{}, Job: slots.Job{Namespace: "default", ID: "job"},
		Pool: nodeapi.Pool{Name: api.DefaultPool, Tenant: api.DefaultTenant, Template: "base"},
	}
}

// Request asks for the first placement of leases of the default pool. Its grant is the first lease's id.
func Request(ids ...string) nodeapi.HoldRequest {
	req := nodeapi.HoldRequest{Grant: ids[0], Request: api.LeaseRequest{Pool: api.DefaultPool}}
	for _, id := range ids {
		req.Leases = append(req.Leases, nodeapi.Route{ID: id, Tenant: api.DefaultTenant, Epoch: 1})
	}
	return req
}

// Log is a slots.Log that keeps its lines.
type Log struct {
	mu    sync.Mutex
	lines []string
}

// Note adds a line.
func (l *Log) Note(format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, fmt.Sprintf(format, args...))
}

// Announce adds a line.
func (l *Log) Announce(format string, args ...any) { l.Note(format, args...) }

// Lines returns the lines so far.
func (l *Log) Lines() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.lines)
}

// Recorder is a leasetable.Recorder that sends each lease whose end it records.
type Recorder chan *lease.Lease

// RecordArrival does nothing.
func (Recorder) RecordArrival(context.Context, *lease.Lease) error { return nil }

// RecordEnd blocks until l has been received.
func (r Recorder) RecordEnd(ctx context.Context, l *lease.Lease) error {
	select {
	case r <- l:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Workers returns a group that ends with the test.
func Workers(t *testing.T) *workers.Group {
	group := workers.New()
	t.Cleanup(func() {
		group.Stop()
		group.Wait()
	})
	return group
}
