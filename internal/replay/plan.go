package replay

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/routes"
)

// Op is what a replay does at one point of a plan.
type Op string

// The ops. A command is two of them, so that commands which overlapped do so again.
const (
	OpLaunch   Op = "launch"   // start Command
	OpResult   Op = "result"   // wait for it, and compare with Result or Error
	OpProcess  Op = "process"  // start Process
	OpOutput   Op = "output"   // compare what it has written with Result
	OpCall     Op = "call"     // repeat Call
	OpSnapshot Op = "snapshot" // take one, to stand in for Snapshot
	OpReset    Op = "reset"
	OpEgress   Op = "egress"
	OpBreak    Op = "break" // see the guest break its sandbox, as in State
	OpStop     Op = "stop"  // give up, for Cause
)

// Action is an op with the record that it stems from.
type Action struct {
	Op Op
	api.Record
	// Step is the action's number if it is Counted among the lease's steps, and else that of the last step before it.
	Step    int
	Counted bool
	// What names the action for a person.
	What string
	// Gap is how long after the action before it this one began.
	Gap   time.Duration
	Cause string
	// Graded says that a verifier had run in the recorded sandbox by then. It has not in the replay's.
	Graded bool
}

// inPlace is the ID of a grade's record if the verifier ran in the lease's own sandbox.
const inPlace = "in-place"

// changes says whether the action may leave a trace in the sandbox.
func (a Action) changes() bool {
	return a.Op == OpProcess || a.Op == OpStop || a.Op == OpCall && a.Kind != api.KindRead
}

// Plan is what it takes to run one lease again.
type Plan struct {
	Lease   string
	Start   api.Start
	Actions []Action
	// Open says that the trajectory has no end: its lease goes on, or was lost with its node.
	Open bool
	// Grades counts the grades, which are left out because a trajectory lacks their hidden tests.
	Grades int
}

type planner struct {
	Plan
	last api.Record
	step int
	// after has, for each step, how many actions lead to the end of it.
	after map[int]int
	// running names the commands without a result, and processes the processes, by their ids.
	running, processes map[string]string
	paused, graded     bool
}

// NewPlan takes one lease's records in any order. If until names a snapshot, the plan ends by taking it.
// Its error is an *Obstacle. One that lies past the start is an OpStop instead, since a difference may come first.
func NewPlan(records []api.Record, until string) (Plan, error) {
	records = inOrder(records)
	if len(records) == 0 || records[0].Start == nil || records[0].Epoch != 1 {
		return Plan{}, obstacle("the trajectory lacks its start")
	}
	if until != "" {
		taken := slices.IndexFunc(records, func(r api.Record) bool {
			return r.Snapshot == until && (r.Kind == api.KindFork || r.Kind == api.KindSnapshot)
		})
		if taken < 0 {
			return Plan{}, obstacle("the trajectory of lease %s lacks the moment of snapshot %s", records[0].Lease, until)
		}
		records = records[:taken+1]
	}
	p := planner{
		Plan: Plan{Lease: records[0].Lease, Start: *records[0].Start}, last: records[0],
		after: map[int]int{0: 0}, running: map[string]string{}, processes: map[string]string{},
	}
	if api.Writes(p.Start.Request.Volumes) {
		return Plan{}, errWritable
	}
	for _, record := range byBeginning(markGaps(records))[1:] {
		p.take(record)
	}
	needed := map[string]bool{until: true}
	for _, a := range p.Actions {
		needed[a.Snapshot] = needed[a.Snapshot] || a.Op == OpReset
	}
	p.Actions = slices.DeleteFunc(p.Actions, func(a Action) bool { return a.Op == OpSnapshot && !needed[a.Snapshot] })
	p.Open = until == "" && !slices.ContainsFunc(records, func(r api.Record) bool { return r.State != nil && r.State.State == api.StateEnded })
	return p.Plan, nil
}

// inOrder returns the records of the placements, each once.
func inOrder(records []api.Record) []api.Record {
	records = slices.DeleteFunc(slices.Clone(records), func(r api.Record) bool { return r.Epoch == 0 })
	order := func(a, b api.Record) int { return cmp.Or(cmp.Compare(a.Epoch, b.Epoch), cmp.Compare(a.Seq, b.Seq)) }
	slices.SortStableFunc(records, order)
	return slices.CompactFunc(records, func(a, b api.Record) bool { return order(a, b) == 0 })
}

