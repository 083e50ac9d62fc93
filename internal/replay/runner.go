package replay

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

const (
	// longestGap and longestRealGap bound the time that is kept between two calls. Both are well within a lease's TTL.
	longestGap     = 5 * time.Second
	longestRealGap = api.DefaultTTL / 2
	// grace is how much longer than twice its recorded time a replay waits for what has no timeout of its own.
	grace = 30 * time.Second
	poll  = 20 * time.Millisecond
	// arrival is how long a node must keep a call for a command's result waiting, to show that it runs the command.
	arrival = 250 * time.Millisecond
)

// runner performs a plan in one lease.
type runner struct {
	*replay
	lease api.Lease
	// snapshots has the replay's stand-ins, by the ids of the recorded ones.
	snapshots map[string]string
	commands  map[string]*command
	processes map[string]*process
	workers   sync.WaitGroup
}

// command has its result or error once done is closed.
type command struct {
	done   chan struct{}
	result api.ExecResult
	err    error
}

func (s *runner) perform(ctx context.Context, plan Plan) error {
	ctx, cancel := context.WithCancel(ctx)
	defer s.workers.Wait()
	defer cancel()
	for i, a := range plan.Actions {
		var next Action
		if i+1 < len(plan.Actions) {
			next = plan.Actions[i+1]
		}
		if err := s.pace(ctx, a); err != nil {
			return err
		}
		found, err := s.act(ctx, a, next)
		if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Fault == api.FaultGuest {
			found, err = unequal("the reply", reply(a.Error), reply(refusal)), nil
		}
		// Which of the last calls still gets an answer from a sandbox that is going down is a matter of chance.
		if next.Op == OpBreak && len(found) == 1 && found[0].Replayed == string(api.CodeSandboxFailed) {
			found = nil
		}
		switch {
		case err != nil:
			return err
		case len(found) > 0:
			return s.blame(ctx, a, &Difference{Lease: plan.Lease, Step: a.Step, After: !a.Counted, What: a.What, Mismatches: found})
		case a.Op == OpReset || a.Op == OpResult && a.Result != nil:
			s.report.Steps++
		case a.Op == OpCall || a.Op == OpProcess:
			s.report.Calls++
		}
	}
	return nil
}

// blame returns d, unless the platform may have caused it in either run.
func (s *runner) blame(ctx context.Context, a Action, d *Difference) error {
	if a.Result != nil && a.Result.Verdict() == api.VerdictPlatform {
		return obstacle("the platform disturbed the recorded step %d (%s)", a.Step, strings.Join(a.Result.Disturbed, ", "))
	}
	if a.Graded {
		return obstacle("%v, perhaps only because it was graded in place, which a replay leaves out", d)
	}
	if s.lease.Verdict() == api.VerdictPlatform { // from its start, so that trying again would not help
		return obstacle("%v, perhaps only because its snapshot is disturbed (%s)", d, strings.Join(s.lease.Disturbed, ", "))
	}
	now, err := s.Client.Lease(ctx, s.lease.ID)
	switch {
	case err != nil:
		return err
	case now.State == api.StateEnded, now.State == api.StatePaused && !now.Moving():
		return now.Err()
	case now.Verdict() == api.VerdictPlatform:
		return fmt.Errorf("the platform disturbed the replay (%s); try again", cmp.Or(strings.Join(now.Disturbed, ", "), string(now.Reason)))
	default:
		return d
	}
}

// pace keeps the time before a call while something runs that the caller may have been waiting for.
func (s *runner) pace(ctx context.Context, a Action) error {
	switch {
	case a.Op == OpResult || a.Op == OpOutput || a.Op == OpBreak || a.Op == OpStop:
		return nil
	case s.RealTime:
		return clock.Sleep(ctx, min(a.Gap, longestRealGap))
	case s.busy():
		return clock.Sleep(ctx, min(a.Gap, longestGap))
	default:
		return nil
	}
}

