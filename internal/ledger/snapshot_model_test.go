package ledger_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

type modelSnapshot struct {
	tenant, name  string
	visible, kept bool
}

// modelLease has the ids of the snapshots that a live lease refers to.
type modelLease struct {
	start, saved string
	paused       bool
}

// snapshotModel makes each change to the ledger and to itself.
type snapshotModel struct {
	t         *testing.T
	l         *ledger.Ledger
	random    *rand.Rand
	made      int
	snapshots map[string]*modelSnapshot
	leases    map[string]*modelLease
}

var (
	modelTenants = []string{"t", "t/a"}
	// One name begins another, and the last is also the id of the first snapshot.
	modelNames = []string{"a", "a:b", "000"}
)

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

// recentID may be that of a snapshot that has gone.
func (m *snapshotModel) recentID() string {
	return fmt.Sprintf("%03d", max(0, m.made-1-m.random.IntN(6)))
}

func (m *snapshotModel) named(tenant, name string) string {
	for id, s := range m.snapshots {
		if s.visible && s.tenant == tenant && s.name == name {
			return id
		}
	}
	return ""
}

func (m *snapshotModel) add() {
	s := hiddenSnapshot(fmt.Sprintf("%03d", m.made))
	want := &modelSnapshot{tenant: pick(m.random, modelTenants)}
	if s.Hidden = m.random.IntN(4) == 0; !s.Hidden {
		s.Name = pick(m.random, append([]string{""}, modelNames...))
		ttl := pick(m.random, []time.Duration{0, -time.Second, 2 * keptLong})
		if want.name, want.visible = s.Name, ttl >= 0; ttl != 0 {
			s.ExpiresAt = new(time.Now().Add(ttl))
		}
	}
	keep := pick(m.random, []time.Duration{0, 0, keptLong})
	err := m.l.Snapshots.Add(m.t.Context(), want.tenant, s, keep)
	if holder := m.named(want.tenant, s.Name); s.Name != "" && holder != "" {
		require.ErrorIs(m.t, err, ledger.ErrNameTaken)
		require.ErrorContains(m.t, err, holder)
		return
	}
	require.NoError(m.t, err)
	want.kept, m.snapshots[s.ID] = keep > 0, want
	m.made++
}

func (m *snapshotModel) remove() {
	id := m.recentID()
	err := m.l.Snapshots.Delete(m.t.Context(), id)
	if s := m.snapshots[id]; s == nil {
		require.ErrorIs(m.t, err, ledger.ErrNotFound)
	} else {
		require.NoError(m.t, err)
		s.visible = false
	}
}

func (m *snapshotModel) release() {
	id := m.recentID()
	err := m.l.Snapshots.Release(m.t.Context(), id)
	if s := m.snapshots[id]; s == nil {
		require.ErrorIs(m.t, err, ledger.ErrNotFound)
	} else {
		require.NoError(m.t, err)
		s.kept = false
	}
}

func (m *snapshotModel) startLease() {
	grant, start := newGrant(fmt.Sprint(m.random.Uint64()), 1), m.recentID()
	grant.Leases[0].Start = start
	err := m.l.Grants.Commit(m.t.Context(), grant)
	if s := m.snapshots[start]; s == nil {
		require.Equal(m.t, api.CodeNotFound, api.CodeOf(err))
	} else {
		require.NoError(m.t, err)
		m.leases[grant.ID] = &modelLease{start: start}
	}
}

// anyLease returns nil if there is none.
func (m *snapshotModel) anyLease() (string, *modelLease) {
	ids := slices.Sorted(maps.Keys(m.leases))
	if len(ids) == 0 {
		return "", nil
	}
	id := pick(m.random, ids)
	return id, m.leases[id]
}

func (m *snapshotModel) saveLease() {
	id, lease := m.anyLease()
	if lease == nil || lease.paused {
		return
	}
	saved, pause := nodeapi.Saved{Snapshot: m.recentID()}, m.random.IntN(2) == 0
	var err error
	if pause {
		err = m.l.Leases.Pause(m.t.Context(), 1, api.Lease{ID: id, State: api.StatePaused}, saved)
	} else {
		err = m.l.Leases.Checkpoint(m.t.Context(), id, 1, saved)
	}
	if s := m.snapshots[saved.Snapshot]; s == nil {
		require.ErrorIs(m.t, err, ledger.ErrNotFound)
	} else {
		require.NoError(m.t, err)
		lease.saved, lease.paused = saved.Snapshot, pause
	}
}

func (m *snapshotModel) endLease() {
	id, lease := m.anyLease()
	if lease == nil {
		return
	}
	if record := readLease(m.t, m.l, id); lease.paused {
		require.NoError(m.t, m.l.Leases.EndPaused(m.t.Context(), record, api.ReasonReleased))
	} else {
		require.NoError(m.t, m.l.Leases.End(m.t.Context(), 1, record.Lease))
	}
	delete(m.leases, id)
}

func (m *snapshotModel) sweep() {
	require.NoError(m.t, m.l.Snapshots.Sweep(m.t.Context(), time.Now().Add(soon)))
	used := map[string]bool{}
	for _, lease := range m.leases {
		used[lease.start], used[lease.saved] = true, true
	}
	maps.DeleteFunc(m.snapshots, func(id string, s *modelSnapshot) bool { return !s.visible && !s.kept && !used[id] })
}

func (m *snapshotModel) check() {
	require.Equal(m.t, slices.Sorted(maps.Keys(m.snapshots)), snapshotIDs(m.t, m.l, ""))
	for _, tenant := range modelTenants {
		for _, ref := range append([]string{m.recentID()}, modelNames...) {
			want := m.named(tenant, ref)
			if s := m.snapshots[ref]; s != nil && s.visible && s.tenant == tenant {
				want = ref
			}
			found, err := m.l.Snapshots.Find(m.t.Context(), tenant, ref)
			if want == "" {
				require.ErrorIs(m.t, err, ledger.ErrNotFound, "%s of %s", ref, tenant)
			} else {
				require.NoError(m.t, err)
				require.Equal(m.t, want, found.ID, "%s of %s", ref, tenant)
			}
		}
	}
}

func TestSnapshotRecordsFollowTheModel(t *testing.T) {
	l, kv := open(t)
	m := &snapshotModel{
		t: t, l: l, random: rand.New(rand.NewPCG(5, 1)), snapshots: map[string]*modelSnapshot{}, leases: map[string]*modelLease{},
	}
	steps := []func(){m.add, m.add, m.add, m.remove, m.remove, m.release, m.startLease, m.saveLease, m.saveLease, m.endLease, m.sweep, m.sweep}
	for range 300 {
		pick(m.random, steps)()
		m.check()
	}
	require.Less(t, len(m.snapshots), m.made, "no sweep removed anything")

	for len(m.leases) > 0 {
		m.endLease()
	}
	for id := range m.snapshots {
		require.NoError(t, l.Snapshots.Delete(t.Context(), id))
	}
	require.NoError(t, l.Snapshots.Sweep(t.Context(), time.Now().Add(2*keptLong)))
	requireNoKeys(t, kv, "paddock/snapshot")
}
