package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/grader"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/internal/grading"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

const (
	// inPlaceID marks the record of a grade that ran in the lease's own sandbox.
	inPlaceID = "in-place"
	// saveTries is how often a grade tries to save a sandbox that lives on.
	saveTries = 3
)

var (
	errUncopyable = api.Errorf(api.CodeUnsatisfiable,
		"a sandbox with a GPU or a writable volume cannot be copied; set in_place to grade it after its last step")
	errGradeCut = errors.New("a restart of the driver or a move cut into the grade, which was in place and so cannot be repeated")
)

// Grades grades a lease, once for each idempotency key.
type Grades struct {
	*scope
	state     *state
	caller    *caller
	snapshots *Snapshots
	network   *network
	outcomes  gradeLog

	mu      sync.Mutex
	running map[string]*runningGrade // by key
}

// runningGrade has its grade or its error once done is closed.
type runningGrade struct {
	key, request string
	inPlace      bool
	done         chan struct{}
	grade        api.Grade
	err          error
}

// Grade runs a verifier on the lease as it is now. Once begun, the grade does not depend on ctx: a caller that goes
// away can join it again by repeating the request with its key.
func (g *Grades) Grade(ctx context.Context, req api.GradeRequest, key string) (api.Grade, error) {
	run, isNew, err := g.join(&runningGrade{key: cmp.Or(key, newID()), request: fingerprint(req), inPlace: req.InPlace})
	if err != nil {
		return api.Grade{}, err
	}
	if isNew {
		// The ticket comes first, so that a move which begins now waits for the grade.
		ticket, trace := g.gate.queue(commandCall), telemetry.TraceID(ctx)
		err := g.state.with(func(*storedState, *instance.Instance) error {
			g.workers.Go(func() { g.settle(run, ticket, req, trace) })
			return nil
		})
		if err != nil {
			ticket.leave()
			g.publish(run, api.Grade{}, err)
		}
	}
	select {
	case <-run.done:
		return run.grade, run.err
	case <-ctx.Done():
		return api.Grade{}, ctx.Err()
	}
}

// join returns the running grade that has the key of asked, or else adds asked.
func (g *Grades) join(asked *runningGrade) (run *runningGrade, isNew bool, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if run := g.running[asked.key]; run != nil && run.request != asked.request {
		return nil, false, errOtherGrade
	} else if run != nil {
		return run, false, nil
	}
	if len(g.running) >= api.MaxGrades {
		return nil, false, api.Errorf(api.CodeConflict, "the lease has %d grades under way, which is the limit", api.MaxGrades)
	}
	if g.inPlaceLocked() {
		return nil, false, api.Errorf(api.CodeConflict, "the lease is being graded in place; wait for that grade to end")
	}
	asked.done = make(chan struct{})
	g.running[asked.key] = asked
	return asked, true, nil
}

// inPlace reports whether a grade is under way in the lease's own sandbox.
func (g *Grades) inPlace() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.inPlaceLocked()
}

func (g *Grades) inPlaceLocked() bool {
	for _, run := range g.running {
		if run.inPlace {
			return true
		}
	}
	return false
}

func (g *Grades) publish(run *runningGrade, grade api.Grade, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	run.grade, run.err = grade, err
	delete(g.running, run.key)
	close(run.done)
}

// settle sees a grade through to its outcome, and takes over its ticket.
func (g *Grades) settle(run *runningGrade, t *ticket, req api.GradeRequest, trace string) {
	done, err := g.caller.admit(g.life, t)
	if err != nil {
		g.publish(run, api.Grade{}, cmp.Or(g.gate.err(), err))
		return
	}
	defer done()
	grade, err := g.recallOrGrade(run, req, trace)
	t.finish()
	g.publish(run, grade, err)
}

func (g *Grades) recallOrGrade(run *runningGrade, req api.GradeRequest, trace string) (api.Grade, error) {
	earlier, err := g.outcomes.find(run.key, run.request)
	var grade api.Grade
	switch {
	case err != nil:
		return api.Grade{}, err
	case earlier != nil && earlier.Grade != nil:
		return *earlier.Grade, nil
	case earlier != nil:
		grade = api.Ungraded(api.GradePlatformFault, errGradeCut)
	default:
		grade, err = g.grade(run, req)
	}
	// A grade that the lease's end, or its leaving, has cut short is none. One that is kept travels with a pause.
	update, gone := g.gate.admit(context.Background(), updateCall)
	if gone != nil {
		return api.Grade{}, gone
	}
	defer update.leave()
	if err != nil {
		return api.Grade{}, err
	}
	g.keep(run, req, grade, trace)
	return grade, nil
}

func (g *Grades) keep(run *runningGrade, req api.GradeRequest, grade api.Grade, trace string) {
	if err := g.outcomes.write(run.key, storedGrade{Request: run.request, Grade: &grade}); err != nil {
		g.log.Error("a grade would not survive a restart of the driver", "error", err)
	}
	record := api.Record{Kind: api.KindGrade, TraceID: trace, Grade: &grade, Command: &api.ExecRequest{
		Program: api.Program{Command: cmp.Or(req.Verify, req.Run), Cwd: req.Cwd, User: req.VerifyUser},
	}}
	if req.InPlace {
		record.ID = inPlaceID
	}
	g.recorder.add(record)
	g.host.Metrics.Graded(grade.Status)
}

