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
