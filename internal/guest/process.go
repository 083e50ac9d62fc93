package guest

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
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
	// Secret keeps Script out of the shell's arguments, which every process can read. The shell gets it in variables
	// that it unsets at once, and which no process outside the private view can read from a command in it. Secret
	// does nothing for a Session, or unless the first of Shell is a POSIX shell.
	Secret bool `json:"secret,omitempty"`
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

// The ops on commands, with what the host sends and what it gets.
const (
	OpRun        wire.Op = "run"         // Command, body → output, Outcome
	OpWait       wire.Op = "wait"        // Target → output, Outcome
	OpStart      wire.Op = "start"       // Command, body → Status
	OpOutput     wire.Op = "output"      // Target → output, Exit
	OpInput      wire.Op = "input"       // Target, body
	OpResize     wire.Op = "resize"      // Target
	OpSignal     wire.Op = "signal"      // Target
	OpKill       wire.Op = "kill"        // Target
	OpKillAll    wire.Op = "kill-all"    // nothing
	OpGiveBack   wire.Op = "give-back"   // a duration
	OpForget     wire.Op = "forget"      // a list of ids
	OpEndSession wire.Op = "end-session" // a name
	OpProcesses  wire.Op = "processes"   // nothing → a count, and a value for each Status
	OpBusy       wire.Op = "busy"        // nothing → a boolean
)

// Bounds on the answers to these ops.
const (
	// MaxRunning is how many commands may run at once, and MaxFinished how many that have ended
	// are remembered.
	MaxRunning  = 1024
	MaxFinished = 1024
	// MaxListedArgv is how many bytes of a command's arguments are listed, counting one more for each.
	MaxListedArgv = 4 << 10
	// MaxID bounds the name of a command or a session.
	MaxID = 512
	// MaxNote bounds the note of a command.
	MaxNote = 4 << 10
	// MaxVictims bounds the number of an Outcome's OOMVictims, and MaxVictimName the bytes of each.
	MaxVictims    = 64
	MaxVictimName = 64
)

// Target names a command, with whatever else the op needs.
type Target struct {
	ID         string `json:"id"`
	MaxOutput  int    `json:"max_output,omitempty"`
	Stdout     int64  `json:"stdout,omitempty"`
	Stderr     int64  `json:"stderr,omitempty"`
	CloseAfter bool   `json:"close_after,omitempty"`
	Rows       uint16 `json:"rows,omitempty"`
	Cols       uint16 `json:"cols,omitempty"`
	Signal     int    `json:"signal,omitempty"`
}

// Outcome ends the answer to OpRun and OpWait.
type Outcome struct {
	Exit      Exit `json:"exit"`
	Truncated bool `json:"truncated,omitempty"`
	// The agent of an earlier release leaves these out.
	OOMVictims   []string `json:"oom_victims,omitempty"`
	SessionEnded bool     `json:"session_ended,omitempty"`
}

// Run starts cmd, or joins the command that has its ID, and waits for its first process to exit.
// The agent keeps the result until Forget.
func (c *Client) Run(ctx context.Context, cmd Command) (Result, error) {
	var result Result
	err := c.launch(ctx, OpRun, cmd, result.reader(cmd.MaxOutput))
	return result, err
}

// Wait returns the result of an earlier Run, with at most maxOutput bytes of each stream.
// KindNotFound from a new client means that no earlier client's Run of that id will ever start.
func (c *Client) Wait(ctx context.Context, id string, maxOutput int) (Result, error) {
	var result Result
	err := c.rpc.exchange(ctx, OpWait, Target{ID: id, MaxOutput: maxOutput}, nil, result.reader(maxOutput))
	return result, err
}

// Start starts cmd, or joins the command that has its ID, and does not wait.
func (c *Client) Start(ctx context.Context, cmd Command) (Status, error) {
	var p Status
	err := c.launch(ctx, OpStart, cmd, func(conn *wire.Conn) error {
		if err := conn.Value(&p, wire.MaxReply); err != nil {
			return err
		}
		if p.ID != cmd.ID {
			return wire.Malformed("it started another command")
		}
		return p.check()
	})
	return p, err
}

