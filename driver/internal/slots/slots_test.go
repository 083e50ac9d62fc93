package slots_test

import (
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/lease"
	"github.com/paddock-rl/paddock/driver/internal/leasetest"
	"github.com/paddock-rl/paddock/driver/internal/slots"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// modelSlot is what the table should know of a slot.
type modelSlot struct {
	*slots.Slot
	reserved                   []slots.Reservation
	lease                      *lease.Lease
	closed, stopped, abandoned bool
}

func (m *modelSlot) empty() bool { return m.reserved == nil && m.lease == nil }

func TestTheOfferAndTheDemandFollowTheSlotsPhases(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		require.NoError(t, flag.Set("rapid.seed", "1"))
	}
	host := leasetest.NewHost(t, func(*lease.Lease) {})
	var leases []*lease.Lease
	for i := range 4 {
		l, err := host.Lease(lease.Terms{ID: strconv.Itoa(i), Epoch: 1, Slot: strconv.Itoa(i)})
		require.NoError(t, err)
		leases = append(leases, l)
	}
	rapid.Check(t, func(t *rapid.T) {
		var pool leasetest.Spares
		table := leasetest.Slots(&pool)
		var model []*modelSlot
		for i := range leases {
			model = append(model, &modelSlot{Slot: table.Add(host.Slot(i))})
		}
		table.SetDigest(model[0].Template(), "digest")
		pick := func(t *rapid.T) *modelSlot { return model[rapid.IntRange(0, len(model)-1).Draw(t, "slot")] }
		t.Repeat(map[string]func(*rapid.T){
			"reserve": func(t *rapid.T) {
				lowest := slices.IndexFunc(model, func(m *modelSlot) bool { return m.empty() && !m.closed })
				reserved, err := table.Reserve(leasetest.Request("a"), nil, func(error) { model[lowest].abandoned = true })
				if lowest < 0 {
					require.Equal(t, api.CodeNoCapacity, api.CodeOf(err))
					return
				}
				require.NoError(t, err)
				require.Equal(t, lowest, reserved[0].Slot.Index)
				model[lowest].reserved = reserved
			},
			"assign": func(t *rapid.T) {
				m := pick(t)
				if m.reserved == nil {
					return
				}
				require.Equal(t, m.closed, m.abandoned)
				var made []*lease.Lease
				if rapid.Bool().Draw(t, "made") {
					m.lease, made = leases[m.Index], leases[m.Index:m.Index+1]
				}
				table.Assign(m.reserved, made)
				m.reserved = nil
			},
			"confirm": func(t *rapid.T) { table.Confirm([]*lease.Lease{leases[pick(t).Index]}) },
			"follow": func(t *rapid.T) {
				m := pick(t)
				state := rapid.SampledFrom([]api.State{api.StateRunning, api.StateFailed, api.StatePaused, api.StateEnded}).Draw(t, "state")
				table.Follow(leases[m.Index], api.Lease{State: state})
				if state == api.StatePaused || state == api.StateEnded {
					m.lease = nil
				}
			},
			"close or stop": func(t *rapid.T) {
				m := pick(t)
				table.Close(m.Slot, time.Hour)
				if m.closed && !m.stopped {
					require.Equal(t, time.Hour, <-m.Closed())
					table.Stop(m.Slot)
					m.stopped = true
				}
				m.closed = true
			},
			"": func(t *rapid.T) {
				var open, free, leaving, leased int
				for _, m := range model {
					require.True(t, table.Lease(m.Slot) == m.lease)
					require.Equal(t, m.stopped, table.Network(m.TaskID) == nil)
					switch {
					case m.closed && !m.stopped && m.lease != nil:
						leaving++
					case m.closed:
					case m.empty():
						free++
					case m.lease != nil:
						leased++
					}
					if !m.closed {
						open++
					}
				}
				status := table.Status()
				got := append(status.Pools, nodeapi.Pool{})[0]
				require.Equal(t, []int{open, free, open - free, leaving}, []int{got.Slots, got.Free, got.Leased, status.Leaving[api.DefaultPool]})
				require.Equal(t, free, pool.Demand.Slots[instance.Origin{Template: "digest"}])
				require.Equal(t, min(leased, 1), pool.Demand.Resets[instance.Origin{}])
			},
		})
	})
}

// stuckLog blocks each line until it is received.
type stuckLog chan string

func (l stuckLog) Note(format string, args ...any) {
	l <- ""
	l <- fmt.Sprintf(format, args...)
}

func (l stuckLog) Announce(format string, args ...any) { l.Note(format, args...) }

func TestASlowLogHoldsUpNoOtherSlot(t *testing.T) {
	host, table := leasetest.NewHost(t, nil), leasetest.Slots(&leasetest.Spares{})
	spec, log := host.Slot(0), make(stuckLog)
	spec.Log = log
	table.Add(spec)
	go table.SetDigest(spec.Template(), "")
	<-log
	_, err := table.Reserve(leasetest.Request("a"), nil, func(error) {})
	require.NoError(t, err)
	require.Contains(t, <-log, "no template named")
	table.SetDigest(spec.Template(), "") // a complaint is made once, or this would block
}

func TestAClosureWithholdsItsSlotsAcrossARestartUntilItExpires(t *testing.T) {
	host, path := leasetest.NewHost(t, nil), filepath.Join(t.TempDir(), "closures.json")
	log := &leasetest.Log{}
	open := func() (*slots.Table, *slots.Closures) {
		table := leasetest.Slots(&leasetest.Spares{})
		closures, err := slots.OpenClosures(path, table, hclog.NewNullLogger())
		require.NoError(t, err)
		spec := host.Slot(1)
		spec.Log = log
		table.Add(host.Slot(0))
		table.Add(spec)
		return table, closures
	}
	table, closures := open()
	_, err := table.Reserve(leasetest.Request("a"), nil, func(error) {})
	require.NoError(t, err)
	req := nodeapi.Closure{Pool: api.DefaultPool, Seq: 2, TTL: nodeapi.ClosureTTL, Allocs: []string{"1", "0"}}
	closed, err := closures.Set(req)
	require.NoError(t, err)
	require.Equal(t, []string{"1"}, closed.Empty)

	table, closures = open()
	require.Equal(t, 2, table.Status().Pools[0].Withheld)
	req.Seq, req.TTL = 1, time.Nanosecond
	_, err = closures.Set(req)
	require.Equal(t, api.CodeConflict, api.CodeOf(err))
	req.Seq = 3
	_, err = closures.Set(req)
	require.NoError(t, err)
	closures.Expire()
	require.Equal(t, 2, table.Status().Pools[0].Free)
	require.Equal(t, []string{"Closed to new leases, since Nomad may soon stop the slot", "Open to new leases again"}, log.Lines())
}
