package lease

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// Exec runs a command to its end. The command does not depend on ctx: a caller that goes away can
// join it again by repeating the request with its id or key, or through Result.
//
// A key holds for the whole lease. An id holds until the next reset, so that each episode can use it.
func (l *Lease) Exec(ctx context.Context, req api.ExecRequest, key string) (api.ExecResult, error) {
	stdin := []byte(req.Stdin)
	if req.Encoding == api.EncodingBase64 {
		var err error
		if stdin, err = base64.StdEncoding.DecodeString(req.Stdin); err != nil {
			return api.ExecResult{}, api.Errorf(api.CodeInvalid, "stdin is not base64: %v", err)
		}
	}
	started := start{
		ID: req.ID, Key: key, Request: fingerprint(req), At: time.Now(), Encoding: req.Encoding,
		Timeout: api.Duration(req.TimeoutSeconds, api.DefaultTimeout), MaxOutput: api.DefaultOutputBytes, Trace: telemetry.ParentOf(ctx),
	}
	started.Left, started.Grading = new(started.Timeout), req.Grading
	if req.MaxOutputBytes != nil {
		started.MaxOutput = *req.MaxOutputBytes
	}

	c, noSandbox := l.enter(command)
	l.lockThawed()
	e, err := l.execs.find(started, l.state.Episode)
	if e == nil && err == nil {
		err = l.refuseOldCommandLocked(started)
	}
	if gone := l.goneLocked(); gone != nil {
		e, err = nil, gone
	}
	if e == nil && err == nil {
		if err = noSandbox; err == nil && c.box != l.box {
			err = cmp.Or(l.state.View.Err(), error(errReset))
		} else if err == nil {
			e, err = l.launchLocked(ctx, c, started, req, stdin)
		}
		if err == nil {
			c = nil // the command's own goroutine ends the call
		}
	}
	l.mu.Unlock()
	if c != nil {
		c.done()
	}
	if err != nil {
		return api.ExecResult{}, err
	}
	return l.await(ctx, e)
}

func (l *Lease) launchLocked(ctx context.Context, c *call, started start, req api.ExecRequest, stdin []byte) (*exec, error) {
	if l.execs.running >= api.MaxRunning {
		return nil, api.Errorf(api.CodeConflict, "the lease is running %d commands, which is the limit", api.MaxRunning)
	}
	if started.ID == "" {
		started.ID = newID()
		started.Unnamed = true
	}
	started.Episode, started.Token, started.Usage = l.state.Episode, "exec-"+newID(), c.box.Usage()
	e := l.execs.add(started)
	if err := l.saveStart(e.start); err != nil { // a repeat after a restart would run it a second time
		l.execs.finish(e, 0)
		l.forgetLocked(e)
		return nil, fmt.Errorf("the node cannot record the command: %w", err)
	}

	e.span = l.spans.Exec(ctx, started.ID, req.Program, started.At)
	l.Record(api.Record{Kind: api.KindCommand, ID: started.ID, TraceID: telemetry.TraceID(ctx), Command: &req})

	cmd := c.box.Command(started.Token, req.Program, l.Env)
	cmd.Stdin, cmd.MaxOutput, cmd.Session = stdin, started.MaxOutput, req.Session
	l.workers.Go(func() {
		defer l.host.Metrics.Exec.Since(l.Origin.Runtime, started.At)
		l.follow(c, e, false, func(ctx context.Context) (guest.Result, error) { return c.agent.Run(ctx, cmd) })
	})
	return e, nil
}

// EndSession ends a shell session.
func (l *Lease) EndSession(name string) error {
	return l.insist(func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		return agent.EndSession(ctx, name)
	})
}

// Result waits for the latest command that had id.
func (l *Lease) Result(ctx context.Context, id string) (api.ExecResult, error) {
	l.mu.Lock()
	end, err := l.beginLocked()
	e := l.execs.byID[id]
	l.mu.Unlock()
	if err != nil {
		return api.ExecResult{}, err
	}
	defer end()
	if e == nil {
		return api.ExecResult{}, api.Errorf(api.CodeNotFound, "lease %s remembers no command %q", l.ID, id)
	}
	return l.await(ctx, e)
}

