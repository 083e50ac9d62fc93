package envd

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/paddock-rl/paddock/api"
)

// processes serves the RPCs of the service process.Process, for one request.
type processes struct {
	native
	user *user
	rpc  *rpc
	// env is added to each process, under the request's own variables.
	env map[string]string
	// id names the process that the request starts, so that a second try finds what the first one started.
	id string
}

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

func (ps processes) start(ctx context.Context, req startRequest) error {
	native, err := ps.processRequest(ctx, req)
	if err != nil {
		return err
	}
	if err := ps.reportFaults(ctx); err != nil {
		return err
	}
	p, err := ps.API.StartProcess(ctx, ps.Lease, native)
	if err != nil {
		return err
	}
	if p.PID == 0 {
		return ps.whyNotStarted(ctx, p)
	}
	exit, err := ps.follow(ctx, p, api.Offsets{})
	if err != nil {
		return err
	}
	if exit.TimedOut {
		return failf(deadlineExceeded, "the command was killed at its timeout of %g s", *native.TimeoutSeconds)
	}
	return ps.rpc.stream.sendLast(endEvent(exit))
}

func (ps processes) processRequest(ctx context.Context, req startRequest) (native api.ProcessRequest, err error) {
	if len(req.Tag) > maxTag {
		return native, failf(invalidArgument, "the tag has %d bytes; the limit is %d", len(req.Tag), maxTag)
	}
	asked := req.Process
	env := map[string]string{}
	maps.Copy(env, ps.env)
	maps.Copy(env, asked.Envs)
	native = api.ProcessRequest{
		Program:   api.Program{ID: ps.id, Argv: append([]string{asked.Cmd}, asked.Args...), Cwd: asked.Cwd, Env: env, User: ps.user.name()},
		OpenStdin: req.Stdin == nil || *req.Stdin, Transient: true, Login: true,
		Note: note{noteVersion, req.Pty != nil, req.Tag, asked.Cwd, asked.Envs}.String(),
	}
	if req.Pty != nil {
		native.TTY = &req.Pty.Size
	}
	// The SDKs send no signal when their timeout passes, so it has to outlive the stream.
	timeout, err := ps.rpc.timeout()
	if timeout > 0 {
		native.TimeoutSeconds = api.Seconds(timeout)
	}
	if err == nil && asked.Cwd != "" && !path.IsAbs(asked.Cwd) {
		native.Cwd, err = ps.user.resolve(ctx, asked.Cwd)
	}
	return native, err
}

// whyNotStarted makes an error of what the native API reports as a result.
func (ps processes) whyNotStarted(ctx context.Context, p api.Process) error {
	const maxCause = 8 << 10
	var cause []byte
	_, err := ps.API.Output(ctx, ps.Lease, p.ID, api.Offsets{}, func(e api.OutputEvent) error {
		cause = append(cause, e.Data[:min(len(e.Data), maxCause-len(cause))]...)
		return nil
	})
	if err == nil {
		_, err = ps.user.account(ctx)
	}
	if err != nil {
		return err
	}
	return failf(invalidArgument, "the command cannot start: %s", strings.TrimSpace(strings.TrimPrefix(string(cause), "paddock: ")))
}

func (ps processes) connect(ctx context.Context, req selection) error {
	p, err := ps.find(ctx, req.Process, true)
	if err != nil {
		return err
	}
	return ps.rpc.within(ctx, func(ctx context.Context) error {
		exit, err := ps.follow(ctx, p, api.Offsets{Stdout: p.StdoutBytes, Stderr: p.StderrBytes})
		if err != nil {
			return err
		}
		return ps.rpc.stream.sendLast(endEvent(exit))
	})
}

func event(name string, body any) object { return object{"event": object{name: body}} }

