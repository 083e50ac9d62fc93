package rollout

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// stage is a list of steps and the grade after them. A task has one, unless it is a Harbor task with [[steps]].
// Each of those is a stage, since here a step is one command.
type stage struct {
	steps []string
	// exec is the request for each step, less its command.
	exec    api.ExecRequest
	request api.GradeRequest

	// The rest is for a Harbor task.
	harbor *harbor.Step
	// solution is set if the steps are the oracle's.
	solution *harbor.Tree
	// egress is the network of the steps, and verifierEgress that in which a separate verifier's sandbox starts.
	egress, verifierEgress api.Egress
	// reference is how the oracle did. It is zero if there is none.
	reference Grade
	// gradedInPlace says that its tests have entered the sandbox.
	gradedInPlace bool
}

func (s *stage) stepRequest(step string) api.ExecRequest {
	req := s.exec
	req.Command = step
	return req
}

func (s *stage) separate() bool { return s.harbor != nil && s.harbor.Separate != nil }

// stages reads a Harbor task's tests, so its error is the task's fault.
func (t *Task) stages() ([]stage, error) {
	if t.harbor == nil {
		return []stage{t.plainStage()}, nil
	}
	var stages []stage
	// given has the files that the agent's sandbox has been given so far.
	given := map[string]string{}
	if err := t.addTexts(given, t.harbor.Files); err != nil {
		return nil, err
	}
	for name, text := range t.Files {
		given[t.resolve(name)] = text
	}
	for i := range t.harbor.Steps {
		s := t.harborStage(i)
		if err := t.addTexts(given, s.harbor.Workdir); err != nil {
			return nil, err
		}
		s.request.Files = maps.Clone(given)
		if err := s.readVerifier(); err != nil {
			return nil, err
		}
		stages = append(stages, s)
	}
	return stages, nil
}

// gradeRequests returns the request for each stage's grade.
func (t *Task) gradeRequests() ([]api.GradeRequest, error) {
	stages, err := t.stages()
	var requests []api.GradeRequest
	for _, s := range stages {
		requests = append(requests, s.request)
	}
	return requests, err
}

func (t *Task) plainStage() stage {
	exec := api.ExecRequest{Program: api.Program{Cwd: t.Cwd, User: t.User}, TimeoutSeconds: t.TimeoutSeconds}
	return stage{steps: t.Steps, exec: exec, request: t.gradeRequest()}
}

// harborStage fills in from the task's directory what its line leaves out.
func (t *Task) harborStage(i int) stage {
	s, step, grading := t.plainStage(), &t.harbor.Steps[i], t.harbor.Grading
	s.harbor = step
	req := &s.request
	if t.harbor.MultiStep() { // otherwise fromHarbor has put these into the task
		s.exec.User = cmp.Or(t.User, step.Agent.User)
		s.exec.TimeoutSeconds = cmp.Or(t.TimeoutSeconds, timeLimit(step.Agent.Timeout))
		req.VerifyUser = cmp.Or(t.VerifyUser, step.Verifier.User)
		req.VerifyTimeoutSeconds = cmp.Or(t.VerifyTimeoutSeconds, timeLimit(step.Verifier.Timeout))
	}
	if own, named := t.HarborSteps[step.Name]; named {
		s.steps = own
	}
	req.VerifyEnv = maps.Clone(step.Verifier.Env)
	maps.Copy(req.VerifyEnv, t.VerifyEnv)
	req.RewardKey, req.MayChange = cmp.Or(t.RewardKey, grading.RewardKey), slices.Concat(grading.MayChange, t.MayChange)
	if req.RewardRange == nil {
		req.RewardRange = grading.RewardRange
	}
	// Such a script usually exits 0 whether its tests pass or not.
	req.RequireRewardFile = t.Run == ""
	if t.solutions != nil {
		s.solution, s.exec.Env = &t.solutions[i], t.harbor.SolutionEnv
		s.exec.TimeoutSeconds = cmp.Or(s.exec.TimeoutSeconds, api.Seconds(api.MaxTimeout))
	}
	if t.trusted() {
		req.MayChange = []string{"/"}
	}
	return s
}

// timeLimit returns nil for a limit that is not set.
func timeLimit(d time.Duration) *float64 {
	if d == 0 {
		return nil
	}
	return api.Seconds(d)
}

// addTexts adds the small text files of a tree, if there is one, that goes into the working directory.
func (t *Task) addTexts(files map[string]string, tree *harbor.Tree) error {
	if tree == nil {
		return nil
	}
	texts, err := tree.Texts()
	for name, text := range texts {
		files[t.resolve(name)] = text
	}
	return err
}

// readVerifier adds the hidden tests to the request, and fits it to a separate verifier's sandbox.
func (s *stage) readVerifier() (err error) {
	if tests := s.harbor.Tests; tests != nil {
		archive, err := tests.Archive()
		if err != nil {
			return err
		}
		s.request.VerifyArchives = []api.Archive{{Path: harbor.TestsDir, TarGz: archive}}
	}
	if own := s.harbor.Separate; own != nil {
		s.request.Cwd, s.request.Files, s.request.KeepProcesses = own.WorkDir, nil, true
		if own.Files != nil {
			s.request.Files, err = own.Files.Texts()
		}
	}
	return err
}

// resolveNetworks turns a Harbor task's networks into lists. The lease must still have its pool's list,
// since that is the only way to learn it.
func (e *episode) resolveNetworks(bestEffort bool) error {
	ceiling := e.egress
	var lack error
	within := func(network harbor.Network) api.Egress {
		egress, err := network.Within(ceiling)
		lack = cmp.Or(lack, err)
		return egress
	}
	e.egress = within(e.task.harbor.Network)
	for i := range e.stages {
		s := &e.stages[i]
		s.egress, s.request.VerifyEgress = within(s.harbor.Agent.Network), new(within(s.harbor.Verifier.Network))
		if s.separate() {
			s.verifierEgress = within(s.harbor.Separate.Network)
		}
	}
	if lack != nil && bestEffort {
		e.shortfall = strings.TrimPrefix(e.shortfall+"; "+lack.Error(), "; ")
	} else if lack != nil {
		// Tests that cannot fetch what they need would score 0, whatever the steps did.
		return api.Errorf(api.CodeForbidden, "%v: use a pool that has it, or run the task with less by --best-effort", lack)
	}
	return nil
}

// checkStages refuses what a line asks of stages that its task cannot give.
func (t *Task) checkStages() error {
	var names []string
	if t.harbor != nil {
		for _, step := range t.harbor.Steps {
			names = append(names, step.Name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(t.HarborSteps)) {
		if name == "" || !slices.Contains(names, name) {
			return fmt.Errorf(`field "harbor_steps": the task has no [[steps]] with the name %.100q`, name)
		}
	}
	return nil
}
