package ledger_test

import (
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestADeadBuildersLockLapsesAndALiveOnesDoesNot(t *testing.T) {
	t.Parallel()
	addr := toolchaintest.Consul(t).Addr
	proxy := httptest.NewServer(httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: addr}))
	defer proxy.Close()
	await := func(addr, key string, wins bool) *ledger.BuildLock {
		l, err := ledger.Open(ledger.Config{Address: addr})
		require.NoError(t, err)
		lock, err := l.Builds.Await(t.Context(), "t", key)
		require.NoError(t, err)
		t.Cleanup(lock.Close)
		won, err := lock.Try(t.Context())
		require.NoError(t, err)
		require.Equal(t, wins, won)
		return lock
	}
	const key = "image:host:5000/app:1"
	await(addr, key+"0", true)
	await(proxy.URL, key, true)
	heir := await(addr, key, false)
	awaited, err := heir.Awaited(t.Context())
	require.NoError(t, err)
	require.True(t, awaited)

	proxy.Close()
	require.Eventually(t, func() bool { won, _ := heir.Try(t.Context()); return won }, 2*time.Minute, 100*time.Millisecond)
	awaited, err = heir.Awaited(t.Context())
	require.NoError(t, err)
	require.False(t, awaited)
	await(addr, key+"0", false)
}