func (s *runner) busy() bool {
	for _, p := range s.processes {
		if !closed(p.done) {
			return true
		}
	}
	return s.commanding()
}

func (s *runner) commanding() bool {
	for _, c := range s.commands {
		if !closed(c.done) {
			return true
		}
	}
	return false
}

func (s *runner) act(ctx context.Context, a, next Action) ([]Mismatch, error) {
	switch a.Op {
	case OpLaunch:
		return nil, s.launch(ctx, a, next.Op == OpResult && next.ID == a.ID)
	case OpResult:
		return s.result(a)
	case OpProcess:
		return nil, s.start(ctx, a)
	case OpOutput:
		return s.output(ctx, a)
	case OpCall:
		return s.call(ctx, a)
	case OpSnapshot:
		snapshot, err := s.Client.CreateSnapshot(ctx, s.lease.ID, api.SnapshotRequest{})
		if err == nil {
			s.snapshots[a.Snapshot], s.taken = snapshot.ID, append(s.taken, snapshot.ID)
		}
		return nil, asObstacle(err)
	case OpReset:
		req := api.ResetRequest{Snapshot: a.Snapshot}
		if standIn, ok := s.snapshots[a.Snapshot]; ok {
			req.Snapshot = standIn
		}
		_, err := s.Client.Reset(ctx, s.lease.ID, req)
		clear(s.commands)
		for _, p := range s.processes {
			p.stale = true
		}
		return nil, asObstacle(err)
	case OpEgress:
		_, err := s.Client.SetEgress(ctx, s.lease.ID, *a.Egress)
		return nil, asObstacle(err)
	case OpBreak:
		return s.awaitBreak(ctx, a)
	default:
		return nil, obstacle("after step %d: %s", a.Step, a.Cause)
	}
}

// launch starts a command. Unless it runs alone, it waits for the node to have it, so that the next call comes second.
func (s *runner) launch(ctx context.Context, a Action, alone bool) error {
	req, c := *a.Command, &command{done: make(chan struct{})}
	req.ID, s.commands[a.ID] = a.ID, c
	s.workers.Go(func() {
		defer close(c.done)
		c.result, c.err = s.Client.Exec(ctx, s.lease.ID, req)
	})
	for !alone && !closed(c.done) {
		brief, cancel := context.WithTimeout(ctx, arrival)
		_, err := s.Client.ExecResult(brief, s.lease.ID, a.ID)
		cancel()
		if api.CodeOf(err) != api.CodeNotFound {
			break
		}
		if err := clock.Sleep(ctx, poll); err != nil {
			return err
		}
	}
	return nil
}

func (s *runner) result(a Action) ([]Mismatch, error) {
	c := s.commands[a.ID]
	<-c.done // the node enforces its timeout, and the replay's end cuts the call
	delete(s.commands, a.ID)
	if c.err != nil || a.Error != nil {
		return replies(a.Error, c.err)
	}
	return s.Results(a.Result, &c.result), nil
}

func (s *runner) call(ctx context.Context, a Action) ([]Mismatch, error) {
	toProcess := resource(a.Call) == "processes"
	limit := api.MaxTimeout
	if toProcess { // one that never reads its input would block the replay for ever
		limit = longestRealGap
	}
	bounded, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var content []byte
	var size int64
	hash := sha256.New()
	body, err := s.Client.Repeat(bounded, s.lease.ID, *a.Call)
	if err == nil {
		defer body.Close()
		if content, err = io.ReadAll(io.TeeReader(io.LimitReader(body, api.MaxRecordedBytes), hash)); err == nil {
			size, err = io.Copy(io.Discard, body)
			size += int64(len(content))
		}
	}
	// Whether a process was still there to take a call is a matter of chance. Its output tells what came of it.
	if toProcess && ctx.Err() == nil && (err == nil || bounded.Err() != nil || rejected(err)) {
		return nil, nil
	}
	switch {
	case err != nil || a.Error != nil:
		return replies(a.Error, err)
	case a.Kind != api.KindRead || s.ExitCodesOnly:
		return nil, nil
	case !a.Call.Omitted:
		return s.Texts("the file", decode(a.Call.Content, a.Call.Encoding), string(content)), nil
	case size != a.Call.Bytes || a.Call.SHA256 == "":
		return unequal("the file's size", fmt.Sprint(a.Call.Bytes), fmt.Sprint(size)), nil
	default:
		return unequal("the file's SHA-256", a.Call.SHA256, fmt.Sprintf("%x", hash.Sum(nil))), nil
	}
}

