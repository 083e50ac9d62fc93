package e2b

import (
	"context"
	"slices"

	"github.com/paddock-rl/paddock/allocator/e2b/envd"
	"github.com/paddock-rl/paddock/api"
)

// expectCut keeps the loss of connections from being reported as our fault where the caller brought it
// about, by a pause or a snapshot. E2B's lose them too. before is the lease while it was paused, if it was.
func expectCut(ctx context.Context, client *api.Client, before, now api.Lease) {
	const cut = api.DisturbedConnectionCut
	if slices.Contains(now.Disturbed, cut) && !slices.Contains(before.Disturbed, cut) {
		_ = envd.Acknowledge(ctx, client, now.ID, cut) // failing that, one call is refused
	}
}
