package api

import (
	"cmp"
	"context"
	"io"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// These types come from the sandbox's agent as they are. The OpenAPI document describes their fields.
type (
	// FileInfo describes a path in a sandbox.
	FileInfo = wiretypes.FileInfo
	// FileType says what a path names.
	FileType = wiretypes.FileType
	// FileEvent is one change under a watched directory.
	FileEvent = wiretypes.FileEvent
	// FileEventList is a run of a watch's events.
	FileEventList = wiretypes.FileEventList
	// Change is a kind of FileEvent.
	Change = wiretypes.Change
)

// The values of FileType and of Change.
const (
	FileRegular   = wiretypes.FileRegular
	FileDirectory = wiretypes.FileDirectory
	FileSymlink   = wiretypes.FileSymlink
	FileOther     = wiretypes.FileOther

	ChangeCreate   = wiretypes.ChangeCreate
	ChangeWrite    = wiretypes.ChangeWrite
	ChangeRemove   = wiretypes.ChangeRemove
	ChangeRename   = wiretypes.ChangeRename
	ChangeChmod    = wiretypes.ChangeChmod
	ChangeOverflow = wiretypes.ChangeOverflow
)

// Limits on listings, attributes and watches.
const (
	MaxDepth          = 256
	MaxAttributeBytes = 4096 // the names and values in one request
)

// FileList is the reply of GET /v1/leases/{id}/directory: depth first, and by name.
type FileList struct {
	Entries []FileInfo `json:"entries"`
}

// MoveRequest renames a path, and makes the parents of To.
type MoveRequest struct {
	From string `json:"from"`
	To   string `json:"to"`
	// User owns the parents that are made.
	User string `json:"user,omitempty"`
}

// Validate returns an *Error that names the first bad field.
func (r MoveRequest) Validate() error {
	return cmp.Or(CheckPath("from", r.From), CheckPath("to", r.To), CheckUser(r.User))
}

// AttributesRequest sets extended attributes, and leaves the others as they are.
type AttributesRequest struct {
	Path       string            `json:"path"`
	Attributes map[string]string `json:"attributes"`
}

// Validate returns an *Error that names the first bad field.
func (r AttributesRequest) Validate() error {
	if len(r.Attributes) == 0 {
		return Errorf(CodeInvalid, "attributes is required")
	}
	const prefix, maxName = "user.", 255
	size := 0
	for _, name := range slices.Sorted(maps.Keys(r.Attributes)) {
		if !strings.HasPrefix(name, prefix) || name == prefix || len(name) > maxName || strings.Contains(name, "\x00") {
			return Errorf(CodeInvalid, "attributes: the name %.60q must start with %q, and have at most %d bytes and no NUL", name, prefix, maxName)
		}
		size += len(name) + len(r.Attributes[name])
	}
	if size > MaxAttributeBytes {
		return Errorf(CodeTooLarge, "attributes has %d bytes; the limit is %d", size, MaxAttributeBytes)
	}
	return CheckPath("path", r.Path)
}

// CheckUser checks an optional user of a sandbox.
func CheckUser(user string) error { return checkText("user", user, maxUserBytes) }

// WatchRequest asks the sandbox to record changes in a directory.
type WatchRequest struct {
	Path      string `json:"path"`
	Recursive bool   `json:"recursive,omitempty"`
}

// Validate returns an *Error if the path is bad.
func (r WatchRequest) Validate() error { return CheckPath("path", r.Path) }

// Watch is a record of changes. It is part of the sandbox, so snapshots keep it and a reset ends it.
type Watch struct {
	ID string `json:"id"`
}

// WriteOptions says who owns what is written, and with which mode.
type WriteOptions struct {
	// User owns what is made. The default is the template's user.
	User string
	// Mode is a file's permission bits, as for chmod. Zero keeps those of an existing file, or else means 0644.
	// The entries of an archive have their own.
	Mode uint32
}

func (o WriteOptions) query(path string) url.Values {
	query := optional("user", o.User)
	query.Set("path", path)
	if o.Mode != 0 {
		query.Set("mode", strconv.FormatUint(uint64(o.Mode), 8))
	}
	return query
}

// WriteFile writes content to path, and makes its parents. The upload survives a dropped connection
// only if content is an io.ReaderAt and an io.Seeker, as files and bytes.Reader are.
func (c *Client) WriteFile(ctx context.Context, lease, path string, content io.Reader, opts WriteOptions) error {
	return c.do(ctx, to(routes.WriteFile, lease).withQuery(opts.query(path)).withBytes(content))
}

// ReadFile opens a regular file. A download that is cut short ends in an error, never in io.EOF.
func (c *Client) ReadFile(ctx context.Context, lease, path string) (io.ReadCloser, error) {
	return c.open(ctx, to(routes.ReadFile, lease).withQuery(url.Values{"path": {path}}))
}

// RemoveFile removes path and all under it. A missing path is no error.
func (c *Client) RemoveFile(ctx context.Context, lease, path string) error {
	return c.do(ctx, to(routes.RemoveFile, lease).withQuery(url.Values{"path": {path}}))
}

// WriteArchive unpacks a tar under the directory path. It is repeated as WriteFile is.
func (c *Client) WriteArchive(ctx context.Context, lease, path string, tar io.Reader, opts WriteOptions) error {
	opts.Mode = 0
	return c.do(ctx, to(routes.WriteArchive, lease).withQuery(opts.query(path)).withBytes(tar))
}

// ReadArchive opens a tar of a directory's contents, or of one file under its base name.
// The guest writes it, so its names and links must not be trusted.
func (c *Client) ReadArchive(ctx context.Context, lease, path string) (io.ReadCloser, error) {
	return c.open(ctx, to(routes.ReadArchive, lease).withQuery(url.Values{"path": {path}}))
}

// Diff opens a tar, in the form of an OCI layer, of what the sandbox has changed in its root. It must not be trusted either.
func (c *Client) Diff(ctx context.Context, lease string) (io.ReadCloser, error) {
	return c.open(ctx, to(routes.ReadDiff, lease))
}

// Stat describes a path. It does not follow a symbolic link at the path's end.
func (c *Client) Stat(ctx context.Context, lease, path string) (FileInfo, error) {
	return fetch[FileInfo](ctx, c, to(routes.StatFile, lease).withQuery(url.Values{"path": {path}}))
}

// ListDirectory describes what lies up to depth levels under a directory. It enters no symbolic link below that.
func (c *Client) ListDirectory(ctx context.Context, lease, path string, depth int) ([]FileInfo, error) {
	query := url.Values{"path": {path}, "depth": {strconv.Itoa(depth)}}
	list, err := fetch[FileList](ctx, c, to(routes.ListDirectory, lease).withQuery(query))
	return list.Entries, err
}

// MakeDirectory makes a directory and its parents, for user or else the template's. One that exists is no error.
func (c *Client) MakeDirectory(ctx context.Context, lease, path, user string) (FileInfo, error) {
	return fetch[FileInfo](ctx, c, to(routes.MakeDirectory, lease).withQuery(WriteOptions{User: user}.query(path)))
}

// Move renames a path. After a dropped connection it is not repeated, since it may have been done.
func (c *Client) Move(ctx context.Context, lease string, req MoveRequest) (FileInfo, error) {
	return fetch[FileInfo](ctx, c, to(routes.MoveFile, lease).withJSON(req))
}

// SetAttributes sets extended attributes of a file or a directory.
func (c *Client) SetAttributes(ctx context.Context, lease string, req AttributesRequest) (FileInfo, error) {
	return fetch[FileInfo](ctx, c, to(routes.SetAttributes, lease).withJSON(req))
}

// Watch begins to record the changes in a directory.
func (c *Client) Watch(ctx context.Context, lease string, req WatchRequest) (Watch, error) {
	return fetch[Watch](ctx, c, to(routes.StartWatch, lease).withJSON(req))
}

// WatchEvents returns a watch's events from the number from on, and waits up to wait for a first one.
// Earlier events are discarded. A negative from stands for the Next of the last reply to anyone,
// and such a call is not repeated after a dropped connection.
func (c *Client) WatchEvents(ctx context.Context, lease, watch string, from int64, wait time.Duration) (FileEventList, error) {
	req := to(routes.ReadWatchEvents, lease, watch).withQuery(url.Values{"wait_seconds": {strconv.FormatFloat(wait.Seconds(), 'f', -1, 64)}})
	if from >= 0 {
		req.query.Set("from", strconv.FormatInt(from, 10))
	} else {
		req.once = true
	}
	return fetch[FileEventList](ctx, c, req)
}

// EndWatch ends a watch. An unknown one is no error.
func (c *Client) EndWatch(ctx context.Context, lease, watch string) error {
	return c.do(ctx, to(routes.EndWatch, lease, watch))
}
