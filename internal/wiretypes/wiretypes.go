// Package wiretypes holds the types that pass unchanged from the guest's agent to the HTTP API.
//
// Package api publishes them under the same names. They are declared here because the agent runs in
// every sandbox and must not import api, which would link net/http, TLS and OpenTelemetry into it.
package wiretypes

import "time"

// FileType says what a path names.
type FileType string

// The types. Other is a FIFO, a socket or a device.
const (
	FileRegular   FileType = "file"
	FileDirectory FileType = "directory"
	FileSymlink   FileType = "symlink"
	FileOther     FileType = "other"
)

// FileInfo describes a path in a sandbox. Bytes of a name that are not UTF-8 become U+FFFD.
type FileInfo struct {
	// Path is absolute.
	Path string   `json:"path"`
	Type FileType `json:"type"`
	Size int64    `json:"size"`
	// Mode is the permission bits, as for chmod.
	Mode uint32 `json:"mode"`
	// User and Group are names, or numbers where the sandbox has no name for them.
	User       string    `json:"user"`
	Group      string    `json:"group"`
	ModifiedAt time.Time `json:"modified_at"`
	// Target is where a symbolic link leads in the end. TargetType and TargetMode are left out if nothing is there.
	Target     string   `json:"target,omitempty"`
	TargetType FileType `json:"target_type,omitempty"`
	TargetMode uint32   `json:"target_mode,omitempty"`
	// Attributes holds the extended attributes whose names start with "user.", as far as they fit in 16 KiB.
	Attributes map[string]string `json:"attributes,omitempty"`
}

// Change is a kind of FileEvent.
type Change string

// The changes. A rename gives ChangeRename for the old name and ChangeCreate for the new one.
// ChangeOverflow has no path, and stands for events that were lost.
const (
	ChangeCreate   Change = "create"
	ChangeWrite    Change = "write"
	ChangeRemove   Change = "remove"
	ChangeRename   Change = "rename"
	ChangeChmod    Change = "chmod"
	ChangeOverflow Change = "overflow"
)

// FileEvent is one change under a watched directory.
type FileEvent struct {
	Change Change `json:"change"`
	// Path is relative to the watched directory.
	Path string `json:"path"`
}

// FileEventList is a run of a watch's events, which are numbered from 0.
type FileEventList struct {
	Events []FileEvent `json:"events"`
	// Next is the number of the event after these.
	Next int64 `json:"next"`
}

// Account is a user of a sandbox.
type Account struct {
	Name string `json:"name"`
	UID  int    `json:"uid"`
	GID  int    `json:"gid"`
	Home string `json:"home"`
	// WorkDir is the template's, or else Home. A process with Login starts there. The node fills it in.
	WorkDir string `json:"workdir"`
}

// Offsets is a position in a process's two streams.
type Offsets struct {
	Stdout int64 `json:"stdout"`
	Stderr int64 `json:"stderr"`
}
