package lease

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

// failedLease returns a lease whose gate is open. It has failed, and so needs no sandbox.
func failedLease(t *testing.T) *Lease {
	host := &Host{Dir: t.TempDir(), Logger: hclog.NewNullLogger(), Changed: func(*Lease) {}}
	r := record{Terms{ID: "l", Epoch: 1}, storedState{TTL: time.Minute, Confirmed: true, View: api.Lease{
		ID: "l", Node: "n", State: api.StateFailed, Reason: api.ReasonOOM, Fault: api.FaultGuest,
	}}}
	require.NoError(t, os.Mkdir(r.Terms.dirIn(host), 0o700))
	l := assemble(host, r, nil, nil)
	l.ttl.start(0)
	l.gate.open()
	return l
}

func TestAnExpiredLeaseKeepsItsFaultOnDisk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := failedLease(t)
		time.Sleep(2 * time.Minute)
		require.True(t, l.Over())
		l.End(api.ReasonNodeLost, "only the first reason counts")
		require.NoError(t, l.Release(t.Context()))
		_, err := l.Renew(t.Context(), api.RenewRequest{})
		require.Equal(t, api.CodeLeaseEnded, api.CodeOf(err))

		var r record
		require.NoError(t, statefile.Read(filepath.Join(l.dir, recordFile), recordVersion, &r))
		require.Equal(t, api.ReasonExpired, r.State.View.Reason)
		require.Equal(t, api.FaultGuest, r.State.View.Fault)
	})
}

func TestOnlyConsulDecidesAPauseThatItMayHaveRecorded(t *testing.T) {
	refused := errors.New("refused")
	for name, test := range map[string]struct {
		evict   bool
		answer  error
		want    lifecycle.Phase
		renewal api.Code
	}{
		"recorded":          {want: lifecycle.Moving, renewal: api.CodeUnavailable},
		"recorded, evicted": {evict: true, want: lifecycle.Moving, renewal: api.CodeUnavailable},
		"refused":           {answer: refused, want: lifecycle.Failed},
		"refused, evicted":  {evict: true, answer: refused, want: lifecycle.Ended, renewal: api.CodeLeaseEnded},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := failedLease(t)
				defer l.Detach()
				turn, err := l.gate.admit(t.Context(), exclusiveCall)
				require.NoError(t, err)
				turn.freeze()
				require.NoError(t, l.state.amend(func(s *storedState) { s.Pausing = &pausing{Saved: nodeapi.Saved{Left: time.Minute}} }))

				renewal := inBackground(func() error {
					_, err := l.Renew(t.Context(), api.RenewRequest{})
					return err
				})
				l.End(api.ReasonNodeLost, "")
				if test.evict {
					l.Evict("it took too long")
				}
				time.Sleep(time.Hour)
				require.False(t, l.Over())
				requireWaiting(t, renewal)

				require.Equal(t, test.answer, l.state.settlePause(test.answer))
				turn.leave()
				require.Equal(t, test.want, lifecycle.Of(l.View()))
				returned, err := renewal()
				require.True(t, returned)
				require.Equal(t, test.renewal, api.CodeOf(err))
			})
		})
	}
}

func TestACommitThatCannotBeWrittenChangesNothing(t *testing.T) {
	l := failedLease(t)
	defer l.Detach()
	require.NoError(t, os.RemoveAll(l.dir))
	require.Error(t, l.state.commit(func(s *storedState) error {
		s.View.Egress.Allow = []string{"a.test"}
		return nil
	}))
	require.Empty(t, l.View().Egress.Allow)
}

func TestACommandIsMarkedOnlyWithTheDisturbancesOfItsTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tick := func() time.Time {
			time.Sleep(time.Second)
			return time.Now()
		}
		underEarlierDriver := tick()
		d := disturbances{loadedAt: tick()}
		before := tick()
		tick()
		killed := sandbox.Usage{HostKills: 1}
		require.Equal(t, []string{api.DisturbedProcessKilled}, d.shortages(killed, false))
		require.Empty(t, d.shortages(killed, false), "a kill counts once")
		d.raise(api.DisturbedProcessKilled)

		codes := []string{api.DisturbedConnectionCut, api.DisturbedProcessKilled}
		require.Equal(t, codes, d.since(underEarlierDriver, codes))
		require.Equal(t, codes[1:], d.since(before, codes))
		require.Equal(t, []string{}, d.since(tick(), codes))
	})
}

func TestAReleaseOutlastsItsCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := failedLease(t)
		checkpoint, err := l.gate.admit(t.Context(), exclusiveCall)
		require.NoError(t, err)
		checkpoint.freeze()
		ctx, hangUp := context.WithCancel(t.Context())
		release := inBackground(func() error { return l.Release(ctx) })
		hangUp()
		requireWaiting(t, release)
		checkpoint.leave()
		requireReturned(t, release, nil)
		require.Equal(t, api.ReasonReleased, l.View().Reason)
	})
}
