package lease

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

const (
	// processPrefix keeps the ids that callers choose apart from the node's own among the agent's commands.
	processPrefix = "process-"
	// rememberedStarts bounds Processes.began. A process that is forgotten is judged by the whole episode.
	rememberedStarts = 10_000
)

// Processes runs the background processes of a lease. The agent keeps them, and the node only when each began.
type Processes struct {
	*scope
	state  *state
	caller *caller
	keys   *keyLog
	// finished is called when a caller has followed a process to its end, and so has used it as a command.
	finished func()

	mu    sync.Mutex
	began map[string]time.Time
}

// Start starts a program in the background. A repeat of its id or key returns the first one.
func (p *Processes) Start(ctx context.Context, req api.ProcessRequest, key string) (process api.Process, err error) {
	id := cmp.Or(req.ID, idFor(key, req))
	repeated, err := p.keys.repeatsKey(processKeys, key, fingerprint(req))
	if err != nil {
		return api.Process{}, err
	}
	if repeated {
		process, err = p.Get(ctx, id)
		if api.CodeOf(err) == api.CodeNotFound {
			err = api.Errorf(api.CodeConflict, "process %q was started, but is no longer kept", id)
		}
		return process, err
	}
	span := p.spans.StartProcess(ctx, id, req.Program) // first, since the process may connect at once
	err = p.caller.withWatchdog(ctx, func(ctx context.Context, inst *instance.Instance, agent *guest.Client) error {
		command := inst.Command(processPrefix+id, req.Program, p.Env)
		command.OpenStdin, command.Backpressure = req.OpenStdin, req.Backpressure
		command.Transient, command.Note, command.Login = req.Transient, req.Note, req.Login
		command.MaxOutput, command.Timeout = api.ProcessOutputBytes, api.Duration(req.TimeoutSeconds, 0)
		if req.Login && req.Cwd == "" && inst.Manifest().WorkDir == "" {
			command.Dir = ""
		}
		if req.TTY != nil {
			command.TTY = new(guest.Size(*req.TTY))
		}
		if command.Timeout > 0 {
			inst.ExpectTimeouts()
		}
		p.noteStart(id)
		started, err := agent.Start(ctx, command)
		if started.Exit != nil {
			p.state.observe(inst)
		}
		process = p.describe(id, started)
		return err
	})
	if err == nil {
		p.keys.useKey(processKeys, key, fingerprint(req))
		p.recorder.add(api.Record{Kind: api.KindProcess, ID: id, TraceID: telemetry.TraceID(ctx), Process: &req})
	} else {
		refusal, _ := errors.AsType[*api.Error](err)
		span.End(nil, refusal)
	}
	return process, err
}

// List returns the background processes, also those that have exited and were not removed.
func (p *Processes) List(ctx context.Context) ([]api.Process, error) {
	processes := []api.Process{}
	err := p.caller.withWatchdog(ctx, func(ctx context.Context, inst *instance.Instance, agent *guest.Client) error {
		all, err := agent.Processes(ctx)
		if slices.ContainsFunc(all, func(status guest.Status) bool { return status.Exit != nil }) {
			p.state.observe(inst)
		}
		for _, status := range all {
			if id, ok := strings.CutPrefix(status.ID, processPrefix); ok {
				processes = append(processes, p.describe(id, status))
			}
		}
		return err
	})
	return processes, err
}

// Get returns one background process.
func (p *Processes) Get(ctx context.Context, id string) (api.Process, error) {
	processes, err := p.List(ctx)
	if err != nil {
		return api.Process{}, err
	}
	for _, process := range processes {
		if process.ID == id {
			return process, nil
		}
	}
	return api.Process{}, api.Errorf(api.CodeNotFound, "lease %s has no process %q", p.ID, id)
}

// Seen says that a caller was told of these processes, which ends the spans of those that have exited.
func (p *Processes) Seen(processes ...api.Process) {
	for _, process := range processes {
		p.spans.Process(process.ID).Exited(process.Exit)
	}
}