func (c *Client) launch(ctx context.Context, op wire.Op, cmd Command, get func(*wire.Conn) error) error {
	args, err := json.Marshal(cmd)
	if err != nil {
		return err
	}
	if len(args) > wire.MaxValue {
		return &Error{Kind: KindTooLarge, Message: fmt.Sprintf("the command takes more than %d bytes", wire.MaxValue)}
	}
	return c.rpc.exchange(ctx, op, json.RawMessage(args), func(conn *wire.Conn) error {
		_, err := conn.Write(cmd.Stdin)
		conn.Put(wire.TypeEnd, nil)
		return err
	}, get)
}

// reader returns a function that fills r from an answer.
func (r *Result) reader(maxOutput int) func(*wire.Conn) error {
	return func(conn *wire.Conn) error {
		var outcome Outcome
		err := readOutput(conn, wiretypes.Offsets{}, &outcome, func(chunk Chunk) error {
			into := &r.Stdout
			if chunk.Stderr {
				into = &r.Stderr
			}
			if len(*into)+len(chunk.Data) > maxOutput {
				return wire.Malformed("more than the %d bytes of output asked for", maxOutput)
			}
			*into = append(*into, chunk.Data...)
			return nil
		})
		if err != nil {
			return err
		}
		r.Exit, r.Truncated, r.SessionEnded = outcome.Exit, outcome.Truncated, outcome.SessionEnded
		if len(outcome.OOMVictims) > MaxVictims {
			return wire.Malformed("a list of %d victims", len(outcome.OOMVictims))
		}
		for _, name := range outcome.OOMVictims {
			r.OOMVictims = append(r.OOMVictims, printable(name, MaxVictimName))
		}
		return r.Exit.check()
	}
}

// readOutput passes chunks to each until the value that ends them. Offsets never go back.
func readOutput(conn *wire.Conn, next wiretypes.Offsets, last any, each func(Chunk) error) error {
	var buf []byte
	for {
		t, err := conn.Next()
		if err != nil {
			return err
		}
		at := &next.Stdout
		switch t {
		case wire.TypeValue:
			return conn.Decode(last, wire.MaxReply)
		case wire.TypeStdout:
		case wire.TypeStderr:
			at = &next.Stderr
		default:
			return wire.Malformed("a message of type %d among output", t)
		}
		if buf, err = conn.Payload(buf, 8+wire.MaxData); err != nil {
			return err
		}
		if len(buf) <= 8 {
			return wire.Malformed("an empty piece of output")
		}
		chunk := Chunk{Stderr: t == wire.TypeStderr, Offset: int64(binary.BigEndian.Uint64(buf)), Data: buf[8:]}
		if chunk.Offset < *at || chunk.Offset > math.MaxInt64-wire.MaxData {
			return wire.Malformed("output at offset %d after offset %d", chunk.Offset, *at)
		}
		*at = chunk.Offset + int64(len(chunk.Data))
		if err := each(chunk); err != nil {
			return err
		}
	}
}

func (e Exit) check() error {
	if e.Code < 0 || e.Code > 255 || e.Signal < 0 || e.Signal != 0 && e.Code != 128+e.Signal {
		return wire.Malformed("exit code %d with signal %d", e.Code, e.Signal)
	}
	return nil
}

func (p Status) check() error {
	size := 0
	for _, arg := range p.Argv {
		size += len(arg) + 1
	}
	if p.PID < 0 || len(p.ID) > MaxID || size > MaxListedArgv {
		return wire.Malformed("a process with an impossible id, pid or argv")
	}
	if len(p.Note) > MaxNote || p.Written.Stdout < 0 || p.Written.Stderr < 0 {
		return wire.Malformed("a process with an impossible note or output")
	}
	if p.Exit == nil {
		return nil
	}
	return p.Exit.check()
}

