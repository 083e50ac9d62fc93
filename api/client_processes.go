package api

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// StartProcess starts a program in the background.
func (c *Client) StartProcess(ctx context.Context, lease string, req ProcessRequest) (Process, error) {
	return fetch[Process](ctx, c, call{method: http.MethodPost, path: leasePath(lease, "processes"), json: req})
}

// Process reads one background process.
func (c *Client) Process(ctx context.Context, lease, process string) (Process, error) {
	return fetch[Process](ctx, c, call{method: http.MethodGet, path: leasePath(lease, "processes", process)})
}

// Processes lists a lease's background processes.
func (c *Client) Processes(ctx context.Context, lease string) ([]Process, error) {
	list, err := fetch[ProcessList](ctx, c, call{method: http.MethodGet, path: leasePath(lease, "processes")})
	return list.Processes, err
}

// KillProcess ends a background process and all that it started, and forgets it.
func (c *Client) KillProcess(ctx context.Context, lease, process string) error {
	return c.do(ctx, call{method: http.MethodDelete, path: leasePath(lease, "processes", process)})
}

// KillProcesses ends every process that the lease's commands started, daemons too.
func (c *Client) KillProcesses(ctx context.Context, lease string) error {
	return c.do(ctx, call{method: http.MethodDelete, path: leasePath(lease, "processes")})
}

// Signal sends a signal, named like "SIGINT", to a process's group.
// After a dropped connection it is not repeated, since it may have been delivered.
func (c *Client) Signal(ctx context.Context, lease, process, signal string) error {
	path := leasePath(lease, "processes", process, "signal")
	return c.do(ctx, call{method: http.MethodPost, path: path, json: SignalRequest{Signal: signal}, once: true})
}

// Resize changes the size of a process's terminal.
func (c *Client) Resize(ctx context.Context, lease, process string, size TerminalSize) error {
	return c.do(ctx, call{method: http.MethodPost, path: leasePath(lease, "processes", process, "resize"), json: size})
}

// Input streams r, which may be nil, to a process's stdin, and then closes that if closeAfter is set.
// After a dropped connection it is not repeated, since nobody knows how much had arrived. That goes for
// the close too, which a terminal gets as a ^D.
func (c *Client) Input(ctx context.Context, lease, process string, r io.Reader, closeAfter bool) error {
	call := call{method: http.MethodPost, path: leasePath(lease, "processes", process, "stdin"), raw: r, once: true}
	if closeAfter {
		call.query = url.Values{"close": {"true"}}
	}
	return c.do(ctx, call)
}

// Offsets is a position in a process's two streams.
type Offsets = wiretypes.Offsets

// Output follows a process to its exit, and calls each for every piece of output after from. Where the
// stream breaks it attaches again at the same place. An error from each ends it, and is returned as it is.
func (c *Client) Output(ctx context.Context, lease, process string, from Offsets, each func(OutputEvent) error) (ProcessExit, error) {
	budget := patience{left: c.retryFor}
	for {
		body, err := c.open(ctx, call{
			method: http.MethodGet,
			path:   leasePath(lease, "processes", process, "output"),
			query:  url.Values{"stdout": {strconv.FormatInt(from.Stdout, 10)}, "stderr": {strconv.FormatInt(from.Stderr, 10)}},
		})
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
			budget = patience{left: c.retryFor} // the stream was sound, so this is a new outage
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