// markGaps counts as dropped the records that a file has lost.
func markGaps(records []api.Record) []api.Record {
	for i := 1; i < len(records); i++ {
		before := 0
		if records[i].Epoch == records[i-1].Epoch {
			before = records[i-1].Seq
		}
		records[i].Dropped = max(records[i].Dropped, records[i].Seq-before-1)
	}
	return records
}

// byBeginning moves each call to where it began. A call is recorded at its end, which can be after that of a command that waited for it.
func byBeginning(records []api.Record) []api.Record {
	for i, r := range records {
		if r.Call == nil || r.Call.BeganAt.IsZero() || r.Kind == api.KindRead || r.Dropped > 0 {
			continue
		}
		r.At = r.Call.BeganAt
		for ; i > 1 && records[i-1].Epoch == r.Epoch && records[i-1].Start == nil && records[i-1].At.After(r.At); i-- {
			records[i] = records[i-1]
		}
		records[i] = r
	}
	return records
}

func (p *planner) add(op Op, r api.Record, what string) *Action {
	p.Actions = append(p.Actions, Action{Op: op, Record: r, Step: p.step, What: what, Gap: max(r.At.Sub(p.last.At), 0), Graded: p.graded})
	p.last = r
	return &p.Actions[len(p.Actions)-1]
}

func (p *planner) stop(r api.Record, format string, args ...any) {
	p.add(OpStop, r, "").Cause = fmt.Sprintf(format, args...)
}

// count makes the latest action a step.
func (p *planner) count(step int) {
	latest := &p.Actions[len(p.Actions)-1]
	latest.Step, latest.Counted = step, true
	p.step, p.after[step] = max(p.step, step), len(p.Actions)
}

func (p *planner) take(r api.Record) {
	if r.Dropped > 0 {
		p.stop(r, "%d of its records were dropped", r.Dropped)
	}
	switch {
	case r.Kind == api.KindStart && r.Start != nil:
		p.resume(r)
	case r.Kind == api.KindCommand && r.Command != nil:
		if _, repeated := p.running[r.ID]; !repeated {
			p.running[r.ID] = Title(r)
			p.add(OpLaunch, r, Title(r))
		}
	case r.Kind == api.KindResult && (r.Result != nil || r.Error != nil):
		p.result(r)
	case r.Kind == api.KindProcess && r.Process != nil:
		p.processes[r.ID] = Title(r)
		p.add(OpProcess, r, Title(r))
	case r.Kind == api.KindOutput && r.Result != nil && r.Call != nil:
		p.add(OpOutput, r, cmp.Or(p.processes[r.ID], "process "+r.ID))
	case (r.Kind == api.KindWrite || r.Kind == api.KindRead || r.Kind == api.KindCall) && r.Call != nil:
		p.call(r)
	case r.Kind == api.KindSnapshot, r.Kind == api.KindFork:
		p.add(OpSnapshot, r, "snapshot")
	case r.Kind == api.KindReset:
		clear(p.running)
		p.graded = p.graded && r.Snapshot != "" // which may be from after the grade
		p.add(OpReset, r, "reset")
		p.count(p.step + 1)
	case r.Kind == api.KindEgress && r.Egress != nil:
		p.add(OpEgress, r, "egress")
	case r.Kind == api.KindState && r.State != nil:
		p.enter(r)
	case r.Kind == api.KindGrade:
		p.grade(r)
	case r.Kind != api.KindConnection:
		p.stop(r, "it has a record of the kind %.40q that this program cannot repeat", r.Kind)
	}
}

func (p *planner) result(r api.Record) {
	what, running := p.running[r.ID]
	switch e := r.Error; {
	case !running:
		if r.Result != nil { // it ended as a reset came
			p.step = max(p.step, r.Result.Step)
		}
		return
	case e == nil:
		p.add(OpResult, r, what)
		p.count(r.Result.Step)
	case e.Code == api.CodeLeaseEnded, e.Code == api.CodeConflict && e.Fault == "":
		return // a release, a reset or a pause cut in; after a pause the real result is yet to come
	case e.Fault == api.FaultPlatform:
		p.stop(r, "the recorded episode met a fault of the platform: %s", e.Message)
	case e.Code != api.CodeSandboxFailed: // that has an OpBreak
		refused := p.add(OpResult, r, what)
		refused.Step, refused.Counted = p.step+1, true
	}
	delete(p.running, r.ID)
}

