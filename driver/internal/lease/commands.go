package lease

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// recordEvery is how much of its timeout a command uses up before the rest is written down, at its next check. A pause
// or a restart of the driver adds about twice that to the timeout at most.
const recordEvery = 500 * time.Millisecond

// Commands runs the commands of a lease, each at most once, and sees them through restarts of the driver and pauses.
type Commands struct {
	*scope
	state   *state
	caller  *caller
	history *history
	// finished is called after each command.
	finished func()
}

// execution is a command that this driver follows.
type execution struct {
	*command
	*call
	span *telemetry.Command
	// adopted says that an earlier driver, or an earlier placement, began it.
	adopted bool
}

// Exec runs a command to its end. Once begun, the command does not depend on ctx: a caller that goes away can
// join it again by repeating the request with its id or key, or through Result.
//
// A key holds for the whole lease. An id holds until the next reset, so that each episode can use it.
func (c *Commands) Exec(ctx context.Context, req api.ExecRequest, key string) (api.ExecResult, error) {
	stdin := []byte(req.Stdin)
	if req.Encoding == api.EncodingBase64 {
		var err error
		if stdin, err = base64.StdEncoding.DecodeString(req.Stdin); err != nil {
			return api.ExecResult{}, api.Errorf(api.CodeInvalid, "stdin is not base64: %v", err)
		}
	}
	timeout := api.Duration(req.TimeoutSeconds, api.DefaultTimeout)
	started := start{
		ID: req.ID, Key: key, Request: fingerprint(req), At: time.Now(), Encoding: req.Encoding, Grading: req.Grading,
		Timeout: timeout, Left: &timeout, MaxOutput: api.DefaultOutputBytes, Trace: telemetry.ParentOf(ctx),
	}
	if req.MaxOutputBytes != nil {
		started.MaxOutput = *req.MaxOutputBytes
	}
	cmd, err := c.findOrLaunch(ctx, started, req, stdin)
	if err != nil {
		return api.ExecResult{}, err
	}
	return c.await(ctx, cmd)
}

// findOrLaunch returns the command that started repeats, also if the lease has failed since, or else begins it.
// It does so under the state's mutex and outside any freeze, so that a command is in the history and in the
// trajectory either wholly before or wholly after a reset, a pause or a checkpoint.
func (c *Commands) findOrLaunch(ctx context.Context, started start, req api.ExecRequest, stdin []byte) (cmd *command, err error) {
	call, noSandbox := c.caller.enter(ctx, c.gate.queue(commandCall))
	launched := false
	defer func() {
		if call != nil && !launched { // otherwise the command's own goroutine ends the call
			call.done()
		}
	}()
	update, err := c.gate.admit(ctx, updateCall)
	if err != nil {
		return nil, err
	}
	defer update.leave()
	err = c.state.with(func(stored *storedState, inst *instance.Instance) (err error) {
		started.Episode = stored.Episode
		cmd, err = c.history.find(started)
		switch {
		case cmd != nil || err != nil:
			return err
		case call == nil || call.instance != inst:
			return cmp.Or(noSandbox, stored.View.Err(), errReset)
		}
		started.Token, started.Usage = "exec-"+newID(), inst.Usage()
		if cmd, err = c.history.add(started); err != nil {
			return err
		}
		launched = true
		c.launch(ctx, execution{command: cmd, call: call}, req, stdin)
		return nil
	})
	return cmd, err
}

func (c *Commands) launch(ctx context.Context, e execution, req api.ExecRequest, stdin []byte) {
	e.span = c.spans.Exec(ctx, e.ID, req.Program, e.At)
	c.recorder.add(api.Record{Kind: api.KindCommand, ID: e.ID, TraceID: telemetry.TraceID(ctx), Command: &req})
	program := e.instance.Command(e.Token, req.Program, c.Env)
	program.Stdin, program.MaxOutput, program.Session = stdin, e.MaxOutput, req.Session
	c.workers.Go(func() {
		defer c.host.Metrics.Exec.Since(c.Origin.Runtime, e.At)
		c.follow(e, func(ctx context.Context) (guest.Result, error) { return e.agent.Run(ctx, program) })
	})
}

// rejoin goes on following the commands that have no outcome, before anybody else has the lease.
// If the lease was away in a pause, that time does not count against them.
func (c *Commands) rejoin(away time.Duration) {
	for _, cmd := range c.history.unfinished() {
		e := execution{command: cmd, adopted: true, span: c.spans.Exec(cmd.Trace.Context(), cmd.ID, api.Program{}, cmd.At)}
		if away > 0 {
			cmd.At, cmd.Usage = cmd.At.Add(away), sandbox.Usage{}
			if err := c.history.saveStart(cmd.start); err != nil {
				c.log.Error("a command's duration would count its pause after a restart of the driver", "error", err)
			}
		}
		left := time.Until(cmd.At.Add(cmd.Timeout))
		if cmd.Left != nil {
			left = *cmd.Left
		}
		// A command that ended while no driver watched gets a moment to say so before its timeout.
		cmd.Left = new(max(left, time.Second))
		t := c.gate.queue(commandCall) // now, so that a move that begins at once waits for the command
		c.workers.Go(func() { c.followAgain(e, t) })
	}
}

