package api

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/url"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// Encoding says how stdin, stdout and stderr are written in JSON.
type Encoding string

// The encodings. Text replaces bytes that are not UTF-8 with U+FFFD.
const (
	EncodingText   Encoding = "text"
	EncodingBase64 Encoding = "base64"
)

// Program is what a command and a background process have in common: what to run, and as whom.
type Program struct {
	// ID names the run within its lease. The node makes one up if it is empty.
	ID string `json:"id,omitempty"`
	// Command is a script for the template's shell. Exactly one of Command and Argv is set.
	Command     string            `json:"command,omitempty"`
	Argv        []string          `json:"argv,omitempty"`
	Cwd         string            `json:"cwd,omitempty"`
	Env         map[string]string `json:"env,omitempty"`
	User        string            `json:"user,omitempty"`
	MergeStderr bool              `json:"merge_stderr,omitempty"`
}

// ExecRequest runs a command to its end.
type ExecRequest struct {
	Program
	// Session names a shell that keeps its directory and variables from one command to the next.
	// The first command that names it starts it, with that command's user, cwd and env.
	Session string `json:"session,omitempty"`
	// Stdin is written in Encoding.
	Stdin          string   `json:"stdin,omitempty"`
	TimeoutSeconds *float64 `json:"timeout_seconds,omitempty"`
	MaxOutputBytes *int     `json:"max_output_bytes,omitempty"`
	Encoding       Encoding `json:"encoding,omitempty"`
	// Grading says that the command decides a reward. It gets the CPU before all other work on the node,
	// so that its own timers hold. It may wait for other grading commands first, which its timeout does not count.
	Grading bool `json:"grading,omitempty"`
}

// ExecResult is how a command ended. A command that fails is a result, not an error.
type ExecResult struct {
	ID string `json:"id"`
	// ExitCode is nil after a timeout, and 128 plus the signal after a signal.
	ExitCode   *int     `json:"exit_code"`
	Signal     *int     `json:"signal"`
	Stdout     string   `json:"stdout"`
	Stderr     string   `json:"stderr"`
	TimedOut   bool     `json:"timed_out"`
	OOMKilled  bool     `json:"oom_killed"`
	Truncated  bool     `json:"truncated"`
	DurationMS int64    `json:"duration_ms"`
	CPUMS      int64    `json:"cpu_ms"`
	CPUWaitMS  int64    `json:"cpu_wait_ms"`
	Disturbed  []string `json:"disturbed"`
	// OOMVictims names the processes outside this command, such as a daemon, that were killed for the
	// sandbox's memory since the last result.
	OOMVictims []string `json:"oom_victims,omitempty"`
	// SessionEnded says that the session's shell did not outlive this command, or had died since the one
	// before. The shell that takes its place lacks its directory and variables.
	SessionEnded bool `json:"session_ended,omitempty"`
	// Step is the command's number among the steps of its lease.
	Step int `json:"step"`
	// Encoding is that of the request, for a caller that fetches the result of another's command.
	Encoding Encoding `json:"encoding,omitempty"`
}

// Exec runs a command to its end. Cancelling ctx leaves it running; give it an ID to fetch the result later.
func (c *Client) Exec(ctx context.Context, lease string, req ExecRequest) (ExecResult, error) {
	return fetch[ExecResult](ctx, c, to(routes.Exec, lease).withJSON(req))
}

// ExecResult waits for the result of an earlier Exec.
func (c *Client) ExecResult(ctx context.Context, lease, exec string) (ExecResult, error) {
	return fetch[ExecResult](ctx, c, to(routes.GetExec, lease, exec))
}

// EndSession ends the shell that commands with this Session share.
func (c *Client) EndSession(ctx context.Context, lease, session string) error {
	return c.do(ctx, to(routes.EndSession, lease, session))
}

// ProcessRequest starts a program and returns at once.
type ProcessRequest struct {
	Program
	// OpenStdin keeps stdin open for writes. Without it or a TTY, the process reads end of input.
	OpenStdin bool `json:"open_stdin,omitempty"`
	// TTY runs the process on a terminal of this size. All its output is then stdout.
	TTY *TerminalSize `json:"tty,omitempty"`
	// Backpressure makes the process wait when its output is not being read, so that none is lost.
	// Without it, output older than ProcessOutputBytes is dropped.
	Backpressure bool `json:"backpressure,omitempty"`
	// Transient is for a process that is followed like a command. It has Backpressure until its last reader
	// leaves, and again while it has one. Once it has exited and was read, later commands make the sandbox forget it.
	Transient bool `json:"transient,omitempty"`
	// TimeoutSeconds kills the process and all that it started, if it is still running by then.
	TimeoutSeconds *float64 `json:"timeout_seconds,omitempty"`
	// Login sets LOGNAME, and starts the process in its user's home unless Cwd or the template names a directory.
	Login bool `json:"login,omitempty"`
	// Note is up to MaxNoteBytes of text that the Process shows.
	Note string `json:"note,omitempty"`
}

// MaxNoteBytes bounds the note of a process.
const MaxNoteBytes = 4096

// TerminalSize is the size of a terminal in characters.
type TerminalSize struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Process is a program started in the background.
type Process struct {
	ID   string   `json:"id"`
	PID  int      `json:"pid"`
	Argv []string `json:"argv"`
	// Exit is nil while the process runs.
	Exit *ProcessExit `json:"exit"`
	Note string       `json:"note,omitempty"`
	// StdoutBytes and StderrBytes are the offsets at which its next output will start.
	StdoutBytes int64 `json:"stdout_bytes,omitempty"`
	StderrBytes int64 `json:"stderr_bytes,omitempty"`
}

