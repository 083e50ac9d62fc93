package guest

import (
	"context"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// The ops on the private view, with what the host sends and what it gets.
const (
	OpPrivate wire.Op = "private" // PrivateArgs
	OpIntact  wire.Op = "intact"  // nothing → a boolean

	// InPrivate comes before the name of an op that is to be served in the private view.
	InPrivate wire.Op = "private/"
)

// PrivateArgs has the absolute paths of a private view's mounts.
type PrivateArgs struct {
	Dirs  [][]byte `json:"dirs,omitempty"`
	Files [][]byte `json:"files,omitempty"`
}

// Private makes the sandbox's private view, in place of any earlier one, and returns a client whose file calls and
// commands happen there. That client shares the connection and the commands' ids with c, and needs no Close.
//
// The view is the sandbox as it is, processes and sockets included, but for the given paths, whose contents are kept
// in memory. Each of dirs starts as a copy of what the sandbox has there, and each of files starts empty. What is
// missing is made in the shared view first, and what is of another type is replaced. In the view these paths are mount
// points, which cannot be renamed, and which Remove only empties. No process outside can open them, or reach into the
// view's commands through /proc or ptrace, unless one gives up its capabilities, as by changing its user.
//
// It is KindInvalid for a path that is not absolute, from the agent of an earlier release, and under a kernel that cannot
// keep the view private. The guest can cause any other kind, such as KindNoSpace for copies that pass half of its memory.
func (c *Client) Private(ctx context.Context, dirs, files []string) (*Client, error) {
	var args PrivateArgs
	for _, dir := range dirs {
		args.Dirs = append(args.Dirs, []byte(dir))
	}
	for _, file := range files {
		args.Files = append(args.Files, []byte(file))
	}
	if err := (rpc{session: c.session}).do(ctx, OpPrivate, args); err != nil {
		return nil, err
	}
	return &Client{session: c.session, rpc: rpc{session: c.session, prefix: InPrivate}, egress: c.egress}, nil
}

// Intact reports whether each private path has led to its private mount ever since Private. A process outside the view
// can remove or rename a mount point or a directory above one, and put something of its own in that place.
func (c *Client) Intact(ctx context.Context) (bool, error) {
	return query[bool](ctx, c.rpc, OpIntact, nil)
}
