package ledger_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestAnE2BBuildStartsOnceAndIsSweptWhenOld(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	l, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	_, err = l.E2B.SetBuild(ctx, "", ledger.E2BBuild{Tenant: "t", ID: "b", Status: "waiting"})
	require.NoError(t, err)
	var starts atomic.Int32
	var racers sync.WaitGroup
	for range 8 {
		racers.Go(func() {
			if first, err := l.E2B.SetBuild(ctx, "waiting", ledger.E2BBuild{Tenant: "t", ID: "b", Status: "building"}); assert.NoError(t, err) && first {
				starts.Add(1)
			}
		})
	}
	racers.Wait()
	require.EqualValues(t, 1, starts.Load())
	_, err = l.E2B.Build(ctx, "other", "b")
	require.ErrorIs(t, err, ledger.ErrNotFound)

	require.NoError(t, l.E2B.SetFiles(ctx, "t", "old", "sha256:1"))
	cutoff := time.Now()
	require.NoError(t, l.E2B.SetFiles(ctx, "t", "new", "sha256:2"))
	require.NoError(t, l.E2B.Sweep(ctx, cutoff))
	_, err = l.E2B.Build(ctx, "t", "b")
	require.ErrorIs(t, err, ledger.ErrNotFound)
	_, err = l.E2B.Files(ctx, "t", "old")
	require.ErrorIs(t, err, ledger.ErrNotFound)
	kept, err := l.E2B.Files(ctx, "t", "new")
	require.NoError(t, err)
	require.Equal(t, "sha256:2", kept.Digest)
}
