package replay

import (
	"context"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
)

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