// follow sees a command through to its outcome, and ends the call. With running set, an earlier driver began the command.
func (l *Lease) follow(c *call, e *exec, running bool, wait func(context.Context) (guest.Result, error)) {
	defer c.done()
	ran, err := l.run(c, e, running, wait)

	var out outcome
	if paused, ok := errors.AsType[*api.Error](l.overtaken()); ok {
		out.Error, err = paused, paused
	} else if err == nil {
		out.Result = l.resultOf(c, e, ran)
	} else if out.Error, _ = errors.AsType[*api.Error](l.explain(c.box, err)); out.Error == nil {
		out.Error = api.Errorf(api.CodeUnavailable, "following the command: %v", err)
	}
	if l.finish(e, out) && err == nil {
		_ = c.box.WithWatchdog(func(ctx context.Context) error { return c.agent.Forget(ctx, e.Token) }) // a failure ends the box
	}
	l.wantCheckpoint()
}

// finishedRun is what the agent said of a command, and what the node saw.
type finishedRun struct {
	guest.Result
	timedOut bool
	waited   time.Duration
}

// run gives a command its turn at the CPU and its timeout, and waits for it.
func (l *Lease) run(c *call, e *exec, running bool, wait func(context.Context) (guest.Result, error)) (finishedRun, error) {
	asked := time.Now()
	endGrading := func() (starved bool) { return false }
	if e.Grading {
		var err error
		if endGrading, err = c.box.Grade(l.Weight, running); err != nil {
			return finishedRun{}, err
		}
	}
	watch := startStopwatch(c.box, time.Since(asked))
	finished, clock := make(chan struct{}), make(chan bool)
	go func() { clock <- l.enforce(c, e, watch, finished) }()
	result, err := wait(c.box.Life())
	close(finished)
	timedOut := <-clock && result.Exit.Killed
	_, waited := watch.read()
	// Our own timeout gave the time back, so a verifier that reached it would have done so on any node.
	if starved := endGrading(); starved && !timedOut && err == nil {
		l.Disturb(api.DisturbedCPUStarved)
	}
	return finishedRun{Result: result, timedOut: timedOut, waited: e.Waited + waited}, err
}

func (l *Lease) resultOf(c *call, e *exec, r finishedRun) *api.ExecResult {
	before, after := e.Usage, c.box.Usage()
	result := &api.ExecResult{
		ID:         e.ID,
		Stdout:     encode(r.Stdout, e.Encoding),
		Stderr:     encode(r.Stderr, e.Encoding),
		Encoding:   e.Encoding,
		TimedOut:   r.timedOut,
		Truncated:  r.Truncated,
		DurationMS: time.Since(e.At).Milliseconds(),
		CPUMS:      max(0, after.CPU()-before.CPU()).Milliseconds(),
		CPUWaitMS:  r.waited.Milliseconds(),
		Disturbed:  l.disturbedSince(e.At),

		SessionEnded: r.SessionEnded,
	}
	l.mu.Lock()
	result.Step = l.stepLocked()
	l.mu.Unlock()
	killed := r.Exit.Code == 128+int(syscall.SIGKILL)
	result.OOMKilled = r.Exit.OOMKilled || killed && !r.timedOut && after.OOMKills > before.OOMKills
	result.OOMVictims = c.box.Victims(r.OOMVictims, result.OOMKilled, after)
	if !r.timedOut {
		result.ExitCode = &r.Exit.Code
	}
	if r.Exit.Signal != 0 {
		result.Signal = &r.Exit.Signal
	}
	return result
}

func encode(data []byte, encoding api.Encoding) string {
	if encoding == api.EncodingBase64 {
		return base64.StdEncoding.EncodeToString(data)
	}
	return strings.ToValidUTF8(string(data), "\uFFFD")
}

func newID() string { return strings.ToLower(rand.Text()[:16]) }

// fingerprint tells a repeat of a request from another one.
func fingerprint(request any) string {
	hash := sha256.New()
	_ = json.NewEncoder(hash).Encode(request) // it was decoded from JSON
	return hex.EncodeToString(hash.Sum(nil)[:16])
}
