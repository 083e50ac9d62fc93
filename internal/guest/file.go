package guest

import (
	"context"
	"errors"
	"io"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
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
