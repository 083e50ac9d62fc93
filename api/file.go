package api

import (
	"maps"
	"slices"
	"strings"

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
	return firstError(CheckPath("from", r.From), CheckPath("to", r.To), CheckUser(r.User))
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
