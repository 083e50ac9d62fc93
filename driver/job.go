package driver

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/spares"
	"github.com/paddock-rl/paddock/driver/internal/tasklog"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

const (
	// mainCommand is the agent's name for a job's command.
	mainCommand     = "main"
	reopenLogsEvery = time.Second
)

// job is an ordinary batch or service task: one command in a sandbox of its own.
type job struct {
	host     *taskHost
	record   taskRecord
	instance *instance.Instance // nil if the job had ended before this driver
	// disconnect undoes connect.
	disconnect func()
	worker     sync.WaitGroup
	ended      chan struct{} // closed once record.Exit is set and the sandbox has gone
}

func (h *taskHost) startJob(ctx context.Context, spec TaskSpec) (*job, error) {
	digest, err := h.ledger.Templates.Digest(ctx, spec.tenant(), spec.Config.Template)
	if errors.Is(err, ledger.ErrNotFound) {
		return nil, fmt.Errorf("template: tenant %q has none named %q", spec.tenant(), spec.Config.Template)
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrRetry, err)
	}
	logs, err := openLogs(spec)
	if err != nil {
		return nil, err
	}
	origin := spec.origin(digest).With(spec.mounts())
	inst, err := h.spares.Boot(ctx, origin, spec.CPUMHz)
	if err != nil {
		logs.close()
		if errors.Is(err, spares.ErrTemplate) {
			return nil, err
		}
		return nil, fmt.Errorf("%w: %w", ErrRetry, err)
	}
	// A task that Nomad restarts adds to the logs of its earlier runs.
	record := taskRecord{Spec: spec, Sandbox: inst.ID, Origin: inst.Origin, LogStart: logs.size()}
	j := &job{host: h, record: record, instance: inst, ended: make(chan struct{})}
	if err = j.connect(false); err == nil {
		err = h.records.save(record)
	}
	if err == nil {
		err = j.launch()
	}
	if err != nil {
		logs.close()
		j.disconnect()
		return nil, errors.Join(err, inst.Kill(context.WithoutCancel(ctx)), h.records.remove(spec.ID))
	}
	h.events.emit(spec, "Started a %s sandbox from template %s", origin.Runtime, spec.Config.Template)
	j.worker.Go(func() { j.follow(logs) })
	return j, nil
}

func (h *taskHost) loadJob(r taskRecord) *job {
	j := &job{host: h, record: r, ended: make(chan struct{})}
	if r.Exit != nil {
		close(j.ended)
		return j
	}
	var err error
	if j.instance, err = h.spares.Adopt(h.workers.Ctx, r.Sandbox, r.Origin, r.Spec.CPUMHz); err == nil {
		err = j.connect(true)
	}
	if err != nil {
		j.end(Exit{Code: 1, Message: "the sandbox was lost: " + err.Error()})
		return j
	}
	j.worker.Go(j.followAgain)
	return j
}

// followAgain is follow for a job of an earlier driver. While its logs cannot be opened, the output
// waits in the sandbox, as it did while there was no driver.
func (j *job) followAgain() {
	for tries := 0; ; tries++ {
		logs, err := openLogs(j.record.Spec)
		if err == nil {
			j.follow(logs)
			return
		}
		if tries == 0 {
			j.host.log.Warn("a task's output waits until its logs can be opened", "task", j.record.Spec.ID, "error", err)
		}
		if clock.Sleep(j.instance.Life(), reopenLogsEvery) != nil {
			j.conclude(guest.Exit{}, j.instance.Err())
			return
		}
	}
}

// connect gives the sandbox all the egress that the job allows.
func (j *job) connect(resumed bool) error {
	j.disconnect = func() {}
	network, err := j.host.networks.open(j.record.Spec, resumed)
	if err != nil {
		return err
	}
	closeGate := j.host.networks.connect(j.instance, network, j.record.Spec)
	j.disconnect = func() {
		closeGate()
		j.host.networks.close(network)
	}
	return nil
}

func (j *job) program() api.Program {
	spec := j.record.Spec
	return api.Program{Cwd: spec.Config.WorkDir, User: spec.User, Env: spec.Env}
}

