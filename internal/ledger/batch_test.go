package ledger_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	consul "github.com/hashicorp/consul/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// tap sees the transactions between a ledger and Consul.
type tap struct {
	mu   sync.Mutex
	txns []consul.TxnOps
	// stuck gets the transaction that commits the lease "stuck", which then waits for its caller to give up.
	stuck chan struct{}
}

func openTapped(t *testing.T) (*ledger.Ledger, *consul.KV, *tap) {
	t.Parallel()
	addr := toolchaintest.Consul(t).Addr
	seen := &tap{stuck: make(chan struct{}, 1)}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: addr})
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		var ops consul.TxnOps
		if r.URL.Path == "/v1/txn" && json.Unmarshal(body, &ops) == nil {
			seen.mu.Lock()
			seen.txns = append(seen.txns, ops)
			seen.mu.Unlock()
		}
		if bytes.Contains(body, []byte("live/stuck=")) {
			seen.stuck <- struct{}{}
			<-r.Context().Done()
			return
		}
		proxy.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	l, err := ledger.Open(ledger.Config{Address: server.URL})
	require.NoError(t, err)
	client, err := consul.NewClient(&consul.Config{Address: addr})
	require.NoError(t, err)
	return l, client.KV(), seen
}

// take returns, for each transaction since the last call that has any, the keys under dir that it used verb on.
func (p *tap) take(verb consul.KVOp, dir string) (txns [][]string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, ops := range p.txns {
		var keys []string
		for _, op := range ops {
			if key, ok := strings.CutPrefix(op.KV.Key, "paddock/"+dir); ok && op.KV.Verb == verb {
				keys = append(keys, key)
			}
		}
		if keys != nil {
			txns = append(txns, keys)
		}
	}
	p.txns = nil
	return txns
}

func TestGrantsThatShareATransactionKeepTheirOwnOutcomes(t *testing.T) {
	l, _, seen := openTapped(t)
	ctx := t.Context()

	stuckCtx, giveUp := context.WithCancel(ctx)
	stuck := make(chan error)
	go func() { stuck <- l.Grants.Commit(stuckCtx, newGrant("stuck", 1)) }()
	<-seen.stuck
	require.NoError(t, l.Grants.Commit(ctx, newGrant("past", 1)), "a call that hangs holds up no later one")
	giveUp()
	require.Error(t, <-stuck)

	type try struct {
		grant ledger.Grant
		// doomed is settled beforehand, and a quitter's caller leaves while it is under way.
		doomed, quitter bool
		err             error
	}
	random := rand.New(rand.NewPCG(1, 2))
	tries := make([]try, 300)
	for i := range tries {
		try := &tries[i]
		try.grant, try.doomed = newGrant(fmt.Sprint("g", i), 1+random.IntN(4)/3), random.IntN(3) == 0
		// Neighbours compete for one key, which a doomed grant must not keep from the others.
		try.grant.Key = fmt.Sprint("key", i/3)
		if try.quitter = random.IntN(10) == 0; try.quitter {
			try.grant.Key = ""
		}
		if random.IntN(20) == 0 {
			try.grant.Leases[0].Request.Env = map[string]string{"A": strings.Repeat("a", 150<<10)}
		}
		if try.doomed {
			_, err := l.Grants.Settle(ctx, try.grant.ID, try.grant.Group)
			require.NoError(t, err)
		}
	}
	seen.take("", "")
	var callers sync.WaitGroup
	for i := range tries {
		try := &tries[i]
		callers.Go(func() {
			call, quit := context.WithCancel(ctx)
			defer quit()
			if try.quitter {
				callers.Go(quit)
			}
			if try.err = l.Grants.Commit(call, try.grant); try.quitter {
				return
			}
			// Others are reading too, but no read that was sent before the commit may answer this one.
			_, err := l.Leases.Get(ctx, try.grant.Leases[0].Lease.ID)
			assert.Equal(t, try.err == nil, err == nil, "%s: commit: %v; read: %v", try.grant.ID, try.err, err)
		})
	}
	callers.Wait()
	require.True(t, slices.ContainsFunc(seen.take(consul.KVCAS, "keys/"), func(keys []string) bool { return len(keys) > 1 }),
		"no two grants shared a transaction")

	for rivals := range slices.Chunk(tries, 3) {
		able, won := 0, 0
		for _, try := range rivals {
			switch {
			case try.quitter:
			case try.doomed:
				require.ErrorIs(t, try.err, ledger.ErrRefused)
			case errors.Is(try.err, ledger.ErrRefused):
				able++
			default:
				require.NoError(t, try.err)
				able, won = able+1, won+1
				granted, err := l.Grants.ByKey(ctx, ledger.Key{Tenant: "t", Text: try.grant.Key})
				require.NoError(t, err)
				require.Equal(t, try.grant.ID, granted.ID)
			}
		}
		require.Equal(t, min(able, 1), won, "the key of %s", rivals[0].grant.ID)
	}
}
