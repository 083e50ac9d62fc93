package envd

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/paddock-rl/paddock/api"
)

type config struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

type terminal struct {
	Size api.TerminalSize `json:"size"`
}

type startRequest struct {
	Process config    `json:"process"`
	Pty     *terminal `json:"pty"`
	Tag     string    `json:"tag"`
	Stdin   *bool     `json:"stdin"`
}

// note is what later calls need to know about a process, and the sandbox keeps for them.
type note struct {
	Version int               `json:"e2b"`
	Pty     bool              `json:"pty,omitempty"`
	Tag     string            `json:"tag,omitempty"`
	Cwd     string            `json:"cwd,omitempty"`
	Envs    map[string]string `json:"envs,omitempty"`
}

const (
	noteVersion = 1
	maxTag      = 512
)

// String leaves out what does not fit. Only List would show it.
func (n note) String() string {
	for _, shorter := range []note{n, {n.Version, n.Pty, n.Tag, n.Cwd, nil}} {
		if text, _ := json.Marshal(shorter); len(text) <= api.MaxNoteBytes {
			return string(text)
		}
	}
	return note{Version: n.Version, Pty: n.Pty, Tag: n.Tag}.String()
}

// noteOf is empty for a process that was started through the native API.
func noteOf(p api.Process) (n note) {
	if json.Unmarshal([]byte(p.Note), &n) != nil || n.Version != noteVersion {
		return note{}
	}
	return n
}

func (c *call) start(ctx context.Context, req startRequest) error {
	native, err := c.processRequest(ctx, req)
	if err != nil {
		return err
	}
	if err := c.reportFaults(ctx); err != nil {
		return err
	}
	p, err := c.API.StartProcess(ctx, c.Lease, native)
	if err != nil {
		return err
	}
	if p.PID == 0 {
		return c.whyNotStarted(ctx, p)
	}
	exit, err := c.follow(ctx, p, api.Offsets{})
	if err != nil {
		return err
	}
	if exit.TimedOut {
		return failf(deadlineExceeded, "the command was killed at its timeout of %g s", *native.TimeoutSeconds)
	}
	return c.stream.sendLast(endEvent(exit))
}

func (c *call) processRequest(ctx context.Context, req startRequest) (native api.ProcessRequest, err error) {
	if len(req.Tag) > maxTag {
		return native, failf(invalidArgument, "the tag has %d bytes; the limit is %d", len(req.Tag), maxTag)
	}
	asked := req.Process
	env := map[string]string{}
	maps.Copy(env, c.Env)
	maps.Copy(env, asked.Envs)
	native = api.ProcessRequest{
		Program:   api.Program{ID: c.id, Argv: append([]string{asked.Cmd}, asked.Args...), Cwd: asked.Cwd, Env: env, User: c.user()},
		OpenStdin: req.Stdin == nil || *req.Stdin, Transient: true, Login: true,
		Note: note{noteVersion, req.Pty != nil, req.Tag, asked.Cwd, asked.Envs}.String(),
	}
	if req.Pty != nil {
		native.TTY = &req.Pty.Size
	}
	// The SDKs send no signal when their timeout passes, so it has to outlive the stream.
	timeout, err := c.timeout()
	if timeout > 0 {
		native.TimeoutSeconds = api.Seconds(timeout)
	}
	if err == nil && asked.Cwd != "" && !path.IsAbs(asked.Cwd) {
		native.Cwd, err = c.resolve(ctx, asked.Cwd)
	}
	return native, err
}

// whyNotStarted makes an error of what the native API reports as a result.
func (c *call) whyNotStarted(ctx context.Context, p api.Process) error {
	const maxCause = 8 << 10
	var cause []byte
	_, err := c.API.Output(ctx, c.Lease, p.ID, api.Offsets{}, func(e api.OutputEvent) error {
		cause = append(cause, e.Data[:min(len(e.Data), maxCause-len(cause))]...)
		return nil
	})
	if err == nil {
		_, err = c.account(ctx)
	}
	if err != nil {
		return err
	}
	return failf(invalidArgument, "the command cannot start: %s", strings.TrimSpace(strings.TrimPrefix(string(cause), "paddock: ")))
}

