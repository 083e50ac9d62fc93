package ledger_test

import (
	"flag"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// Allocators free quota by lists of bookings that may be long out of date.
func TestTheTallyIsTheSumOfTheBookings(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		require.NoError(t, flag.Set("rapid.seed", "1"))
	}
	const limit = 6
	l, err := ledger.Open(ledger.Config{Address: toolchaintest.Consul(t).Addr})
	require.NoError(t, err)
	rapid.Check(t, func(t *rapid.T) {
		ctx, tenant, lists := t.Context(), api.NewID(), [][]ledger.Booking{nil}
		var taken int64
		for step := range 6 {
			if count := rapid.IntRange(0, 3).Draw(t, "count"); count > 0 {
				b := ledger.Booking{Tenant: tenant, Grant: fmt.Sprint(step), Leases: []string{"a", "b", "c"}[:count]}
				if err := l.Quotas.Book(ctx, b, limit); taken+int64(count) > limit {
					require.ErrorIs(t, err, ledger.ErrOverQuota)
				} else {
					require.NoError(t, err)
				}
			} else {
				upTo := rapid.SampledFrom([]string{"a", "c"}).Draw(t, "upTo")
				free := func(_ ledger.Booking, id string) bool { return id <= upTo }
				require.NoError(t, l.Quotas.Free(ctx, tenant, rapid.SampledFrom(lists).Draw(t, "list"), free))
			}
			bookings, err := l.Quotas.Bookings(ctx, tenant)
			require.NoError(t, err)
			lists, taken = append(lists, bookings), 0
			for _, b := range bookings {
				taken += int64(len(b.Leases))
			}
			tally, err := l.Quotas.Used(ctx, tenant)
			require.NoError(t, err)
			require.Equal(t, taken, tally)
		}
	})
}
