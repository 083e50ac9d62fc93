package guest

import (
	"time"

	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// Command describes a program for the agent to start.
//
// A command that cannot start (no such program, user or directory) is no error: it exits 127 or 126
// with the cause on stderr, since the guest itself may have removed what it needs.
type Command struct {
	// ID names the command. Starting an ID that the agent knows joins that command instead.
	ID string `json:"id"`
	// Argv is the program and its arguments, unless Script is set.
	Argv []string `json:"argv,omitempty"`
	// Script is handed to Shell as its last argument. Without a Shell that is bash -c, else sh -c.
	Script string   `json:"script,omitempty"`
	Shell  []string `json:"shell,omitempty"`
	// Env holds KEY=value entries; the last of a key wins. PATH, HOME and USER have defaults.
	Env []string `json:"env,omitempty"`
	Dir string   `json:"dir,omitempty"`
	// User is name, uid, name:group or uid:gid, looked up in the guest. The default is root.
	User        string `json:"user,omitempty"`
	Stdin       []byte `json:"-"`
	MergeStderr bool   `json:"merge_stderr,omitempty"`
	// MaxOutput bounds each stream. Run keeps the start and the end; Start keeps the end.
	MaxOutput int `json:"max_output"`
	// Session is for Run alone. It runs Script in the persistent shell of that name, which is made
	// on first use with that command's Shell, User, Dir and Env; those of later commands are ignored.
	// A session runs one command at a time, and ends when its shell exits.
	Session string `json:"session,omitempty"`

	// The rest is for Start alone.

	// OpenStdin leaves stdin open for Input.
	OpenStdin bool  `json:"open_stdin,omitempty"`
	TTY       *Size `json:"tty,omitempty"`
	// Backpressure blocks the command's writes instead of dropping output that was never sent.
	Backpressure bool `json:"backpressure,omitempty"`
	// Service marks a template's own process. Processes does not list it, and KillAll spares it
	// and its descendants.
	Service bool `json:"service,omitempty"`
	// Transient gives Backpressure until the last Output has returned, and again during later ones. Once such
	// a command has finished and was read, the agent forgets it as newer ones need the room.
	Transient bool `json:"transient,omitempty"`
	// Timeout, unless zero, is when the agent kills the command. Time in which the guest is held still hardly counts.
	Timeout time.Duration `json:"timeout,omitempty"`
	// Login sets LOGNAME, and makes the user's home, if it exists, the default of Dir.
	Login bool `json:"login,omitempty"`
	// Note is kept for Status, up to 4 KiB.
	Note string `json:"note,omitempty"`
}

// Size is the size of a terminal in characters.
type Size struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Exit is how a command's first process ended.
type Exit struct {
	// Code is 128 plus Signal after a signal.
	Code   int `json:"code"`
	Signal int `json:"signal,omitempty"`
	// OOMKilled says that a process of the command was killed because the sandbox ran out of memory.
	OOMKilled bool `json:"oom_killed,omitempty"`
	// Killed says that Kill reached the command before it ended by itself.
	Killed bool `json:"killed,omitempty"`
	// TimedOut says that it was killed for its Timeout.
	TimedOut bool `json:"timed_out,omitempty"`
}

// UnknownVictim stands among OOMVictims for a process whose name is not known.
const UnknownVictim = "unknown"

// Result is the outcome of Run.
type Result struct {
	Exit   Exit
	Stdout []byte
	Stderr []byte
	// Truncated says that output was left out, or that a child which held the output was still at work.
	Truncated bool
	// OOMVictims names the processes outside the command that were killed for memory since the last Result.
	OOMVictims []string
	// SessionEnded says that the session's shell did not outlive the command, or had died since the one before.
	SessionEnded bool
}

// Status is the state of a command that Start began.
type Status struct {
	ID  string `json:"id"`
	PID int    `json:"pid"`
	// Argv is cut short after 4 KiB.
	Argv []string `json:"argv"`
	// Exit is nil while it runs.
	Exit *Exit  `json:"exit,omitempty"`
	Note string `json:"note,omitempty"`
	// Written is where its next output will start.
	Written wiretypes.Offsets `json:"written,omitzero"`
}

// Chunk is a piece of a command's output. Data is valid only during the call that it is passed to.
type Chunk struct {
	Stderr bool
	Offset int64
	Data   []byte
}