// launch starts the command. As with Docker, command and args replace the image's CMD and follow its ENTRYPOINT.
func (j *job) launch() error {
	config, manifest, program := j.record.Spec.Config, j.instance.Manifest(), j.program()
	args := config.Args
	if config.Command != "" {
		args = append([]string{config.Command}, args...)
	} else if len(args) == 0 {
		args = manifest.Cmd
	}
	program.Argv = slices.Concat(manifest.Entrypoint, args)
	if len(program.Argv) == 0 {
		return fmt.Errorf("command or pool is required, since template %q has no ENTRYPOINT or CMD", config.Template)
	}
	command := j.instance.Command(mainCommand, program)
	command.Backpressure, command.MaxOutput = true, streamBytes
	return j.call(func(ctx context.Context, agent *guest.Client) error {
		_, err := agent.Start(ctx, command)
		return err
	})
}

func (j *job) call(f func(context.Context, *guest.Client) error) error {
	if j.instance == nil {
		return errors.New("the task has ended")
	}
	agent, done, err := j.instance.Use()
	if err != nil {
		return err
	}
	defer done()
	return j.instance.Explain(j.instance.WithWatchdog(func(ctx context.Context) error { return f(ctx, agent) }))
}

// follow copies the command's output to the logs until it exits, from where the logs left off.
func (j *job) follow(logs logs) {
	defer logs.close()
	var exit guest.Exit
	agent, done, err := j.instance.Use()
	if err == nil {
		size, start := logs.size(), j.record.LogStart
		from := api.Offsets{Stdout: max(0, size.Stdout-start.Stdout), Stderr: max(0, size.Stderr-start.Stderr)}
		exit, err = agent.Output(j.instance.Life(), mainCommand, from, logs.write)
		err = j.instance.Explain(err)
		done()
	}
	j.conclude(exit, err)
}

// conclude ends the job with its command's exit, or with the error that took its place.
func (j *job) conclude(exit guest.Exit, err error) {
	j.disconnect()
	killed := Exit{Code: 128 + int(syscall.SIGKILL), Signal: int(syscall.SIGKILL)}
	failure, failed := errors.AsType[*instance.Failure](err)
	switch {
	case err == nil:
		result := exitOf(exit)
		result.OOMKilled = result.OOMKilled || exit.Code == killed.Code && j.instance.Usage().OOMKills > 0
		j.end(result)
	case errors.Is(err, instance.ErrDetached):
	case errors.Is(err, instance.ErrKilled):
		j.end(killed)
	default:
		killed.Message, killed.OOMKilled = "the sandbox failed: "+err.Error(), failed && failure.Reason == api.ReasonOOM
		j.end(killed)
	}
}

func (j *job) end(exit Exit) {
	j.record.Exit = &exit
	err := j.host.records.save(j.record)
	if j.instance != nil {
		err = errors.Join(err, j.instance.Kill(context.Background()))
	}
	if err != nil {
		j.host.log.Error("cleaning up after a task", "task", j.record.Spec.ID, "error", err)
	}
	close(j.ended)
}

func (j *job) Wait(ctx context.Context) (Exit, error) {
	select {
	case <-j.ended:
		return *j.record.Exit, nil
	case <-ctx.Done():
		return Exit{}, ctx.Err()
	}
}

func (j *job) Signal(_ context.Context, signal syscall.Signal) error {
	return j.call(func(ctx context.Context, agent *guest.Client) error { return agent.Signal(ctx, mainCommand, signal) })
}

