package templates

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// sharedLogBytes is how much of a log's end reaches the callers of other allocators.
const sharedLogBytes = 16 << 10

// quietFor is the longest that a build's caller goes without progress, so that proxies keep its stream open.
const quietFor = 15 * time.Second

var errAbandoned = errors.New("nobody waits for the build any more")

// jobID names some content of one tenant.
type jobID struct{ tenant, key string }

// job is a build that should run once, however many ask for it on however many allocators.
type job struct {
	jobID
	turns turns
	// unattended jobs go on to their end when nobody waits for them.
	unattended bool
	run        func(context.Context, *buildLog) (digest string, err error)
}

// runningJob is this allocator's part in a job: it runs it, or waits for the allocator that does.
type runningJob struct {
	job
	log    buildLog
	cancel context.CancelCauseFunc
	// digest or err is set before done is closed.
	done   chan struct{}
	digest string
	err    *api.Error

	// Guarded by jobs.mu.
	callers int
	leftAt  time.Time
}

// jobs runs each job once in the cluster, under a lock in Consul.
type jobs struct {
	config Config
	ledger *ledger.Ledger
	log    hclog.Logger
	// ctx ends at close, which then waits for work.
	ctx  context.Context
	stop context.CancelFunc
	work sync.WaitGroup

	mu      sync.Mutex
	running map[jobID]*runningJob
}

func newJobs(config Config, records *ledger.Ledger, logger hclog.Logger) *jobs {
	ctx, stop := context.WithCancel(context.Background())
	return &jobs{config: config, ledger: records, log: logger, ctx: ctx, stop: stop, running: map[jobID]*runningJob{}}
}

func (js *jobs) close() {
	js.mu.Lock()
	js.stop() // Work starts only under the lock, and not after this.
	js.mu.Unlock()
	js.work.Wait()
}

// join starts a job, unless it is running here already. The caller must leave it.
func (js *jobs) join(j job) (*runningJob, error) {
	js.mu.Lock()
	defer js.mu.Unlock()
	if js.ctx.Err() != nil {
		return nil, errShuttingDown
	}
	f := js.running[j.jobID]
	if f == nil {
		ctx, cancel := context.WithCancelCause(js.ctx)
		f = &runningJob{job: j, cancel: cancel, done: make(chan struct{})}
		js.running[j.jobID] = f
		js.work.Go(func() { js.complete(ctx, f) })
	}
	f.callers++
	return f, nil
}

func (js *jobs) leave(f *runningJob) {
	js.mu.Lock()
	defer js.mu.Unlock()
	f.callers, f.leftAt = f.callers-1, time.Now()
}

func (js *jobs) complete(ctx context.Context, f *runningJob) {
	defer f.cancel(nil)
	digest, err := js.contend(ctx, f)
	switch {
	case err == nil:
		f.digest = digest
	case js.ctx.Err() != nil:
		f.err = errShuttingDown
	default:
		f.err = explain(err)
	}
	js.mu.Lock()
	defer js.mu.Unlock()
	if js.running[f.jobID] == f {
		delete(js.running, f.jobID)
	}
	close(f.done)
}

// contend returns the first outcome of the job after this moment, and brings it about if nobody else does.
func (js *jobs) contend(ctx context.Context, f *runningJob) (string, error) {
	before, err := js.ledger.Builds.Outcome(ctx, f.tenant, f.key)
	if err != nil {
		return "", err
	}
	if len(f.turns) == cap(f.turns) {
		f.log.printf("Waiting for one of the %d builds that this allocator runs at once to end", cap(f.turns))
	}
	if err := f.turns.take(ctx); err != nil {
		return "", err
	}
	defer f.turns.giveBack()
	if js.abandon(f) {
		return "", errAbandoned
	}
	lock, err := js.ledger.Builds.Await(ctx, f.tenant, f.key)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	announce := sync.OnceFunc(func() { f.log.printf("Another allocator is running this build; the end of its log will follow") })
	for {
		won, err := lock.Try(ctx)
		if err != nil {
			return "", err
		}
		// A holder writes its outcome before it lets go, so this order misses none.
		last, err := js.ledger.Builds.Outcome(ctx, f.tenant, f.key)
		switch {
		case err != nil:
			return "", err
		case last.Index > before.Index:
			_, _ = f.log.Write([]byte(last.Log))
			if last.Error != nil {
				return "", last.Error
			}
			return last.Digest, nil
		case won:
			return js.runLocked(ctx, f, lock)
		case js.abandon(f):
			return "", errAbandoned
		}
		announce()
		if err := clock.Sleep(ctx, js.config.PollEvery); err != nil {
			return "", err
		}
	}
}