// ProcessExit is how a process ended.
type ProcessExit struct {
	// ExitCode is 128 plus the signal after a signal.
	ExitCode  int  `json:"exit_code"`
	Signal    *int `json:"signal"`
	OOMKilled bool `json:"oom_killed"`
	TimedOut  bool `json:"timed_out,omitempty"`
	// Disturbed lists what went wrong on the platform's side while the process ran.
	Disturbed []string `json:"disturbed,omitempty"`
}

// ProcessList is the reply of GET /v1/leases/{id}/processes.
type ProcessList struct {
	Processes []Process `json:"processes"`
}

// SignalRequest sends a signal, named like "SIGINT", to a process's group.
type SignalRequest struct {
	Signal string `json:"signal"`
}

// OutputEvent is one line of a process's output stream. The last line has Exit or Error.
type OutputEvent struct {
	// Stream is "stdout" or "stderr".
	Stream string `json:"stream,omitempty"`
	// Offset is where Data starts in its stream. A gap means that output was dropped.
	Offset int64        `json:"offset"`
	Data   []byte       `json:"data,omitempty"`
	Exit   *ProcessExit `json:"exit,omitempty"`
	Error  *Error       `json:"error,omitempty"`
}

// StartProcess starts a program in the background.
func (c *Client) StartProcess(ctx context.Context, lease string, req ProcessRequest) (Process, error) {
	return fetch[Process](ctx, c, to(routes.StartProcess, lease).withJSON(req))
}

// Process reads one background process.
func (c *Client) Process(ctx context.Context, lease, process string) (Process, error) {
	return fetch[Process](ctx, c, to(routes.GetProcess, lease, process))
}

// Processes lists a lease's background processes.
func (c *Client) Processes(ctx context.Context, lease string) ([]Process, error) {
	list, err := fetch[ProcessList](ctx, c, to(routes.ListProcesses, lease))
	return list.Processes, err
}

// KillProcess ends a background process and all that it started, and forgets it.
func (c *Client) KillProcess(ctx context.Context, lease, process string) error {
	return c.do(ctx, to(routes.KillProcess, lease, process))
}

// KillProcesses ends every process that the lease's commands started, daemons too.
func (c *Client) KillProcesses(ctx context.Context, lease string) error {
	return c.do(ctx, to(routes.KillProcesses, lease))
}

// Signal sends a signal, named like "SIGINT", to a process's group.
// After a dropped connection it is not repeated, since it may have been delivered.
func (c *Client) Signal(ctx context.Context, lease, process, signal string) error {
	return c.do(ctx, to(routes.SignalProcess, lease, process).withJSON(SignalRequest{Signal: signal}))
}

// Resize changes the size of a process's terminal.
func (c *Client) Resize(ctx context.Context, lease, process string, size TerminalSize) error {
	return c.do(ctx, to(routes.ResizeTerminal, lease, process).withJSON(size))
}

// Input streams r, which may be nil, to a process's stdin, and then closes that if closeAfter is set.
// After a dropped connection it is not repeated, since nobody knows how much had arrived. That goes for
// the close too, which a terminal gets as a ^D.
func (c *Client) Input(ctx context.Context, lease, process string, r io.Reader, closeAfter bool) error {
	req := to(routes.WriteStdin, lease, process).withBytes(r)
	if closeAfter {
		req.query = url.Values{"close": {"true"}}
	}
	return c.do(ctx, req)
}

// Offsets is a position in a process's two streams.
type Offsets = wiretypes.Offsets

// Output follows a process to its exit, and calls each for every piece of output after from. Where the
// stream breaks it attaches again at the same place. An error from each ends it, and is returned as it is.
func (c *Client) Output(ctx context.Context, lease, process string, from Offsets, each func(OutputEvent) error) (ProcessExit, error) {
	budget := retryBudget{left: c.retryFor}
	for {
		query := url.Values{"stdout": {strconv.FormatInt(from.Stdout, 10)}, "stderr": {strconv.FormatInt(from.Stderr, 10)}}
		body, err := c.open(ctx, to(routes.FollowOutput, lease, process).withQuery(query))
		if err != nil {
			return ProcessExit{}, err
		}
		began, before := time.Now(), from
		last, err := c.follow(body, &from, each)
		_ = body.Close()
		switch {
		case err != nil:
			return ProcessExit{}, err
		case last.Exit != nil:
			return *last.Exit, nil
		case from != before || time.Since(began) > c.retryFor:
			budget = retryBudget{left: c.retryFor} // the stream was sound, so this is a new outage
		}
		if last.Error.Code == CodeUnavailable && budget.wait(ctx, began) {
			continue
		}
		if ctx.Err() != nil {
			return ProcessExit{}, context.Cause(ctx)
		}
		return ProcessExit{}, last.Error
	}
}

// follow reads one stream up to its last event, which it makes up if the stream breaks. Its error is that of each.
func (c *Client) follow(body io.Reader, at *Offsets, each func(OutputEvent) error) (OutputEvent, error) {
	decoder := json.NewDecoder(body)
	for {
		var event OutputEvent
		if err := decoder.Decode(&event); err != nil {
			broken, ok := errors.AsType[*Error](err)
			if !ok {
				broken = Errorf(CodeUnavailable, "the output from %s ended early: %v", c.addr, err)
			}
			return OutputEvent{Error: broken}, nil
		}
		if len(event.Data) > 0 {
			if err := each(event); err != nil {
				return OutputEvent{}, err
			}
			offset := &at.Stdout
			if event.Stream == "stderr" {
				offset = &at.Stderr
			}
			*offset = event.Offset + int64(len(event.Data))
		}
		if event.Exit != nil || event.Error != nil {
			return event, nil
		}
	}
}