// rejected says whether err refuses a call that does not fit what is in the sandbox.
func rejected(err error) bool {
	refusal, ok := errors.AsType[*api.Error](err)
	return ok && refusal.Fault == "" && slices.Contains([]api.Code{api.CodeInvalid, api.CodeNotFound, api.CodeConflict, api.CodeTooLarge}, refusal.Code)
}

// replies compares two refusals, either of which may be nil. It passes on an error that is not the episode's own doing.
func replies(recorded *api.Error, err error) ([]Mismatch, error) {
	refusal, _ := errors.AsType[*api.Error](err)
	if err != nil && !rejected(err) && (refusal == nil || refusal.Fault != api.FaultGuest) {
		return nil, err
	}
	return unequal("the reply", reply(recorded), reply(refusal)), nil
}

func reply(refusal *api.Error) string {
	if refusal == nil {
		return "success"
	}
	return string(refusal.Code)
}

// awaitBreak waits for the sandbox to fail. If a command was running then, it may do so for as long as that runs.
func (s *runner) awaitBreak(ctx context.Context, a Action) ([]Mismatch, error) {
	limit := longestGap + 2*min(a.Gap, longestRealGap/2)
	for since := time.Now(); ; {
		now, err := s.Client.Lease(ctx, s.lease.ID)
		switch {
		case err != nil:
			return nil, err
		case now.State == api.StateFailed:
			return unequal("the sandbox", "failed: "+string(a.State.Reason), "failed: "+string(now.Reason)), nil
		case s.commanding():
			since = time.Now()
		case time.Since(since) > limit:
			return unequal("the sandbox", "failed: "+string(a.State.Reason), string(now.State)), nil
		}
		if err := clock.Sleep(ctx, 5*poll); err != nil {
			return nil, err
		}
	}
}

func closed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// process is a background process of the replay. It is read from its start, since it may wait for a reader.
type process struct {
	// began is when the recorded one did.
	began time.Time
	// timed says that it has a timeout. Only the node can tell when that is up, as it gives back time that it withheld.
	timed bool
	// stale says that a reset has replaced its sandbox.
	stale bool
	// done is closed once exit or err is set.
	done chan struct{}
	exit api.ProcessExit
	err  error

	mu             sync.Mutex
	stdout, stderr stream
}

// stream is the output of a process from an offset on, up to api.ProcessOutputBytes of it.
type stream struct {
	offset int64
	data   []byte
}

// from returns what a reader from offset would have had recorded, and whether the stream has that part.
func (s stream) from(offset int64) (text string, kept bool) {
	start := offset - s.offset
	if start < 0 || len(s.data) == api.ProcessOutputBytes && start > api.ProcessOutputBytes-api.DefaultOutputBytes {
		return "", false
	}
	data := s.data[min(start, int64(len(s.data))):]
	return strings.ToValidUTF8(string(data[:min(len(data), api.DefaultOutputBytes)]), "\uFFFD"), true
}

func (s *runner) start(ctx context.Context, a Action) error {
	req := *a.Process
	req.ID = a.ID
	if _, err := s.Client.StartProcess(ctx, s.lease.ID, req); err != nil {
		return err
	}
	s.follow(ctx, a, api.Offsets{}).timed = req.TimeoutSeconds != nil
	return nil
}

