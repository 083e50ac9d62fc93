package rollout

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// oracle returns a copy of a Harbor task whose steps are its solution, or says why it has none.
func (t *Task) oracle() (*Task, error) {
	if t.harbor == nil {
		return nil, errors.New("only a Harbor task has a solution")
	}
	solution, err := t.harbor.Solution()
	if err != nil {
		return nil, fmt.Errorf("the oracle has nothing to run: %w", err)
	}
	oracle := t.withSteps([]string{harbor.SolutionScript})
	oracle.solution = &solution
	oracle.TimeoutSeconds = api.Seconds(cmp.Or(t.harbor.Agent.Timeout, api.MaxTimeout))
	return oracle, nil
}

// withSteps returns a copy of the task in which a policy has written steps.
func (t *Task) withSteps(steps []string) *Task {
	task := *t
	task.Steps, task.solution = steps, nil
	return &task
}
