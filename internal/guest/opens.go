package guest

import (
	"context"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// The ops that tell whether files are opened, with what the host sends and what it gets.
const (
	OpWatchOpens wire.Op = "watch-opens" // a list of paths
	OpOpened     wire.Op = "opened"      // nothing → a boolean
)

// WatchOpens makes the agent note whether any of some files is opened from now on, in place of any earlier such watch.
// The agent of an earlier release refuses it with KindInvalid.
func (c *Client) WatchOpens(ctx context.Context, files []string) error {
	paths := make([][]byte, len(files))
	for i, file := range files {
		paths[i] = []byte(file)
	}
	return c.rpc.do(ctx, OpWatchOpens, paths)
}

// Opened ends that watch, and reports whether a process, or the agent for a call, has opened one of its files.
// It is KindNotFound if there is no watch.
func (c *Client) Opened(ctx context.Context) (bool, error) {
	return query[bool](ctx, c.rpc, OpOpened, nil)
}
