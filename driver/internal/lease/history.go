package lease

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// How much a lease remembers of its commands. One that it drops is still never run twice: see repeat.go.
const (
	rememberedExecs = 1024
	rememberedBytes = 64 << 20
)

// start is what is written down before a command is sent to the agent.
type start struct {
	Seq int    `json:"seq"`
	ID  string `json:"id"`
	Key string `json:"key,omitempty"`
	// Unnamed says that the node made the ID up, so no repeat will come with it.
	Unnamed bool `json:"unnamed,omitempty"`
	// Request is a fingerprint.
	Request string `json:"request"`
	Episode string `json:"episode"`
	// Token is the agent's name for the command.
	Token     string        `json:"token"`
	At        time.Time     `json:"at"`
	Timeout   time.Duration `json:"timeout"`
	MaxOutput int           `json:"max_output"`
	Encoding  api.Encoding  `json:"encoding,omitempty"`
	Usage     sandbox.Usage `json:"usage"`
	Grading   bool          `json:"grading,omitempty"`
	// Left is what remains of Timeout, and Waited is how long the command has waited for the CPU. Both are written
	// again as it runs, so time in which no driver watched does not count. An earlier release wrote neither.
	Left   *time.Duration `json:"left,omitempty"`
	Waited time.Duration  `json:"waited,omitempty"`
	// Trace lets the next driver give the command its span.
	Trace telemetry.Parent `json:"trace,omitempty"`
}

// outcome has one of its fields set.
type outcome struct {
	Result *api.ExecResult `json:"result,omitempty"`
	Error  *api.Error      `json:"error,omitempty"`
}

// exec is one command. Its fields below done are guarded by the lease's mutex.
type exec struct {
	start
	span     *telemetry.Command
	done     chan struct{}
	finished bool
	// unsaved holds an outcome that is not on disk, where all others are read from.
	unsaved *outcome
	bytes   int
}

// history is the commands that a lease remembers. It is guarded by the lease's mutex.
type history struct {
	all         []*exec // oldest first
	byID, byKey map[string]*exec
	next        int
	running     int
	bytes       int
}

// find returns the command that s repeats, if any. An id counts only in the present episode.
func (h *history) find(s start, episode string) (*exec, error) {
	e, what := h.byKey[s.Key], "Idempotency-Key"
	if named := h.byID[s.ID]; e == nil && named != nil && named.Episode == episode {
		e, what = named, "id "+strconv.Quote(s.ID)
	}
	if e != nil && e.Request != s.Request {
		return nil, api.Errorf(api.CodeConflict, "the %s was already used for another command", what)
	}
	return e, nil
}

func (h *history) add(s start) *exec {
	if h.byID == nil {
		h.byID, h.byKey = map[string]*exec{}, map[string]*exec{}
	}
	s.Seq = max(s.Seq, h.next)
	e := &exec{start: s, done: make(chan struct{})}
	h.all, h.next, h.byID[s.ID] = append(h.all, e), s.Seq+1, e
	if s.Key != "" {
		h.byKey[s.Key] = e
	}
	h.running++
	return e
}

func (h *history) finish(e *exec, bytes int) {
	e.finished, e.bytes = true, bytes
	h.running--
	h.bytes += bytes
	close(e.done)
}

func (h *history) remove(e *exec) {
	h.all = slices.DeleteFunc(h.all, func(other *exec) bool { return other == e })
	if h.byID[e.ID] == e {
		delete(h.byID, e.ID)
	}
	delete(h.byKey, e.Key)
	h.bytes -= e.bytes
}

func (l *Lease) execFile(e start, suffix string) string {
	return filepath.Join(l.dir(), strconv.Itoa(e.Seq)+suffix)
}

func (l *Lease) saveStart(s start) error {
	return statefile.Write(l.execFile(s, ".start"), recordVersion, s)
}