func (j *job) Stop(ctx context.Context, signal syscall.Signal, grace time.Duration) error {
	if j.instance == nil {
		return nil
	}
	var signalling sync.WaitGroup
	defer signalling.Wait()
	if grace > 0 {
		signalling.Go(func() { _ = j.Signal(ctx, signal) }) // a guest that does not listen is killed below
	}
	select {
	case <-j.ended:
		return nil
	case <-time.After(grace):
	case <-ctx.Done():
	}
	if err := j.instance.Kill(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	_, err := j.Wait(ctx)
	return err
}

func (j *job) Usage() sandbox.Usage {
	if j.instance == nil {
		return sandbox.Usage{}
	}
	return j.instance.Usage()
}

func (j *job) Exec(ctx context.Context, session Session) (Exit, error) {
	if j.instance == nil {
		return Exit{}, errors.New("the task has ended")
	}
	return session.runIn(ctx, j.instance, j.program())
}

func (j *job) Detach() {
	if j.instance != nil && j.instance.Err() == nil {
		j.instance.Detach()
	}
	j.worker.Wait()
}

// logs are a job's two streams.
type logs struct{ stdout, stderr *tasklog.Log }

func openLogs(spec TaskSpec) (l logs, err error) {
	if l.stdout, err = tasklog.Open(spec.AllocDir, spec.Name, "stdout"); err != nil {
		return logs{}, err
	}
	if l.stderr, err = tasklog.Open(spec.AllocDir, spec.Name, "stderr"); err != nil {
		return logs{}, errors.Join(err, l.stdout.Close())
	}
	return l, nil
}

func (l logs) size() api.Offsets {
	return api.Offsets{Stdout: l.stdout.Size(), Stderr: l.stderr.Size()}
}

// write drops what a full disk will not take: that is no reason to end the task.
func (l logs) write(c guest.Chunk) error {
	stream := l.stdout
	if c.Stderr {
		stream = l.stderr
	}
	_, _ = stream.Write(c.Data)
	return nil
}

func (l logs) close() {
	_, _ = l.stdout.Close(), l.stderr.Close() // nothing is buffered
}

// streamBytes is how much of a stream the agent keeps for a reader that comes back.
const streamBytes = 4 << 20

func (s Session) runIn(ctx context.Context, inst *instance.Instance, program api.Program) (Exit, error) {
	agent, done, err := inst.Use()
	if err != nil {
		return Exit{}, err
	}
	defer done()
	exit, err := s.run(ctx, inst, agent, program)
	return exit, inst.Explain(err)
}

// run runs the session's argv with the rest of program. If the operator goes away, it is killed.
func (s Session) run(ctx context.Context, inst *instance.Instance, agent *guest.Client, program api.Program) (Exit, error) {
	if len(s.Argv) == 0 {
		return Exit{}, errors.New("no command was given")
	}
	program.Argv = s.Argv
	command := inst.Command("operator-"+rand.Text(), program)
	command.OpenStdin, command.Backpressure, command.MaxOutput = s.Stdin != nil, true, streamBytes
	if s.TTY {
		command.TTY = &guest.Size{Rows: 24, Cols: 80}
		command.Env = append([]string{"TERM=xterm"}, command.Env...)
		select {
		case size, ok := <-s.Resize:
			if ok {
				command.TTY = &size
			}
		default:
		}
	}
	if _, err := agent.Start(ctx, command); err != nil {
		return Exit{}, err
	}

	var resizing sync.WaitGroup
	defer resizing.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	resizing.Go(func() { s.followSize(ctx, agent, command.ID) })
	if s.Stdin != nil {
		// This ends with the caller's Stdin, which the caller closes once Exec has returned.
		go func() { _ = agent.Input(ctx, command.ID, s.Stdin, true) }() // a program need not read its input
	}
	exit, err := agent.Output(ctx, command.ID, api.Offsets{}, func(c guest.Chunk) (err error) {
		if c.Stderr {
			_, err = s.Stderr.Write(c.Data)
		} else {
			_, err = s.Stdout.Write(c.Data)
		}
		return err
	})
	_ = inst.WithWatchdog(func(ctx context.Context) error { // a failure ends the instance, and the program with it
		if err != nil {
			_ = agent.Kill(ctx, command.ID)
		}
		return agent.Forget(ctx, command.ID)
	})
	return exitOf(exit), err
}

func (s Session) followSize(ctx context.Context, agent *guest.Client, id string) {
	for {
		select {
		case <-ctx.Done():
			return
		case size, ok := <-s.Resize:
			if !ok {
				return
			}
			_ = agent.Resize(ctx, id, size) // it may have exited, or have no terminal
		}
	}
}

func exitOf(exit guest.Exit) Exit {
	return Exit{Code: exit.Code, Signal: exit.Signal, OOMKilled: exit.OOMKilled}
}
