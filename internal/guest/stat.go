package guest

import (
	"context"
	"encoding/json"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// FileType says what a path names.
type FileType string

// The types.
const (
	FileRegular   FileType = "file"
	FileDirectory FileType = "directory"
	FileSymlink   FileType = "symlink"
	FileOther     FileType = "other"
)

func (t FileType) known() bool {
	return t == FileRegular || t == FileDirectory || t == FileSymlink || t == FileOther
}

// FileInfo describes a path. Bytes of its text that are not UTF-8 arrive as U+FFFD.
type FileInfo struct {
	Path  string   `json:"path"`
	Type  FileType `json:"type"`
	Size  int64    `json:"size"`
	Mode  uint32   `json:"mode"`
	User  string   `json:"user"`
	Group string   `json:"group"`
	// Modified is in nanoseconds since 1970.
	Modified int64 `json:"modified"`
	// Target is where a symbolic link leads in the end. TargetType is empty if nothing is there.
	Target     string   `json:"target,omitempty"`
	TargetType FileType `json:"target_type,omitempty"`
	TargetMode uint32   `json:"target_mode,omitempty"`
	// Attributes holds the extended attributes named user.*, as far as they fit in 16 KiB.
	Attributes map[string]string `json:"attributes,omitempty"`
}

// decode reads the current message into f, and returns its size.
func (f *FileInfo) decode(conn *wire.Conn) (int, error) {
	payload, err := conn.Payload(nil, wire.MaxFileInfo)
	if err != nil {
		return 0, err
	}
	if json.Unmarshal(payload, f) != nil || !f.Type.known() || f.TargetType != "" && !f.TargetType.known() ||
		f.Size < 0 || f.Mode|f.TargetMode > 0o7777 {
		return 0, wire.Malformed("an impossible description of a file")
	}
	return len(payload), nil
}

// describe makes a call whose answer is a FileInfo.
func (c *Client) describe(ctx context.Context, op wire.Op, args any) (info FileInfo, err error) {
	err = c.exchange(ctx, op, args, nil, func(conn *wire.Conn) error {
		if err := conn.Expect(wire.TypeValue); err != nil {
			return err
		}
		_, err := info.decode(conn)
		return err
	})
	return info, err
}

// Stat describes a path, and does not follow a symbolic link at its end.
func (c *Client) Stat(ctx context.Context, f File) (FileInfo, error) {
	return c.describe(ctx, wire.OpStat, f.args(0))
}

// MakeDir makes a directory and its parents. One that exists is fine.
func (c *Client) MakeDir(ctx context.Context, f File) (FileInfo, error) {
	return c.describe(ctx, wire.OpMakeDir, f.args(0))
}

// Move renames from, and makes the parents of to. It is KindInvalid across file systems.
func (c *Client) Move(ctx context.Context, from, to File) (FileInfo, error) {
	return c.describe(ctx, wire.OpMove, wire.Move{From: from.args(0), To: to.args(0)})
}

// SetAttributes sets extended attributes of a file, or of the target of a symbolic link.
func (c *Client) SetAttributes(ctx context.Context, f File, attributes map[string]string) (FileInfo, error) {
	return c.describe(ctx, wire.OpSetAttributes, wire.Attributes{File: f.args(0), Values: attributes})
}

// List describes what lies up to depth levels under a directory, depth first and by name. It enters no
// symbolic link below that. It is KindTooLarge past 100,000 entries or 32 MiB.
func (c *Client) List(ctx context.Context, f File, depth int) ([]FileInfo, error) {
	var list []FileInfo
	err := c.exchange(ctx, wire.OpList, wire.List{File: f.args(0), Depth: depth}, nil, func(conn *wire.Conn) error {
		for total := 0; total <= wire.MaxListBytes && len(list) <= wire.MaxListed; {
			t, err := conn.Next()
			if err != nil || t == wire.TypeEnd {
				return err
			} else if t != wire.TypeValue {
				return wire.Malformed("a message of type %d in a listing", t)
			}
			var info FileInfo
			size, err := info.decode(conn)
			if err != nil {
				return err
			}
			list, total = append(list, info), total+size
		}
		return wire.Malformed("a listing past the limit")
	})
	return list, err
}

// Account is a user of the guest.
type Account struct {
	Name string `json:"name"`
	UID  int    `json:"uid"`
	GID  int    `json:"gid"`
	Home string `json:"home"`
}

// Account looks a user up as Command.User is. It is KindNotFound if there is none.
func (c *Client) Account(ctx context.Context, user string) (Account, error) {
	var who Account
	err := c.exchange(ctx, wire.OpAccount, user, nil, reply(&who))
	return who, err
}

// Usage is the guest's own count, in bytes. It can be any number.
type Usage struct {
	Memory int64 `json:"memory"`
	Disk   int64 `json:"disk"`
}

// Usage asks how much memory and how much of its root's writable layer the guest uses.
func (c *Client) Usage(ctx context.Context) (Usage, error) {
	var usage Usage
	err := c.exchange(ctx, wire.OpUsage, nil, nil, reply(&usage))
	return usage, err
}