// finish publishes a command's outcome, and reports whether it is safely on disk.
func (l *Lease) finish(e *exec, out outcome) (saved bool) {
	e.span.End(out.Result, out.Error)
	e.span = nil // e is remembered for long
	// An outcome that asks for a retry is not the command's: the next driver will find the real one.
	if out.Error == nil || !out.Error.Retryable {
		l.Record(api.Record{Kind: api.KindResult, ID: e.ID, Result: out.Result, Error: out.Error})
		err := statefile.Write(l.execFile(e.start, ".end"), recordVersion, out)
		if saved = err == nil; !saved {
			l.log.Error("a result would not survive a restart of the driver", "error", err)
		}
	}
	bytes := 0
	if out.Result != nil {
		bytes = len(out.Result.Stdout) + len(out.Result.Stderr)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !saved {
		e.unsaved = &out
	}
	l.execs.finish(e, bytes)
	if errors.Is(out.Error, errNeverStarted) {
		l.forgetLocked(e)
	}
	l.trimLocked(e)
	return saved
}

// trimLocked drops the oldest results and commands that are past the limits. It spares latest.
func (l *Lease) trimLocked(latest *exec) {
	h := &l.execs
	for i := 0; i < len(h.all) && (len(h.all) > rememberedExecs || h.bytes > rememberedBytes); i++ {
		switch e := h.all[i]; {
		case !e.finished || e == latest:
		case len(h.all) > rememberedExecs:
			if err := l.retireLocked(e.start); err != nil {
				return // the next command tries again
			}
			l.forgetLocked(e)
			i--
		case e.bytes > 0:
			h.bytes -= e.bytes
			e.bytes, e.unsaved = 0, nil
			_ = os.Truncate(l.execFile(e.start, ".end"), 0) // it goes with the lease at the latest
		}
	}
}

func (l *Lease) forgetLocked(e *exec) {
	l.execs.remove(e)
	_ = os.Remove(l.execFile(e.start, ".start")) // they go with the lease at the latest
	_ = os.Remove(l.execFile(e.start, ".end"))
}

func (l *Lease) await(ctx context.Context, e *exec) (api.ExecResult, error) {
	select {
	case <-e.done:
	case <-ctx.Done():
		return api.ExecResult{}, ctx.Err()
	}
	l.mu.Lock()
	out := e.unsaved
	l.mu.Unlock()
	if out == nil {
		out = &outcome{}
		if err := statefile.Read(l.execFile(e.start, ".end"), recordVersion, out); err != nil {
			if l.Over() {
				return api.ExecResult{}, l.View().Err()
			}
			return api.ExecResult{}, api.Errorf(api.CodeConflict, "command %q has run, but its result is no longer kept", e.ID)
		}
	}
	if out.Error != nil {
		return api.ExecResult{}, out.Error
	}
	return *out.Result, nil
}

var errNeverStarted = api.Errorf(api.CodeUnavailable, "the node's driver restarted before the command began; repeat the call")

// loadExecsLocked brings the history back, and goes on following the commands that have no outcome.
// If the lease was away in a pause, that time does not count against them.
func (l *Lease) loadExecsLocked(starts []start, away time.Duration) {
	for _, s := range starts {
		e := l.execs.add(s)
		if info, err := os.Stat(l.execFile(e.start, ".end")); err == nil {
			l.execs.finish(e, int(info.Size()))
			continue
		}
		if away > 0 {
			e.At, e.Usage = e.At.Add(away), sandbox.Usage{}
			if err := l.saveStart(e.start); err != nil {
				l.log.Error("a command's duration would count its pause after a restart of the driver", "error", err)
			}
		}
		left := time.Until(e.At.Add(e.Timeout))
		if e.Left != nil {
			left = *e.Left
		}
		// A command that ended while no driver watched gets a moment to say so before its timeout.
		e.Left = new(max(left, time.Second))
		e.span = l.spans.Exec(e.Trace.Context(), e.ID, api.Program{}, s.At)
		l.workers.Go(func() { l.rejoin(e) })
	}
	// The count of steps is not written at each one: the latest results have it.
	for _, e := range l.execs.all[max(0, len(l.execs.all)-api.MaxRunning):] {
		var out outcome
		if statefile.Read(l.execFile(e.start, ".end"), recordVersion, &out) == nil && out.Result != nil {
			l.state.View.Step = max(l.state.View.Step, out.Result.Step)
		}
	}
}

func (l *Lease) rejoin(e *exec) {
	c, err := l.enter(command)
	l.mu.Lock()
	current := e.Episode == l.state.Episode
	l.mu.Unlock()
	if err == nil && !current {
		c.done()
		err = errReset
	}
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		l.finish(e, outcome{Error: refusal})
		return
	}
	l.follow(c, e, true, func(ctx context.Context) (guest.Result, error) {
		result, err := c.agent.Wait(ctx, e.Token, e.MaxOutput)
		if refusal, ok := errors.AsType[*guest.Error](err); ok && refusal.Kind == guest.KindNotFound {
			return result, errNeverStarted
		}
		return result, err
	})
}
