package ledger_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

func readVolume(t *testing.T, l *ledger.Ledger) ledger.Volume {
	v, err := l.Volumes.Get(t.Context(), "t", "data")
	require.NoError(t, err)
	return v
}

// volumeUse is what a caller means to do with a volume that it has read.
type volumeUse struct {
	kind   string // "read", "write" or "delete"
	volume ledger.Volume
	// unhindered says that nothing that excludes this use has happened since the read.
	unhindered bool
}

func (u volumeUse) commit(t *testing.T, l *ledger.Ledger, id string) error {
	if u.kind == "delete" {
		return l.Volumes.Delete(t.Context(), u.volume)
	}
	grant := newGrant(id, 1)
	grant.Claims = []ledger.Claim{{Volume: u.volume, ReadOnly: u.kind == "read", Store: "nfs"}}
	return l.Grants.Commit(t.Context(), grant)
}

// Callers read the volume, look for users as an allocator does, and commit at any later time.
func TestAVolumeNeverHasAWriterBesideAnotherUser(t *testing.T) {
	l, kv := open(t)
	random := rand.New(rand.NewPCG(5, 2))
	users := map[string]string{} // the kinds of live leases
	var order []string
	var pending []volumeUse
	outcomes := map[string]int{}
	var dir string // of the volume, while it exists
	for step := range 700 {
		switch action := random.IntN(7); {
		case action < 3:
			use := volumeUse{pick(random, []string{"read", "read", "write", "delete"}), readVolume(t, l), true}
			require.Equal(t, dir != "", use.volume.Exists())
			found := users[use.volume.Writer] != "" || use.kind != "read" && use.volume.HadReaders() && len(users) > 0
			if !found && (use.volume.Exists() || use.kind == "write") {
				pending = append(pending, use)
			}
		case action < 5 && len(pending) > 0:
			i, id := random.IntN(len(pending)), fmt.Sprint("l", step)
			use := pending[i]
			pending = slices.Delete(pending, i, i+1)
			err := use.commit(t, l, id)
			outcomes[fmt.Sprint(use.kind, err == nil)]++
			if err != nil {
				require.ErrorIs(t, err, ledger.ErrRefused)
				require.False(t, use.unhindered, "step %d: a %s was refused for nothing", step, use.kind)
				continue
			}
			for _, other := range users {
				require.Equal(t, []string{"read", "read"}, []string{use.kind, other}, "step %d", step)
			}
			require.True(t, dir == use.volume.Volume.Dir || dir == "" && use.kind != "read", "step %d: it got other files", step)
			for i := range pending {
				pending[i].unhindered = pending[i].unhindered && use.kind == "read" && pending[i].kind == "read"
			}
			if dir = ""; use.kind != "delete" {
				dir, users[id], order = use.volume.Volume.Dir, use.kind, append(order, id)
			}
		case action >= 5 && len(order) > 0:
			require.NoError(t, l.Leases.End(t.Context(), 1, api.Lease{ID: order[0]}))
			delete(users, order[0])
			order = order[1:]
		}
	}
	require.Len(t, outcomes, 6, "each use must have been both granted and refused: %v", outcomes)
	require.NoError(t, l.Volumes.Delete(t.Context(), readVolume(t, l)))
	requireNoKeys(t, kv, "paddock/volumes/")
	requireNoKeys(t, kv, "paddock/readers/")
}

func TestClaimsThatRaceAdmitOneWriterOrAllReaders(t *testing.T) {
	l, _ := open(t)
	_, err := l.Volumes.Create(t.Context(), "t", "data")
	require.NoError(t, err)
	for round := range 12 {
		v, kinds := readVolume(t, l), []string{"write", "read", "write", "read", "write", "read"}[round%2:][:4]
		var calls []func() error
		for i, kind := range kinds {
			calls = append(calls, func() error { return volumeUse{kind: kind, volume: v}.commit(t, l, fmt.Sprint("r", round, "l", i)) })
		}
		var granted []string
		for i, err := range race(calls...) {
			if err == nil {
				granted = append(granted, kinds[i])
			} else {
				require.ErrorIs(t, err, ledger.ErrRefused)
			}
		}
		require.Contains(t, [][]string{{"write"}, {"read", "read"}}, granted)
	}
}

func TestVolumesBelongToATenantAndANewOneHasNewFiles(t *testing.T) {
	l, _ := open(t)
	ctx := t.Context()
	create := func(tenant, name string) api.Volume {
		v, err := l.Volumes.Create(ctx, tenant, name)
		require.NoError(t, err)
		return v
	}
	want := []api.Volume{create("t", "data"), create("t", "data.1"), create("t", "data:1")}
	require.Equal(t, want[0], create("t", "data"))
	require.NotEqual(t, want[0].Dir, create("tt", "data").Dir)
	listed, err := l.Volumes.List(ctx, "t")
	require.NoError(t, err)
	require.Equal(t, want, listed)

	require.NoError(t, volumeUse{kind: "write", volume: readVolume(t, l)}.commit(t, l, "w"))
	written := readVolume(t, l)
	require.Equal(t, []string{"w", "nfs"}, []string{written.Writer, written.Store})
	require.NoError(t, l.Volumes.Delete(ctx, written))
	require.NotEqual(t, want[0].Dir, create("t", "data").Dir)
	require.ErrorIs(t, l.Volumes.Delete(ctx, written), ledger.ErrRefused)
}
