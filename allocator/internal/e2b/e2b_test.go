package e2b

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
)

// The tests of package allocator and those in e2e/ cover the routes. These are of the parts that have state.

func TestJobGroupIsBoundedAndCloseWaitsForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newJobGroup()
		for range maxBuilds {
			require.NoError(t, g.add())
		}
		require.Equal(t, api.CodeNoCapacity, api.CodeOf(g.add()))
		g.done()
		require.NoError(t, g.add())

		var closed atomic.Bool
		go func() {
			g.close()
			closed.Store(true)
		}()
		<-g.ctx.Done()
		require.Equal(t, api.CodeUnavailable, api.CodeOf(g.add()))
		for range maxBuilds - 1 {
			g.done()
		}
		synctest.Wait()
		require.False(t, closed.Load())
		g.done()
		synctest.Wait()
		require.True(t, closed.Load())
	})
}

func TestCallersThatWaitTogetherShareAListing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var lists atomic.Int32
		l := newCredentialList(func() ([]credential, error) {
			lists.Add(1)
			return nil, nil
		})
		first := l.after(t.Context(), time.Now())
		arrived := time.Now()
		var callers sync.WaitGroup
		for range 50 {
			callers.Go(func() { assert.Equal(t, first.ended.Add(listingGap), l.after(t.Context(), arrived).began) })
		}
		callers.Wait()
		require.EqualValues(t, 2, lists.Load())

		gone, cancel := context.WithCancel(t.Context())
		cancel()
		require.Nil(t, l.after(gone, time.Now()))
	})
}

func TestAccessTokenAdmitsOnlyToItsOwnSandbox(t *testing.T) {
	a := &access{signer: newSigner("secret")}
	want := credential{caller: tenants.Caller{Tenant: "team", Token: "t1"}, id: "one", template: "base", autoResume: true}
	admit := func(token, id string) (credential, error) {
		r := httptest.NewRequest(http.MethodPost, "/process.Process/List", nil)
		r.Header.Set(accessHeader, token)
		return a.admit(r, id)
	}
	token := a.signer.accessToken(want)
	for _, id := range []string{"one", ""} { // Older SDKs leave the id out.
		got, err := admit(token, id)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	for _, c := range [][2]string{{token, "two"}, {"", "one"}, {token + "x", "one"}, {newSigner("other").accessToken(want), "one"}} {
		_, err := admit(c[0], c[1])
		require.Equal(t, api.CodeUnauthorized, api.CodeOf(err), c)
	}
}
