package guest

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// The ops on the contents of files, with what the host sends and what it gets.
const (
	OpWriteFile    wire.Op = "write-file"    // FileArgs, body
	OpReadFile     wire.Op = "read-file"     // FileArgs → the size, body
	OpRemove       wire.Op = "remove"        // FileArgs
	OpWriteArchive wire.Op = "write-archive" // FileArgs, body
	OpReadArchive  wire.Op = "read-archive"  // FileArgs → -1, body
)

// File names a file or directory in the guest. The agent reads and writes with root's rights.
type File struct {
	// Path is relative to Dir unless it is absolute.
	Path, Dir string
	// User owns what is made or replaced. Without one a replaced file keeps its owner.
	User string
	// Mode is for WriteFile. Zero keeps the old file's mode, and is 0644 for a new one.
	Mode uint32
}

// FileArgs is a File as it travels. Its paths are bytes, since JSON would spoil names that are not UTF-8.
type FileArgs struct {
	Path  []byte `json:"path"`
	Dir   []byte `json:"dir,omitempty"`
	User  string `json:"user,omitempty"`
	Mode  uint32 `json:"mode,omitempty"`
	Limit int64  `json:"limit,omitempty"`
}

func (f File) args(limit int64) FileArgs {
	return FileArgs{Path: []byte(f.Path), Dir: []byte(f.Dir), User: f.User, Mode: f.Mode, Limit: limit}
}

// WriteFile replaces a file, or the target of a symbolic link, and makes its parents. After an error,
// one from r too, the old file is as it was.
func (c *Client) WriteFile(ctx context.Context, f File, r io.Reader) error {
	return c.rpc.upload(ctx, OpWriteFile, f.args(0), r)
}

// ReadFile reads a regular file of at most limit bytes. The size is -1 if it is not known in advance,
// as in /proc. A cut stream is an error from body, never a short file. ctx also covers body.
func (c *Client) ReadFile(ctx context.Context, f File, limit int64) (body io.ReadCloser, size int64, err error) {
	return c.rpc.download(ctx, OpReadFile, f, limit)
}

// Remove removes a path and all that is under it. A missing path is fine.
func (c *Client) Remove(ctx context.Context, f File) error {
	return c.rpc.do(ctx, OpRemove, f.args(0))
}

// WriteArchive unpacks a tar under f.Path. If f.User is set that user owns everything; otherwise the
// tar's numeric owners hold. Entries before a bad one stay.
func (c *Client) WriteArchive(ctx context.Context, f File, tar io.Reader) error {
	return c.rpc.upload(ctx, OpWriteArchive, f.args(0), tar)
}

// ReadArchive returns a tar of a directory, as "./" and then its contents by relative name, or of one
// file by its base name. A symbolic link is such a file, unless the path ends in a slash.
// Past limit bytes, reading fails with KindTooLarge. ctx also covers the reading.
func (c *Client) ReadArchive(ctx context.Context, f File, limit int64) (io.ReadCloser, error) {
	body, _, err := c.rpc.download(ctx, OpReadArchive, f, limit)
	return body, err
}

func (c rpc) download(ctx context.Context, op wire.Op, f File, limit int64) (io.ReadCloser, int64, error) {
	ctx, cancel := context.WithCancel(ctx)
	call, err := c.begin(ctx, op, f.args(limit))
	if err != nil {
		cancel()
		return nil, 0, err
	}
	d := &download{call: call, cancel: cancel, body: call.Body(), left: limit}
	var size int64
	if err = call.Flush(); err == nil {
		err = call.Value(&size, wire.MaxReply)
	}
	if err == nil && size != -1 && (size < 0 || size > limit) {
		err = wire.Malformed("a file of %d bytes, with a limit of %d", size, limit)
	}
	if err != nil {
		err = call.explain(err)
		_ = d.Close()
		return nil, 0, err
	}
	if size >= 0 {
		d.left, d.exact = size, true
	}
	return d, size, nil
}

// download is a body that holds the guest to the size that it named, or else to the limit.
type download struct {
	call   *opStream
	cancel context.CancelFunc
	body   io.Reader
	left   int64
	exact  bool
	err    error
}

func (d *download) Read(p []byte) (int, error) {
	if d.err != nil {
		return 0, d.err
	}
	n, err := d.body.Read(p)
	d.left -= int64(n)
	switch {
	case d.left < 0:
		n, err = 0, wire.Malformed("a body longer than it may be")
	case errors.Is(err, io.EOF) && d.exact && d.left > 0:
		err = wire.Malformed("a body shorter than its size")
	case errors.Is(err, io.EOF):
		return n, io.EOF
	}
	d.err = d.call.explain(err)
	return n, d.err
}

func (d *download) Close() error {
	d.cancel() // first, so that a Read in progress does not blame the guest for the reset
	d.call.close()
	return nil
}

// The ops that describe files, users and usage, with what the host sends and what it gets.
const (
	OpStat          wire.Op = "stat"           // FileArgs → StatReply
	OpList          wire.Op = "list"           // ListArgs → a value for each StatReply, the end of a body
	OpMakeDir       wire.Op = "make-dir"       // FileArgs → StatReply
	OpMove          wire.Op = "move"           // MoveArgs → StatReply
	OpSetAttributes wire.Op = "set-attributes" // AttributesArgs → StatReply
	OpAccount       wire.Op = "account"        // a user → Account
	OpUsage         wire.Op = "usage"          // nothing → Footprint
)

