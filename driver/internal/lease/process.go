package lease

import (
	"context"
	"errors"
	"io"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// processPrefix keeps the ids that callers choose apart from our own among the agent's commands.
const processPrefix = "process-"

// StartProcess starts a program in the background. A repeat of its id or key returns the first one.
func (l *Lease) StartProcess(ctx context.Context, req api.ProcessRequest, key string) (process api.Process, err error) {
	id := req.ID
	if id == "" && key != "" {
		id = fingerprint([]any{key, req})[:16]
	} else if id == "" {
		id = newID()
	}
	repeated, err := l.repeatsKey(processKeys, key, fingerprint(req))
	if err != nil {
		return api.Process{}, err
	}
	if repeated {
		return l.startedProcess(id)
	}
	span := l.spans.StartProcess(ctx, id, req.Program) // first, since the process may connect at once
	err = l.insist(func(ctx context.Context, b *instance.Instance, agent *guest.Client) error {
		command := b.Command(processPrefix+id, req.Program, l.Env)
		command.OpenStdin, command.Backpressure, command.MaxOutput = req.OpenStdin, req.Backpressure, api.ProcessOutputBytes
		command.Transient, command.Timeout, command.Note = req.Transient, api.Duration(req.TimeoutSeconds, 0), req.Note
		if command.Login = req.Login; req.Login && req.Cwd == "" && b.Manifest().WorkDir == "" {
			command.Dir = ""
		}
		if req.TTY != nil {
			command.TTY = new(guest.Size(*req.TTY))
		}
		if command.Timeout > 0 {
			b.ExpectTimeouts()
		}
		l.noteProcess(id)
		started, err := agent.Start(ctx, command)
		process = l.processOf(id, started)
		return err
	})
	if err == nil {
		l.useKey(processKeys, key, fingerprint(req))
		l.Record(api.Record{Kind: api.KindProcess, ID: id, TraceID: telemetry.TraceID(ctx), Process: &req})
	} else {
		refusal, _ := errors.AsType[*api.Error](err)
		span.End(nil, refusal)
	}
	return process, err
}

// Processes lists the background processes, also those that have exited and were not removed.
func (l *Lease) Processes() ([]api.Process, error) {
	processes := []api.Process{}
	err := l.insist(func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		all, err := agent.Processes(ctx)
		for _, p := range all {
			if id, ok := strings.CutPrefix(p.ID, processPrefix); ok {
				processes = append(processes, l.processOf(id, p))
			}
		}
		return err
	})
	return processes, err
}

// Process returns one background process.
func (l *Lease) Process(id string) (api.Process, error) {
	processes, err := l.Processes()
	if err != nil {
		return api.Process{}, err
	}
	for _, p := range processes {
		if p.ID == id {
			return p, nil
		}
	}
	return api.Process{}, api.Errorf(api.CodeNotFound, "lease %s has no process %q", l.ID, id)
}

// Seen says that a caller was told of these processes, which ends the spans of those that have exited.
func (l *Lease) Seen(processes ...api.Process) {
	for _, p := range processes {
		l.spans.Process(p.ID).Exited(p.Exit)
	}
}

// Output passes on a process's output from the given offsets, and returns when it has exited.
func (l *Lease) Output(ctx context.Context, id string, from api.Offsets, each func(guest.Chunk) error) (exit *api.ProcessExit, err error) {
	span := l.spans.Process(id)
	err = l.do(follower, func(_ *instance.Instance, agent *guest.Client) error {
		ended, err := agent.Output(ctx, processPrefix+id, from, func(chunk guest.Chunk) error {
			// What the process writes after the snapshot of a pause, it will write again.
			if paused := l.overtaken(); paused != nil {
				return paused
			}
			span.Heard(chunk.Stderr, chunk.Offset, chunk.Data)
			return each(chunk)
		})
		exit = l.exitOf(id, &ended)
		return err
	})
	if err == nil { // a caller that follows a process to its end uses it as a command
		span.Exited(exit)
		l.wantCheckpoint()
	}
	return exit, err
}

// Input copies r to a process's stdin, and then closes that if asked.
func (l *Lease) Input(ctx context.Context, id string, r io.Reader, closeAfter bool) error {
	return l.Do(func(_ *instance.Instance, agent *guest.Client) error {
		return agent.Input(ctx, processPrefix+id, r, closeAfter)
	})
}

// Signal signals a process's group.
func (l *Lease) Signal(id string, signal syscall.Signal) error {
	return l.insist(func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		return agent.Signal(ctx, processPrefix+id, signal)
	})
}

// Resize changes the size of a process's terminal.
func (l *Lease) Resize(id string, size api.TerminalSize) error {
	return l.insist(func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		return agent.Resize(ctx, processPrefix+id, guest.Size(size))
	})
}

// RemoveProcess kills all that a process started, and drops its output.
func (l *Lease) RemoveProcess(id string) error {
	return l.insist(func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		if err := agent.Kill(ctx, processPrefix+id); err != nil {
			return err
		}
		l.spans.Process(id).End(nil, nil)
		l.mu.Lock()
		delete(l.processBegan, id)
		l.mu.Unlock()
		return agent.Forget(ctx, processPrefix+id)
	})
}

// KillAll ends every process that the lease's commands started. The template's own go on.
func (l *Lease) KillAll() error {
	return l.insist(func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		defer l.spans.EndProcesses()
		return agent.KillAll(ctx)
	})
}

// noteProcess keeps earlier disturbances out of the verdict on a process that is about to start.
// A repeat of its start changes nothing.
func (l *Lease) noteProcess(id string) {
	const remembered = 10_000 // a process that is forgotten answers for the whole episode
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.processBegan) >= remembered {
		clear(l.processBegan)
	}
	if _, known := l.processBegan[id]; !known {
		l.processBegan[id] = time.Now()
	}
}

func (l *Lease) processOf(id string, p guest.Status) api.Process {
	return api.Process{
		ID: id, PID: p.PID, Argv: append([]string{}, p.Argv...), Exit: l.exitOf(id, p.Exit),
		Note: p.Note, StdoutBytes: p.Written.Stdout, StderrBytes: p.Written.Stderr,
	}
}

func (l *Lease) exitOf(id string, exit *guest.Exit) *api.ProcessExit {
	if exit == nil {
		return nil
	}
	l.mu.Lock()
	began := l.processBegan[id]
	l.mu.Unlock()
	converted := &api.ProcessExit{ExitCode: exit.Code, OOMKilled: exit.OOMKilled, TimedOut: exit.TimedOut, Disturbed: l.disturbedSince(began)}
	if exit.Signal != 0 {
		converted.Signal = &exit.Signal
	}
	return converted
}