// follow begins the stream, and sends a process's output until it exits.
func (ps processes) follow(ctx context.Context, p api.Process, at api.Offsets) (exit api.ProcessExit, err error) {
	if err := ps.rpc.begin(event("start", object{"pid": p.PID}), event("keepalive", empty{})); err != nil {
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
		return ps.rpc.stream.send(event("data", object{name: e.Data}))
	}
	err = retryWhileUnavailable(ctx, func() (err error) {
		exit, err = ps.API.Output(ctx, ps.Lease, p.ID, at, forward)
		return err
	})
	if err != nil {
		return exit, err
	}
	return exit, ps.checkExit(ctx, exit)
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
func (ps processes) find(ctx context.Context, s selector, evenExited bool) (api.Process, error) {
	all, err := ps.API.Processes(ctx, ps.Lease)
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

func (ps processes) list(ctx context.Context, _ empty) (object, error) {
	type listed struct {
		Config config `json:"config"`
		PID    int    `json:"pid"`
		Tag    string `json:"tag,omitempty"`
	}
	all, err := ps.API.Processes(ctx, ps.Lease)
	running := []listed{}
	for _, p := range all {
		if n := noteOf(p); p.Exit == nil && len(p.Argv) > 0 {
			running = append(running, listed{config{p.Argv[0], p.Argv[1:], n.Envs, n.Cwd}, p.PID, n.Tag})
		}
	}
	return object{"processes": running}, err
}

type input struct {
	Stdin []byte `json:"stdin"`
	Pty   []byte `json:"pty"`
}

type inputRequest struct {
	selection
	Input input `json:"input"`
}

func (ps processes) sendInput(ctx context.Context, req inputRequest) (empty, error) {
	p, err := ps.find(ctx, req.Process, false)
	if err != nil {
		return empty{}, err
	}
	return empty{}, ps.write(ctx, p, req.Input)
}

func (ps processes) write(ctx context.Context, p api.Process, in input) error {
	ps.rpc.committed = true
	return ps.API.Input(ctx, ps.Lease, p.ID, bytes.NewReader(append(in.Stdin, in.Pty...)), false)
}

type inputStart struct {
	Start *selection `json:"start"`
}

// streamInput takes a message that names a process, and then its input.
func (ps processes) streamInput(ctx context.Context, first inputStart) error {
	if first.Start == nil {
		return failf(invalidArgument, "the first message of the stream must be start")
	}
	p, err := ps.find(ctx, first.Start.Process, false)
	if err != nil {
		return err
	}
	for {
		message, err := ps.rpc.readMessage()
		if errors.Is(err, io.EOF) {
			return ps.rpc.stream.sendLast(empty{})
		}
		var next struct {
			Data *inputRequest `json:"data"` // nil in a keepalive
		}
		if err == nil {
			err = decode(message, &next)
		}
		if err == nil && next.Data != nil {
			err = ps.write(ctx, p, next.Data.Input)
		}
		if err != nil {
			return err
		}
	}
}

func (ps processes) closeStdin(ctx context.Context, req selection) (empty, error) {
	p, err := ps.find(ctx, req.Process, false)
	if err != nil {
		return empty{}, err
	}
	return empty{}, ps.API.Input(ctx, ps.Lease, p.ID, nil, true)
}

type signalRequest struct {
	selection
	// Signal is an enum, which comes as its name or its number.
	Signal any `json:"signal"`
}

func (ps processes) sendSignal(ctx context.Context, req signalRequest) (empty, error) {
	var name string
	switch req.Signal {
	case "SIGNAL_SIGKILL", 9.0:
		name = "SIGKILL"
	case "SIGNAL_SIGTERM", 15.0:
		name = "SIGTERM"
	default:
		return empty{}, failf(invalidArgument, "the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")
	}
	p, err := ps.find(ctx, req.Process, false)
	if err != nil {
		return empty{}, err
	}
	return empty{}, ps.API.Signal(ctx, ps.Lease, p.ID, name)
}

type updateRequest struct {
	selection
	Pty *terminal `json:"pty"`
}

func (ps processes) update(ctx context.Context, req updateRequest) (empty, error) {
	p, err := ps.find(ctx, req.Process, false)
	if err != nil || req.Pty == nil {
		return empty{}, err
	}
	return empty{}, ps.API.Resize(ctx, ps.Lease, p.ID, req.Pty.Size)
}