// Output passes on a process's output from the given offsets, and returns when it has exited.
func (p *Processes) Output(ctx context.Context, id string, from api.Offsets, each func(guest.Chunk) error) (exit *api.ProcessExit, err error) {
	span := p.spans.Process(id)
	err = p.caller.do(ctx, followCall, func(inst *instance.Instance, agent *guest.Client) error {
		ended, err := agent.Output(ctx, processPrefix+id, from, func(chunk guest.Chunk) error {
			// What the process writes after the snapshot of a pause, it will write again.
			if lost := p.gate.awaitResult(); lost != nil {
				return lost
			}
			span.Heard(chunk.Stderr, chunk.Offset, chunk.Data)
			return each(chunk)
		})
		p.state.observe(inst)
		exit = p.exitOf(id, &ended)
		return err
	})
	if err == nil {
		span.Exited(exit)
		p.finished()
	}
	return exit, err
}

// Input copies r to a process's stdin, and then closes that if asked.
func (p *Processes) Input(ctx context.Context, id string, r io.Reader, closeAfter bool) error {
	return p.caller.do(ctx, plainCall, func(_ *instance.Instance, agent *guest.Client) error {
		return agent.Input(ctx, processPrefix+id, r, closeAfter)
	})
}

// Signal signals a process's group.
func (p *Processes) Signal(ctx context.Context, id string, signal syscall.Signal) error {
	return p.caller.withWatchdog(ctx, func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		return agent.Signal(ctx, processPrefix+id, signal)
	})
}

// Resize changes the size of a process's terminal.
func (p *Processes) Resize(ctx context.Context, id string, size api.TerminalSize) error {
	return p.caller.withWatchdog(ctx, func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		return agent.Resize(ctx, processPrefix+id, guest.Size(size))
	})
}

// Remove kills all that a process started, and drops its output.
func (p *Processes) Remove(ctx context.Context, id string) error {
	return p.caller.withWatchdog(ctx, func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		if err := agent.Kill(ctx, processPrefix+id); err != nil {
			return err
		}
		p.spans.Process(id).End(nil, nil)
		p.mu.Lock()
		delete(p.began, id)
		p.mu.Unlock()
		return agent.Forget(ctx, processPrefix+id)
	})
}

// KillAll ends every process that the lease's commands started. The template's own go on.
func (p *Processes) KillAll(ctx context.Context) error {
	return p.caller.withWatchdog(ctx, func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		defer p.spans.EndProcesses()
		return agent.KillAll(ctx)
	})
}

// noteStart keeps earlier disturbances out of the verdict on a process that is about to start.
// A repeat of its start changes nothing.
func (p *Processes) noteStart(id string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.began == nil || len(p.began) >= rememberedStarts {
		p.began = map[string]time.Time{}
	}
	if _, known := p.began[id]; !known {
		p.began[id] = time.Now()
	}
}

func (p *Processes) forgetStarts() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.began = nil
}

func (p *Processes) describe(id string, status guest.Status) api.Process {
	return api.Process{
		ID: id, PID: status.PID, Argv: append([]string{}, status.Argv...), Exit: p.exitOf(id, status.Exit),
		Note: status.Note, StdoutBytes: status.Written.Stdout, StderrBytes: status.Written.Stderr,
	}
}

// exitOf needs the caller to have observed the sandbox since the exit.
func (p *Processes) exitOf(id string, exit *guest.Exit) *api.ProcessExit {
	if exit == nil {
		return nil
	}
	p.mu.Lock()
	began := p.began[id]
	p.mu.Unlock()
	converted := &api.ProcessExit{
		ExitCode: exit.Code, OOMKilled: exit.OOMKilled, TimedOut: exit.TimedOut, Disturbed: p.state.disturbedSince(began),
	}
	if exit.Signal != 0 {
		converted.Signal = &exit.Signal
	}
	return converted
}
