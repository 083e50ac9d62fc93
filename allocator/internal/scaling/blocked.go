package scaling

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	nomad "github.com/hashicorp/nomad/api"
)

const alreadyRuledOut = "computed class ineligible"

// unplaced gives Nomad's reason for not placing a group's allocations, or nothing if it has not given up.
func unplaced(evals []*nomad.Evaluation, group string) string {
	if !slices.ContainsFunc(evals, func(e *nomad.Evaluation) bool { return e.Status == nomad.EvalStatusBlocked }) {
		return ""
	}
	var last *nomad.Evaluation
	for _, e := range evals {
		if e.FailedTGAllocs[group] != nil && (last == nil || e.ModifyIndex > last.ModifyIndex) {
			last = e
		}
	}
	if last == nil {
		return ""
	}
	metric := last.FailedTGAllocs[group]
	var reasons []string
	add := func(format string, counts map[string]int) {
		for _, key := range slices.Sorted(maps.Keys(counts)) {
			nodes := fmt.Sprint(counts[key], " nodes")
			if counts[key] == 1 {
				nodes = "1 node"
			}
			reasons = append(reasons, fmt.Sprintf(format, key, nodes))
		}
	}
	add("%s exhausted on %s", metric.DimensionExhausted)
	// Nomad names a constraint only for the first node of a kind, and in a later evaluation for none.
	constraints := maps.Clone(metric.ConstraintFiltered)
	delete(constraints, alreadyRuledOut)
	add("the constraint %q rules out %s", constraints)
	if n := metric.ConstraintFiltered[alreadyRuledOut]; n > 0 {
		add("%s rule out %s", map[string]int{"the job's constraints": n})
	}
	for _, quota := range metric.QuotaExhausted {
		reasons = append(reasons, "a quota is used up: "+quota)
	}
	if len(reasons) == 0 {
		reasons = []string{"no node is ready and eligible in the job's datacenters and node pool"}
	}
	return strings.Join(reasons, "; ")
}

// failure says why the last of a group's allocations that failed, and is not replaced, did so.
func failure(stubs []*nomad.AllocationListStub, group string) (why string) {
	var latest int64
	for _, stub := range stubs {
		if stub.TaskGroup != group || stub.ClientStatus != nomad.AllocClientStatusFailed ||
			stub.DesiredStatus != nomad.AllocDesiredStatusRun || stub.NextAllocation != "" {
			continue
		}
		for _, task := range stub.TaskStates {
			for _, event := range task.Events {
				telling := event.Type == nomad.TaskDriverFailure || event.FailsTask && event.Type != nomad.TaskNotRestarting
				if telling && event.Time > latest {
					latest, why = event.Time, fmt.Sprintf("a slot on %s failed: %s", stub.NodeName, event.DisplayMessage)
				}
			}
		}
	}
	return why
}
