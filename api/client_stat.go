package api

import (
	"context"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

// Stat describes a path. It does not follow a symbolic link at the path's end.
func (c *Client) Stat(ctx context.Context, lease, path string) (FileInfo, error) {
	return fetch[FileInfo](ctx, c, call{method: http.MethodGet, path: leasePath(lease, "stat"), query: url.Values{"path": {path}}})
}

// ListDirectory describes what lies up to depth levels under a directory. It enters no symbolic link below that.
func (c *Client) ListDirectory(ctx context.Context, lease, path string, depth int) ([]FileInfo, error) {
	query := url.Values{"path": {path}, "depth": {strconv.Itoa(depth)}}
	list, err := fetch[FileList](ctx, c, call{method: http.MethodGet, path: leasePath(lease, "directory"), query: query})
	return list.Entries, err
}

// MakeDirectory makes a directory and its parents, for user or else the template's. One that exists is no error.
func (c *Client) MakeDirectory(ctx context.Context, lease, path, user string) (FileInfo, error) {
	return fetch[FileInfo](ctx, c, call{method: http.MethodPut, path: leasePath(lease, "directory"), query: WriteOptions{User: user}.query(path)})
}

// Move renames a path. After a dropped connection it is not repeated, since it may have been done.
func (c *Client) Move(ctx context.Context, lease string, req MoveRequest) (FileInfo, error) {
	return fetch[FileInfo](ctx, c, call{method: http.MethodPost, path: leasePath(lease, "move"), json: req, once: true})
}

// SetAttributes sets extended attributes of a file or a directory.
func (c *Client) SetAttributes(ctx context.Context, lease string, req AttributesRequest) (FileInfo, error) {
	return fetch[FileInfo](ctx, c, call{method: http.MethodPut, path: leasePath(lease, "attributes"), json: req})
}

// Watch begins to record the changes in a directory.
func (c *Client) Watch(ctx context.Context, lease string, req WatchRequest) (Watch, error) {
	return fetch[Watch](ctx, c, call{method: http.MethodPost, path: leasePath(lease, "watches"), json: req})
}

// WatchEvents returns a watch's events from the number from on, and waits up to wait for a first one.
// Earlier events are discarded. A negative from stands for the Next of the last reply to anyone,
// and such a call is not repeated after a dropped connection.
func (c *Client) WatchEvents(ctx context.Context, lease, watch string, from int64, wait time.Duration) (FileEventList, error) {
	query := url.Values{"wait_seconds": {strconv.FormatFloat(wait.Seconds(), 'f', -1, 64)}}
	if from >= 0 {
		query.Set("from", strconv.FormatInt(from, 10))
	}
	return fetch[FileEventList](ctx, c, call{method: http.MethodGet, path: leasePath(lease, "watches", watch, "events"), query: query, once: from < 0})
}

// EndWatch ends a watch. An unknown one is no error.
func (c *Client) EndWatch(ctx context.Context, lease, watch string) error {
	return c.do(ctx, call{method: http.MethodDelete, path: leasePath(lease, "watches", watch)})
}

// Account looks up a user of the sandbox, or the template's if user is empty.
func (c *Client) Account(ctx context.Context, lease, user string) (Account, error) {
	call := call{method: http.MethodGet, path: leasePath(lease, "account")}
	if user != "" {
		call.query = url.Values{"user": {user}}
	}
	return fetch[Account](ctx, c, call)
}

// Usage reads what the sandbox has used of its shape.
func (c *Client) Usage(ctx context.Context, lease string) (Usage, error) {
	return fetch[Usage](ctx, c, call{method: http.MethodGet, path: leasePath(lease, "usage")})
}