func (p *planner) grade(r api.Record) {
	p.Grades++
	if r.ID != inPlace {
		return
	}
	p.graded = true
	// A grade is recorded at its end, so a sandbox that broke just before may have broken under the verifier.
	if last := len(p.Actions) - 1; last >= 0 && p.Actions[last].Op == OpBreak && !p.Actions[last].Counted {
		p.Actions[last].Graded = true
	}
}

// resource returns the first segment of a call's route, such as "files".
func resource(call *api.Call) string {
	path, _, _ := strings.Cut(strings.TrimPrefix(call.Route, "/"), "?")
	first, _, _ := strings.Cut(path, "/")
	return first
}

// call plans a recorded request. A trajectory may come from a file, so it gets to call only routes that nodes record.
func (p *planner) call(r api.Record) {
	switch route, _ := routes.MatchLease(r.Call.Method, r.Call.Route); {
	case route == nil || route.Record == "":
		p.stop(r, "this program cannot repeat the call %s", Title(r))
	case route.Record == routes.RecordOpaque:
		p.stop(r, "what was sent to a port is not recorded (%s)", Title(r))
	case r.Call.Omitted && r.Kind != api.KindRead:
		p.stop(r, "an upload of %d bytes was too large to be recorded (%s)", r.Call.Bytes, Title(r))
	case r.Error != nil && r.Error.Fault == api.FaultPlatform:
		p.stop(r, "the recorded episode met a fault of the platform: %s", r.Error.Message)
	case r.Error != nil && (r.Error.Code == api.CodeLeaseEnded || r.Error.Code == api.CodeConflict && r.Error.Fault == "" && p.paused):
		// It never reached the sandbox.
	case r.Kind == api.KindCall:
		p.add(OpCall, r, Title(r))
	default:
		p.add(OpCall, r, string(r.Kind)+" "+Title(r))
	}
}

func (p *planner) enter(r api.Record) {
	switch s := r.State; {
	case s.State == api.StatePaused:
		p.paused = true
	case s.State == api.StateFailed && api.Lease{Fault: s.Fault, Disturbed: s.Disturbed}.Verdict() == api.VerdictGuest:
		broke := p.add(OpBreak, r, "the sandbox broke")
		for _, a := range slices.Backward(p.Actions) {
			if _, running := p.running[a.ID]; running && a.Op == OpLaunch {
				broke.What, broke.Step, broke.Counted = a.What, p.step+1, true
				break
			}
		}
	case s.State == api.StateFailed:
		p.stop(r, "the recorded episode met a fault of the platform (%s)", cmp.Or(strings.Join(s.Disturbed, ", "), string(s.Reason)))
	}
}

// resume begins a later placement. A pause or a move is left out, since the guest went on where it was. So is what a rollback undid.
func (p *planner) resume(r api.Record) {
	step := r.Start.Step
	kept, known := p.after[step]
	switch {
	case p.paused && step == p.step:
	case !known || step > p.step:
		p.stop(r, "its records up to step %d were lost with a node", step)
	default:
		lost := p.Actions[kept:]
		if next := slices.IndexFunc(lost, func(a Action) bool { return a.Counted }); next >= 0 {
			lost = lost[:next]
		}
		unsure := slices.ContainsFunc(lost, Action.changes)
		p.Actions, p.step = p.Actions[:kept], step
		clear(p.running)
		if unsure {
			p.stop(r, "it was rolled back to step %d, and no record says which of the calls after that step its checkpoint had", step)
		}
	}
	maps.DeleteFunc(p.after, func(later, _ int) bool { return later > step })
	p.last, r.Egress = r, &r.Start.Egress
	p.add(OpEgress, r, "egress")
	p.step, p.paused, p.after[step] = step, false, len(p.Actions)
}
