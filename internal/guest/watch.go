package guest

import (
	"context"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// Change is a kind of FileEvent.
type Change string

// The changes. ChangeRename is for the old name; the new one gets ChangeCreate.
// ChangeOverflow stands for events that were lost.
const (
	ChangeCreate   Change = "create"
	ChangeWrite    Change = "write"
	ChangeRemove   Change = "remove"
	ChangeRename   Change = "rename"
	ChangeChmod    Change = "chmod"
	ChangeOverflow Change = "overflow"
)

// FileEvent is one change under a watched directory, to which Path is relative.
type FileEvent struct {
	Change Change `json:"change"`
	Path   string `json:"path"`
}

// FileEvents is a run of a watch's events, which are numbered from 0.
type FileEvents struct {
	Events []FileEvent
	Next   int64
}

// Watch makes the agent record the changes in a directory under id, unless it has a watch of that id.
// Like a command, a watch outlives the Client.
func (c *Client) Watch(ctx context.Context, id string, f File, recursive bool) error {
	return c.do(ctx, wire.OpWatch, wire.Watch{ID: id, File: f.args(0), Recursive: recursive})
}

// WatchEvents discards the events before from, and returns the rest. If there are none it waits for
// one, up to wait. A negative from stands for the Next of the last answer.
func (c *Client) WatchEvents(ctx context.Context, id string, from int64, wait time.Duration) (FileEvents, error) {
	var got FileEvents
	err := c.exchange(ctx, wire.OpWatchEvents, wire.Poll{ID: id, From: from, Wait: wait}, nil, func(conn *wire.Conn) error {
		var count int
		if err := conn.Value(&count, wire.MaxReply); err != nil {
			return err
		}
		for size := 0; len(got.Events) < count; {
			var event FileEvent
			if err := conn.Value(&event, wire.MaxReply); err != nil {
				return err
			}
			// A watch holds twice the bound at most, and a byte that is not UTF-8 arrives as three.
			if size += wire.EventCost(event.Path); size > 8*wire.MaxEventBytes || !event.Change.known() {
				return wire.Malformed("impossible events of a watch")
			}
			got.Events = append(got.Events, event)
		}
		return conn.Value(&got.Next, wire.MaxReply)
	})
	return got, err
}

func (c Change) known() bool {
	switch c {
	case ChangeCreate, ChangeWrite, ChangeRemove, ChangeRename, ChangeChmod, ChangeOverflow:
		return true
	default:
		return false
	}
}

// EndWatch ends a watch. An unknown id is fine.
func (c *Client) EndWatch(ctx context.Context, id string) error {
	return c.do(ctx, wire.OpEndWatch, id)
}