// grade returns an error only for a request that is refused.
func (g *Grades) grade(run *runningGrade, req api.GradeRequest) (api.Grade, error) {
	stored, inst := g.state.read()
	if inst != nil {
		g.state.observe(inst)
	}
	if grade, decided := g.byVerdict(stored.Episode); decided {
		return grade, nil
	} else if inst == nil {
		return api.Grade{}, errEvicted
	}
	job, err := g.jobOf(req, stored.View, inst)
	switch {
	case err != nil:
		return api.Grade{}, err
	case req.InPlace:
		return g.gradeInPlace(run, job, stored.Episode, inst)
	case inst.Origin.HasGPUs() || api.Writes(stored.View.Volumes):
		return api.Grade{}, errUncopyable
	default:
		return g.gradeCopy(job, inst, stored.Episode)
	}
}

// byVerdict returns the grade that the lease's verdict dictates, if it does.
func (g *Grades) byVerdict(episode string) (grade api.Grade, decided bool) {
	stored, _ := g.state.read()
	switch view := stored.View; {
	case stored.Episode != episode:
		return api.Grade{}, false
	case len(view.Disturbed) > 0:
		return api.Ungraded(api.GradePlatformFault, disturbedError(view.Disturbed)), true
	case view.Verdict() == api.VerdictPlatform:
		return api.Ungraded(api.GradePlatformFault, view.Err()), true
	case view.Verdict() == api.VerdictGuest:
		return api.Ungraded(api.GradeSandboxBroken, view.Err()), true
	default:
		return api.Grade{}, false
	}
}

func disturbedError(codes []string) error {
	return fmt.Errorf("the platform disturbed the episode: %s", strings.Join(codes, ", "))
}

func (g *Grades) jobOf(req api.GradeRequest, view api.Lease, inst *instance.Instance) (grader.Job, error) {
	command := inst.Command("", api.Program{Command: cmp.Or(req.Verify, req.Run), Cwd: req.Cwd, User: req.VerifyUser, Env: req.VerifyEnv}, g.Env)
	command.Env = slices.Concat([]string{"PATH=" + instance.UsualPath}, command.Env)
	task, err := grading.NewTask(req, command)
	allow := view.Egress.Allow
	if err == nil && req.VerifyEgress != nil {
		allow, err = Narrow(g.network.pool, req.VerifyEgress)
	}
	return grader.Job{
		Task: task, Tenant: g.Tenant, Origin: inst.Origin, Weight: g.Weight, Allow: allow, Book: g.recorder.account.Load().Add,
		Connect: func(inst *instance.Instance, disturbed func(string)) grader.Network {
			return g.network.attachCopy(inst, view.Egress.Allow, disturbed)
		},
	}, err
}

// gradeCopy holds the lease up only while its sandbox is saved. What becomes of the lease after that does not count.
func (g *Grades) gradeCopy(job grader.Job, inst *instance.Instance, episode string) (api.Grade, error) {
	var failure error
	for range saveTries {
		draft, err := g.save(episode)
		if err == nil {
			return g.gradeSaved(job, draft), nil
		} else if errors.Is(err, errReset) || g.life.Err() != nil {
			return api.Grade{}, err
		}
		// A guest that is dying fails its snapshot first, and the runtime names the cause a moment later.
		g.state.fail(inst, inst.AwaitDeath())
		if grade, decided := g.byVerdict(episode); decided {
			return grade, nil
		}
		failure = err
	}
	return api.Ungraded(api.GradePlatformFault, fmt.Errorf("copying the sandbox: %w", failure)), nil
}

func (g *Grades) gradeSaved(job grader.Job, draft *snapshots.Draft) api.Grade {
	defer draft.Close()
	if len(draft.Disturbed) > 0 {
		return api.Ungraded(api.GradePlatformFault, disturbedError(draft.Disturbed))
	}
	return g.host.Grader.GradeCopy(g.life, job, draft.ID)
}

func (g *Grades) save(episode string) (*snapshots.Draft, error) {
	ctx, _, done, err := g.caller.exclusive(g.life)
	if err != nil {
		return nil, err
	}
	defer done()
	if stored, _ := g.state.read(); stored.Episode != episode {
		return nil, errReset
	}
	// No copy has its original's connections, and a guest must not void its grade by holding one open.
	return g.snapshots.capture(ctx, false, nil)
}

func (g *Grades) gradeInPlace(run *runningGrade, job grader.Job, episode string, inst *instance.Instance) (api.Grade, error) {
	baseline, failure := g.host.Grader.Baseline(g.life, job)
	if baseline == nil {
		return failure, nil
	}
	// A verifier that was cut off may have left anything behind, so a repeat must know that one began.
	if err := g.begin(run); err != nil {
		return api.Grade{}, err
	}
	grade := g.host.Grader.GradeInPlace(g.life, job, baseline, inst, func(entries []string) { g.allow(inst, entries) })
	stored, _ := g.state.read()
	g.allow(inst, stored.View.Egress.Allow)

	g.state.fail(inst, inst.Err())
	g.state.observe(inst)
	if stored, _ := g.state.read(); stored.Episode != episode {
		return api.Grade{}, errReset
	}
	// A guest that breaks its sandbox once the reward is read has earned that reward all the same.
	if overruled, decided := g.byVerdict(episode); decided && overruled.Status == api.GradePlatformFault {
		return overruled, nil
	}
	return grade, nil
}

func (g *Grades) begin(run *runningGrade) error {
	update, err := g.gate.admit(g.life, updateCall)
	if err != nil {
		return err
	}
	defer update.leave()
	if err := g.outcomes.write(run.key, storedGrade{Request: run.request}); err != nil {
		return fmt.Errorf("the node cannot record the grade: %w", err)
	}
	return nil
}

// allow changes the egress of inst while it is the lease's sandbox, and leaves the lease's own list as it is.
func (g *Grades) allow(inst *instance.Instance, entries []string) {
	turn, err := g.gate.admit(g.life, exclusiveCall)
	if err != nil {
		return
	}
	defer turn.leave()
	if _, present := g.state.read(); present == inst {
		g.network.setAllow(entries)
	}
}