// runLocked runs the job and tells the other allocators how it ended.
func (js *jobs) runLocked(ctx context.Context, f *runningJob, lock *ledger.BuildLock) (string, error) {
	overdue := api.Errorf(api.CodeTemplateFailed, "the build took longer than the %v that the operator allows", js.config.BuildTimeout)
	running, stop := context.WithTimeoutCause(ctx, js.config.BuildTimeout, overdue)
	var watching sync.WaitGroup
	watching.Go(func() { js.watchInterest(running, f, lock) })
	digest, err := f.run(running, &f.log)
	if err != nil && running.Err() != nil {
		err = context.Cause(running)
	}
	stop()
	watching.Wait()
	// Without an outcome, an allocator that still waits takes the build over.
	if ctx.Err() != nil {
		return digest, err
	}
	outcome := ledger.Outcome{Digest: digest, Log: f.log.tail(sharedLogBytes)}
	if err != nil {
		outcome.Error = explain(err)
		if outcome.Error.Fault == api.FaultPlatform {
			js.log.Warn("a build failed", "tenant", f.tenant, "error", err)
		}
		if outcome.Error.Code == api.CodeUnavailable {
			return "", err // The trouble may be this allocator's alone.
		}
	}
	if err := js.ledger.Builds.SetOutcome(ctx, f.tenant, f.key, outcome); err != nil {
		js.log.Warn("cannot record how a build ended; allocators that await it will run it again", "error", err)
	}
	return digest, err
}

// watchInterest cancels a build once no caller of any allocator waits for it.
func (js *jobs) watchInterest(ctx context.Context, f *runningJob, lock *ledger.BuildLock) {
	for clock.Sleep(ctx, js.config.PollEvery) == nil {
		js.mu.Lock()
		idle := js.idleLocked(f)
		js.mu.Unlock()
		if !idle {
			continue
		}
		if awaited, err := lock.Awaited(ctx); !awaited && err == nil && js.abandon(f) {
			return
		}
	}
}

func (js *jobs) idleLocked(f *runningJob) bool {
	return !f.unattended && f.callers == 0 && time.Since(f.leftAt) >= js.config.AbandonAfter
}

// abandon cancels a job that has had no caller for a while. A later caller gets a new one.
func (js *jobs) abandon(f *runningJob) bool {
	js.mu.Lock()
	defer js.mu.Unlock()
	if !js.idleLocked(f) {
		return false
	}
	delete(js.running, f.jobID)
	f.cancel(errAbandoned)
	return true
}

// result may be called once done is closed.
func (f *runningJob) result() (string, error) {
	if f.err != nil {
		return "", f.err
	}
	return f.digest, nil
}

// follow passes the log on to progress until the job has ended, and returns its result.
func (f *runningJob) follow(ctx context.Context, progress func(string)) (string, error) {
	progress("")
	var offset int64
	for ended := false; ; {
		text, next, changed := f.log.read(offset)
		offset = next
		if text != "" {
			progress(text)
		}
		if ended {
			return f.result()
		}
		select {
		case <-changed:
		case <-f.done:
			ended = true
		case <-time.After(quietFor):
			progress("")
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
}

// turns bounds how many do something at once.
type turns chan struct{}

func (t turns) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (t turns) giveBack() { <-t }

// logBytes is how far a reader may lag behind a build before it misses some of the log.
const logBytes = 1 << 20

// buildLog keeps the end of a build's log for any number of readers, none of which can hold the build up.
type buildLog struct {
	mu sync.Mutex
	// text starts at the offset start of the whole log.
	text    []byte
	start   int64
	changed chan struct{}
}

func (l *buildLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.text = append(l.text, p...)
	if len(l.text) > 2*logBytes {
		drop := len(l.text) - logBytes
		l.text, l.start = bytes.Clone(l.text[drop:]), l.start+int64(drop)
	}
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
	return len(p), nil
}

func (l *buildLog) printf(format string, args ...any) {
	_, _ = fmt.Fprintf(l, format+"\n", args...)
}

// read returns what follows an offset, the offset after that, and a channel that is closed when there is more.
// It never ends in half a character, which JSON would corrupt.
func (l *buildLog) read(offset int64) (text string, next int64, changed <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if offset < l.start {
		// A gap can cut a line at each end. The note joins them, so that neither piece passes for a whole line.
		text, offset = fmt.Sprintf(" [%d bytes of the log are left out] ", l.start-offset), l.start
	}
	rest := l.text[offset-l.start:]
	for i := len(rest) - 1; i >= 0 && i > len(rest)-utf8.UTFMax; i-- {
		if utf8.RuneStart(rest[i]) {
			if !utf8.FullRune(rest[i:]) {
				rest = rest[:i]
			}
			break
		}
	}
	if l.changed == nil {
		l.changed = make(chan struct{})
	}
	return text + string(rest), offset + int64(len(rest)), l.changed
}

func (l *buildLog) tail(limit int) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.text[max(len(l.text)-limit, 0):])
}
