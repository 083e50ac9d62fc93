package guest

import (
	"context"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// The ops on watches, with what the host sends and what it gets.
const (
	OpWatch       wire.Op = "watch"        // WatchArgs
	OpWatchEvents wire.Op = "watch-events" // PollArgs → a count, a value for each FileEvent, the next number
	OpEndWatch    wire.Op = "end-watch"    // an id
)

// MaxEventBytes bounds the EventCost of a watch's events that nobody was given yet.
const MaxEventBytes = 1 << 20

// EventCost is about the memory that an event takes.
func EventCost(path string) int { return 32 + len(path) }

// WatchArgs names a directory to watch.
type WatchArgs struct {
	FileArgs
	ID        string `json:"id"`
	Recursive bool   `json:"recursive,omitempty"`
}

// PollArgs asks for a watch's events.
type PollArgs struct {
	ID   string        `json:"id"`
	From int64         `json:"from"`
	Wait time.Duration `json:"wait,omitempty"`
}

// Watch makes the agent record the changes in a directory under id, unless it has a watch of that id.
// Like a command, a watch outlives the Client.
func (c *Client) Watch(ctx context.Context, id string, f File, recursive bool) error {
	return c.rpc.do(ctx, OpWatch, WatchArgs{ID: id, FileArgs: f.args(0), Recursive: recursive})
}

// WatchEvents discards the events before from, and returns the rest. If there are none it waits for
// one, up to wait. A negative from stands for the Next of the last answer.
func (c *Client) WatchEvents(ctx context.Context, id string, from int64, wait time.Duration) (wiretypes.FileEventList, error) {
	got := wiretypes.FileEventList{Events: []wiretypes.FileEvent{}}
	err := c.rpc.exchange(ctx, OpWatchEvents, PollArgs{ID: id, From: from, Wait: wait}, nil, func(conn *wire.Conn) error {
		var count int
		if err := conn.Value(&count, wire.MaxReply); err != nil {
			return err
		}
		for size := 0; len(got.Events) < count; {
			var event wiretypes.FileEvent
			if err := conn.Value(&event, wire.MaxReply); err != nil {
				return err
			}
			// A watch holds twice the bound at most, and a byte that is not UTF-8 arrives as three.
			size += EventCost(event.Path)
			if size > 8*MaxEventBytes || !knownChange(event.Change) {
				return wire.Malformed("impossible events of a watch")
			}
			got.Events = append(got.Events, event)
		}
		return conn.Value(&got.Next, wire.MaxReply)
	})
	return got, err
}

func knownChange(c wiretypes.Change) bool {
	switch c {
	case wiretypes.ChangeCreate, wiretypes.ChangeWrite, wiretypes.ChangeRemove,
		wiretypes.ChangeRename, wiretypes.ChangeChmod, wiretypes.ChangeOverflow:
		return true
	default:
		return false
	}
}

// EndWatch ends a watch. An unknown id is fine.
func (c *Client) EndWatch(ctx context.Context, id string) error {
	return c.rpc.do(ctx, OpEndWatch, id)
}