// Bounds on the answers to these ops.
const (
	// maxStatReply fits two paths and MaxAttributes with every byte escaped.
	maxStatReply  = 256 << 10
	MaxAttributes = 16 << 10
	// MaxListed and MaxListBytes bound the entries of a listing, and their JSON.
	MaxListed    = 100_000
	MaxListBytes = 32 << 20
)

// StatReply is a FileInfo as it travels, with its time in nanoseconds since 1970.
type StatReply struct {
	wiretypes.FileInfo
	Modified int64 `json:"modified"`
	// ModifiedAt is never set. It keeps the FileInfo's field of that name out of the JSON.
	ModifiedAt *struct{} `json:"modified_at,omitempty"`
}

func knownType(t wiretypes.FileType) bool {
	return t == wiretypes.FileRegular || t == wiretypes.FileDirectory || t == wiretypes.FileSymlink || t == wiretypes.FileOther
}

// readStat decodes the current message, and also returns its size.
func readStat(conn *wire.Conn) (wiretypes.FileInfo, int, error) {
	payload, err := conn.Payload(nil, maxStatReply)
	if err != nil {
		return wiretypes.FileInfo{}, 0, err
	}
	var f StatReply
	if json.Unmarshal(payload, &f) != nil || !knownType(f.Type) || f.TargetType != "" && !knownType(f.TargetType) ||
		f.Size < 0 || f.Mode|f.TargetMode > 0o7777 {
		return wiretypes.FileInfo{}, 0, wire.Malformed("an impossible description of a file")
	}
	f.FileInfo.ModifiedAt = time.Unix(0, f.Modified).UTC()
	return f.FileInfo, len(payload), nil
}

// describe makes a call whose answer is a FileInfo.
func (c *Client) describe(ctx context.Context, op wire.Op, args any) (info wiretypes.FileInfo, err error) {
	err = c.rpc.exchange(ctx, op, args, nil, func(conn *wire.Conn) error {
		if err := conn.Expect(wire.TypeValue); err != nil {
			return err
		}
		info, _, err = readStat(conn)
		return err
	})
	return info, err
}

// Stat describes a path, and does not follow a symbolic link at its end.
func (c *Client) Stat(ctx context.Context, f File) (wiretypes.FileInfo, error) {
	return c.describe(ctx, OpStat, f.args(0))
}

// MakeDir makes a directory and its parents. One that exists is fine.
func (c *Client) MakeDir(ctx context.Context, f File) (wiretypes.FileInfo, error) {
	return c.describe(ctx, OpMakeDir, f.args(0))
}

// MoveArgs names a file, and its new name.
type MoveArgs struct {
	From FileArgs `json:"from"`
	To   FileArgs `json:"to"`
}

// Move renames from, and makes the parents of to. It is KindInvalid across file systems.
func (c *Client) Move(ctx context.Context, from, to File) (wiretypes.FileInfo, error) {
	return c.describe(ctx, OpMove, MoveArgs{From: from.args(0), To: to.args(0)})
}

// AttributesArgs names a file, and the extended attributes to give it.
type AttributesArgs struct {
	FileArgs
	Values map[string]string `json:"values"`
}

// SetAttributes sets extended attributes of a file, or of the target of a symbolic link.
func (c *Client) SetAttributes(ctx context.Context, f File, attributes map[string]string) (wiretypes.FileInfo, error) {
	return c.describe(ctx, OpSetAttributes, AttributesArgs{FileArgs: f.args(0), Values: attributes})
}

// ListArgs names a directory, and how many levels of it to describe.
type ListArgs struct {
	FileArgs
	Depth int `json:"depth"`
}

// List describes what lies up to depth levels under a directory, depth first and by name. It enters no
// symbolic link below that. It is KindTooLarge past 100,000 entries or 32 MiB.
func (c *Client) List(ctx context.Context, f File, depth int) ([]wiretypes.FileInfo, error) {
	list := []wiretypes.FileInfo{}
	err := c.rpc.exchange(ctx, OpList, ListArgs{FileArgs: f.args(0), Depth: depth}, nil, func(conn *wire.Conn) error {
		for total := 0; total <= MaxListBytes && len(list) <= MaxListed; {
			t, err := conn.Next()
			if err != nil || t == wire.TypeEnd {
				return err
			} else if t != wire.TypeValue {
				return wire.Malformed("a message of type %d in a listing", t)
			}
			info, size, err := readStat(conn)
			if err != nil {
				return err
			}
			list = append(list, info)
			total += size
		}
		return wire.Malformed("a listing past the limit")
	})
	return list, err
}

// Account looks a user up as Command.User is. It is KindNotFound if there is none.
func (c *Client) Account(ctx context.Context, user string) (wiretypes.Account, error) {
	return query[wiretypes.Account](ctx, c.rpc, OpAccount, user)
}

// Footprint is the memory and disk that the guest says it uses, in bytes. They can be any numbers.
type Footprint struct {
	Memory int64 `json:"memory"`
	Disk   int64 `json:"disk"`
}

// Usage asks how much memory and how much of its root's writable layer the guest uses.
func (c *Client) Usage(ctx context.Context) (Footprint, error) {
	return query[Footprint](ctx, c.rpc, OpUsage, nil)
}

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
