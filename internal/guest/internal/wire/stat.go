package wire

import "time"

// The calls about files' descriptions, watches and accounts.
const (
	OpStat          Op = "stat"           // File → FileInfo
	OpList          Op = "list"           // List → a value for each FileInfo, the end of a body
	OpMakeDir       Op = "make-dir"       // File → FileInfo
	OpMove          Op = "move"           // Move → FileInfo
	OpSetAttributes Op = "set-attributes" // Attributes → FileInfo
	OpWatch         Op = "watch"          // Watch
	OpWatchEvents   Op = "watch-events"   // Poll → a count, a value for each FileEvent, the next number
	OpEndWatch      Op = "end-watch"      // an id
	OpAccount       Op = "account"        // a user → Account
	OpUsage         Op = "usage"          // nothing → Usage
)

// Bounds on their answers.
const (
	// MaxFileInfo fits two paths and MaxAttributes with every byte escaped.
	MaxFileInfo   = 256 << 10
	MaxAttributes = 16 << 10
	// MaxListed and MaxListBytes bound the entries of a listing, and their JSON.
	MaxListed    = 100_000
	MaxListBytes = 32 << 20
	// MaxEventBytes bounds the EventCost of a watch's events that nobody was given yet.
	MaxEventBytes = 1 << 20
)

// EventCost is about the memory that an event takes.
func EventCost(path string) int { return 32 + len(path) }

// List names a directory, and how many levels of it to describe.
type List struct {
	File
	Depth int `json:"depth"`
}

// Move names a file, and its new name.
type Move struct {
	From File `json:"from"`
	To   File `json:"to"`
}

// Attributes names a file, and the extended attributes to give it.
type Attributes struct {
	File
	Values map[string]string `json:"values"`
}

// Watch names a directory to watch.
type Watch struct {
	File
	ID        string `json:"id"`
	Recursive bool   `json:"recursive,omitempty"`
}

// Poll asks for a watch's events.
type Poll struct {
	ID   string        `json:"id"`
	From int64         `json:"from"`
	Wait time.Duration `json:"wait,omitempty"`
}