func (c *call) connect(ctx context.Context, req selection) error {
	p, err := c.find(ctx, req.Process, true)
	if err != nil {
		return err
	}
	return c.within(ctx, func(ctx context.Context) error {
		exit, err := c.follow(ctx, p, api.Offsets{Stdout: p.StdoutBytes, Stderr: p.StderrBytes})
		if err != nil {
			return err
		}
		return c.stream.sendLast(endEvent(exit))
	})
}

func event(name string, body any) object { return object{"event": object{name: body}} }

// follow begins the stream, and sends a process's output until it exits.
func (c *call) follow(ctx context.Context, p api.Process, at api.Offsets) (exit api.ProcessExit, err error) {
	if err := c.begin(event("start", object{"pid": p.PID}), event("keepalive", empty{})); err != nil {
		return exit, err
	}
	pty := noteOf(p).Pty
	forward := func(e api.OutputEvent) error {
		name, next := e.Stream, &at.Stdout
		if name == "stderr" {
			next = &at.Stderr
		} else if pty {
			name = "pty"
		}
		// The protocol cannot mark a gap, and output with a hole must not pass for whole.
		if e.Offset != *next {
			return failf(dataLoss, "%d bytes of the process's %s were dropped before this stream could take them", e.Offset-*next, name)
		}
		*next += int64(len(e.Data))
		return c.stream.send(event("data", object{name: e.Data}))
	}
	err = persist(ctx, func() (err error) {
		exit, err = c.API.Output(ctx, c.Lease, p.ID, at, forward)
		return err
	})
	if err != nil {
		return exit, err
	}
	return exit, c.vouchFor(ctx, exit)
}

func endEvent(exit api.ProcessExit) object {
	code, status := exit.ExitCode, fmt.Sprintf("exit status %d", exit.ExitCode)
	if exit.Signal != nil {
		code, status = -1, "signal: "+syscall.Signal(*exit.Signal).String()
	}
	end := object{"exitCode": code, "exited": exit.Signal == nil, "status": status}
	switch {
	case code != 0 && exit.OOMKilled:
		end["error"] = status + ": the sandbox ran out of memory"
	case code != 0:
		end["error"] = status
	}
	return event("end", end)
}

// selector names a process by one of its fields.
type selector struct {
	PID int    `json:"pid"`
	Tag string `json:"tag"`
}

type selection struct {
	Process selector `json:"process"`
}

// find returns the newest process that s names. Numbers and tags can be used again.
func (c *call) find(ctx context.Context, s selector, evenExited bool) (api.Process, error) {
	all, err := c.API.Processes(ctx, c.Lease)
	if err != nil {
		return api.Process{}, err
	}
	for _, p := range slices.Backward(all) {
		named := s.PID != 0 && p.PID == s.PID || s.Tag != "" && noteOf(p).Tag == s.Tag
		if named && (evenExited || p.Exit == nil) {
			return p, nil
		}
	}
	if s.Tag != "" {
		return api.Process{}, failf(notFound, "no process has the tag %.100q", s.Tag)
	}
	return api.Process{}, failf(notFound, "no process has the pid %d", s.PID)
}

func (c *call) list(ctx context.Context, _ empty) (object, error) {
	type listed struct {
		Config config `json:"config"`
		PID    int    `json:"pid"`
		Tag    string `json:"tag,omitempty"`
	}
	all, err := c.API.Processes(ctx, c.Lease)
	running := []listed{}
	for _, p := range all {
		if n := noteOf(p); p.Exit == nil && len(p.Argv) > 0 {
			running = append(running, listed{config{p.Argv[0], p.Argv[1:], n.Envs, n.Cwd}, p.PID, n.Tag})
		}
	}
	return object{"processes": running}, err
}