func (c *Commands) followAgain(e execution, t *ticket) {
	call, err := c.caller.enter(c.life, t)
	if stored, _ := c.state.read(); err == nil && stored.Episode != e.Episode {
		call.done()
		err = errReset
	}
	if err != nil {
		c.finish(e, outcome{Error: refusalToFollow(err)})
		return
	}
	e.call = call
	c.follow(e, func(ctx context.Context) (guest.Result, error) {
		result, err := e.agent.Wait(ctx, e.Token, e.MaxOutput)
		if refusal, ok := errors.AsType[*guest.Error](err); ok && refusal.Kind == guest.KindNotFound {
			return result, errNeverStarted
		}
		return result, err
	})
}

func refusalToFollow(err error) *api.Error {
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return refusal
	}
	return api.Errorf(api.CodeUnavailable, "following the command: %v", err)
}

// follow sees a command through to its outcome, and ends its call.
func (c *Commands) follow(e execution, wait func(context.Context) (guest.Result, error)) {
	defer e.call.done()
	ran, err := c.run(e, wait)

	var out outcome
	if lost := c.gate.awaitResult(); lost != nil {
		out.Error = refusalToFollow(lost)
	} else if err != nil {
		out.Error = refusalToFollow(c.caller.explain(e.instance, err))
	} else {
		out.Result = c.resultOf(e, ran)
	}
	saved := c.finish(e, out)
	if saved && out.Result != nil {
		_ = e.instance.WithWatchdog(func(ctx context.Context) error { return e.agent.Forget(ctx, e.Token) }) // a failure ends the sandbox
	}
	c.finished()
}

// finish publishes a command's outcome, and reports whether it is safely on disk.
func (c *Commands) finish(e execution, out outcome) (saved bool) {
	e.span.End(out.Result, out.Error)
	// An outcome that asks for a retry is not the command's: the next driver will find the real one.
	if out.Error == nil || !out.Error.Retryable {
		c.recorder.add(api.Record{Kind: api.KindResult, ID: e.ID, Result: out.Result, Error: out.Error})
		saved = c.history.saveOutcome(e.command, out)
	}
	if e.call != nil {
		e.ticket.finish()
	}
	c.history.finish(e.command, out, saved)
	return saved
}

// run gives a command its turn at the CPU and its timeout, and waits for it.
func (c *Commands) run(e execution, wait func(context.Context) (guest.Result, error)) (instance.Finished, error) {
	asked := time.Now()
	endGrading := func() (starved bool) { return false }
	if e.Grading {
		var err error
		if endGrading, err = e.instance.Grade(c.Weight, e.adopted); err != nil {
			return instance.Finished{}, err
		}
	}
	earlier, record := e.Waited+time.Since(asked), e.start
	finished, err := e.instance.Await(e.Token, *e.Left, wait, func(left, waited time.Duration) {
		if *record.Left-left >= recordEvery {
			record.Left, record.Waited = new(left), earlier+waited
			_ = c.history.saveStart(record) // the command would only get more time
		}
	})
	finished.Waited += earlier
	starved := endGrading()
	// The timeout gave the time back, so a verifier that reached it would have done so on any node.
	if starved && !finished.TimedOut && err == nil {
		c.state.disturb(api.DisturbedCPUStarved)
	}
	return finished, err
}

func (c *Commands) resultOf(e execution, finished instance.Finished) *api.ExecResult {
	result := e.instance.Describe(finished, e.Usage, c.state.observe(e.instance), e.Encoding)
	result.ID, result.DurationMS = e.ID, time.Since(e.At).Milliseconds()
	result.Disturbed, result.Step = c.state.disturbedSince(e.At), c.state.step()
	return &result
}

// Result waits for the latest command that had id.
func (c *Commands) Result(ctx context.Context, id string) (api.ExecResult, error) {
	done, err := c.caller.admit(ctx, c.gate.queue(lookupCall))
	if err != nil {
		return api.ExecResult{}, err
	}
	defer done()
	cmd := c.history.latest(id)
	if cmd == nil {
		return api.ExecResult{}, api.Errorf(api.CodeNotFound, "lease %s remembers no command %q", c.ID, id)
	}
	return c.await(ctx, cmd)
}

func (c *Commands) await(ctx context.Context, cmd *command) (api.ExecResult, error) {
	out, err := c.history.await(ctx, cmd)
	switch {
	case errors.Is(err, errResultDropped): // or it has just gone with the lease's directory
		dropped := api.Errorf(api.CodeConflict, "command %q has run, but its result is no longer kept", cmd.ID)
		return api.ExecResult{}, cmp.Or(c.gate.err(), error(dropped))
	case err != nil:
		return api.ExecResult{}, err
	case out.Error != nil:
		return api.ExecResult{}, out.Error
	default:
		return *out.Result, nil
	}
}

// EndSession ends a shell session.
func (c *Commands) EndSession(ctx context.Context, name string) error {
	return c.caller.withWatchdog(ctx, func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		return agent.EndSession(ctx, name)
	})
}