// Output passes a Start-ed command's output to each, beginning at from, until the command has
// exited. A gap in the offsets is output that was dropped. An error from each is returned as it is.
func (c *Client) Output(ctx context.Context, id string, from wiretypes.Offsets, each func(Chunk) error) (Exit, error) {
	var exit Exit
	var stopped error
	args := Target{ID: id, Stdout: from.Stdout, Stderr: from.Stderr}
	err := c.rpc.exchange(ctx, OpOutput, args, nil, func(conn *wire.Conn) error {
		err := readOutput(conn, from, &exit, func(chunk Chunk) error {
			stopped = each(chunk)
			return stopped
		})
		if stopped != nil {
			return nil
		} else if err != nil {
			return err
		}
		return exit.check()
	})
	if stopped != nil {
		return Exit{}, stopped
	}
	return exit, err
}

// Input streams r to a command's stdin, and with closeAfter then closes it; a terminal gets its
// end-of-file character. It is KindConflict if stdin is not open.
func (c *Client) Input(ctx context.Context, id string, r io.Reader, closeAfter bool) error {
	return c.rpc.upload(ctx, OpInput, Target{ID: id, CloseAfter: closeAfter}, r)
}

// Resize changes the size of a command's terminal.
func (c *Client) Resize(ctx context.Context, id string, size Size) error {
	return c.rpc.do(ctx, OpResize, Target{ID: id, Rows: size.Rows, Cols: size.Cols})
}

// Signal sends sig to a command's process group. It does nothing once the command has exited.
func (c *Client) Signal(ctx context.Context, id string, sig syscall.Signal) error {
	return c.rpc.do(ctx, OpSignal, Target{ID: id, Signal: int(sig)})
}

// Kill ends every process that a command started, however it detached, and returns when they are
// gone. It is KindNotFound if it overtakes the Run that starts the command; a Run that has returned
// can no longer start it.
func (c *Client) Kill(ctx context.Context, id string) error {
	return c.rpc.do(ctx, OpKill, Target{ID: id})
}

// KillAll ends every process but the agent and those of Service commands, shell sessions included,
// and returns when they are gone.
func (c *Client) KillAll(ctx context.Context) error {
	return c.rpc.do(ctx, OpKillAll, nil)
}

// GiveBack adds d to the Timeout of every command that is running with one, for CPU time that the node
// withheld. The agent of an earlier release refuses it with KindInvalid, and the client stays usable.
func (c *Client) GiveBack(ctx context.Context, d time.Duration) error {
	return c.rpc.do(ctx, OpGiveBack, d)
}

// Forget drops what the agent keeps about commands. It kills nothing, and unknown ids are fine.
func (c *Client) Forget(ctx context.Context, ids ...string) error {
	return c.rpc.do(ctx, OpForget, ids)
}

// EndSession kills a session's shell and the command that it is running. Daemons that its earlier
// commands left live on. An unknown name is fine.
func (c *Client) EndSession(ctx context.Context, name string) error {
	return c.rpc.do(ctx, OpEndSession, name)
}

// Processes lists the Start-ed commands that are neither Service nor forgotten, oldest first.
func (c *Client) Processes(ctx context.Context) ([]Status, error) {
	var list []Status
	err := c.rpc.exchange(ctx, OpProcesses, nil, nil, func(conn *wire.Conn) error {
		var count int
		if err := conn.Value(&count, wire.MaxReply); err != nil {
			return err
		}
		if count > MaxRunning+MaxFinished {
			return wire.Malformed("a list of %d processes", count)
		}
		for range count {
			var p Status
			if err := conn.Value(&p, wire.MaxReply); err != nil {
				return err
			}
			if err := p.check(); err != nil {
				return err
			}
			list = append(list, p)
		}
		return nil
	})
	return list, err
}

// Busy reports whether any process lives but the agent and the shells of idle sessions.
func (c *Client) Busy(ctx context.Context) (bool, error) {
	return query[bool](ctx, c.rpc, OpBusy, nil)
}