func (s *runner) follow(ctx context.Context, a Action, from api.Offsets) *process {
	p := &process{began: a.At, done: make(chan struct{}), stdout: stream{offset: from.Stdout}, stderr: stream{offset: from.Stderr}}
	s.processes[a.ID] = p
	s.workers.Go(func() {
		defer close(p.done)
		p.exit, p.err = s.Client.Output(ctx, s.lease.ID, a.ID, from, func(event api.OutputEvent) error {
			p.mu.Lock()
			defer p.mu.Unlock()
			into := &p.stdout
			if event.Stream == "stderr" {
				into = &p.stderr
			}
			into.data = append(into.data, event.Data[:min(len(event.Data), api.ProcessOutputBytes-len(into.data))]...)
			return nil
		})
	})
	return p
}

// output waits until the process has got as far as its recorded reader saw it get, and compares.
func (s *runner) output(ctx context.Context, a Action) ([]Mismatch, error) {
	var from api.Offsets
	if route, err := url.Parse(a.Call.Route); err == nil { // an offset that is left out is 0
		from.Stdout, _ = strconv.ParseInt(route.Query().Get("stdout"), 10, 64)
		from.Stderr, _ = strconv.ParseInt(route.Query().Get("stderr"), 10, 64)
	}
	want, whole := *a.Result, a.Result.ExitCode != nil
	p := s.processes[a.ID]
	if p == nil || p.stale && whole { // it came with a snapshot
		p = s.follow(ctx, a, from)
	}
	deadline := time.Now().Add(grace + 2*a.At.Sub(p.began))
	for {
		ended := closed(p.done)
		awaited := whole && p.timed
		last := ended || !awaited && time.Now().After(deadline)
		var got api.ExecResult
		if last || !whole {
			p.mu.Lock()
			stdout, hasStdout := p.stdout.from(from.Stdout)
			stderr, hasStderr := p.stderr.from(from.Stderr)
			p.mu.Unlock()
			if !hasStdout || !hasStderr {
				return nil, obstacle("after step %d: a reader joined %s past the output that a replay keeps", a.Step, a.What)
			}
			got.Stdout, got.Stderr = stdout, stderr
		}
		switch {
		case ended && p.err != nil && (whole || !p.stale && !rejected(p.err) && api.CodeOf(p.err) != api.CodeSandboxFailed):
			return replies(nil, p.err)
		case whole && last:
			if ended {
				got.ExitCode, got.TimedOut, got.OOMKilled = &p.exit.ExitCode, p.exit.TimedOut, p.exit.OOMKilled
			}
			return s.Results(&want, &got), nil
		case !whole:
			// The reader left early, so what it saw is only a beginning. So is the replay's, if the sandbox has gone.
			stdout, moreOut := s.beginnings("stdout", want.Stdout, got.Stdout)
			stderr, moreErr := s.beginnings("stderr", want.Stderr, got.Stderr)
			if cut := ended && p.err != nil; cut && (moreOut || stdout == nil) && (moreErr || stderr == nil) {
				return nil, nil
			}
			if last || !moreOut && !moreErr {
				return append(stdout, stderr...), nil
			}
		}
		select {
		case <-p.done:
		case <-time.After(poll):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// beginnings compares the start of replayed with recorded, and says whether more output could yet make them agree.
func (c Comparer) beginnings(name, recorded, replayed string) (found []Mismatch, more bool) {
	want, got := c.mask(strings.TrimSuffix(recorded, "\uFFFD")), c.mask(replayed)
	if strings.HasPrefix(got, want) {
		return nil, false
	}
	// A line that is not whole may end in half of a character, or of something to ignore.
	return c.Texts(name, recorded, replayed), strings.HasPrefix(want, got[:strings.LastIndexByte(got, '\n')+1])
}
