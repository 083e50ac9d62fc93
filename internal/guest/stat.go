package guest

import (
	"context"
	"encoding/json"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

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

// Bounds on their answers.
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
	var who wiretypes.Account
	err := c.rpc.exchange(ctx, OpAccount, user, nil, reply(&who))
	return who, err
}

// Footprint is the memory and disk that the guest says it uses, in bytes. They can be any numbers.
type Footprint struct {
	Memory int64 `json:"memory"`
	Disk   int64 `json:"disk"`
}

// Usage asks how much memory and how much of its root's writable layer the guest uses.
func (c *Client) Usage(ctx context.Context) (Footprint, error) {
	var usage Footprint
	err := c.rpc.exchange(ctx, OpUsage, nil, nil, reply(&usage))
	return usage, err
}
