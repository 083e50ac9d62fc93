package harbor

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// SetupScript, in a step's Workdir, runs before the step's agent.
const SetupScript = "setup.sh"

// Step is one turn of the agent and the grade after it. A task without [[steps]] has one, with no name.
type Step struct {
	Name string
	// Workdir, if set, goes into the working directory first. HasSetup says that it has a SetupScript.
	Workdir     *Tree
	HasSetup    bool
	Healthcheck *Healthcheck

	Agent, Verifier Phase
	// Collect runs in the agent's sandbox before the grade.
	Collect []Hook
	// Tests go into TestsDir. They are nil if a separate verifier's image has them.
	Tests *Tree
	// Separate, if set, is where the verifier runs. Of the agent's work, it gets only Artifacts.
	Separate  *Environment
	Artifacts []Artifact

	// minReward has the least of each named reward with which the next step follows.
	minReward map[string]float64
	solution  Tree
}

// Hook is a command whose failure is ignored.
type Hook struct {
	Command, User string
	Timeout       time.Duration
}

// MultiStep reports whether the task has [[steps]].
func (t *Task) MultiStep() bool { return t.Steps[0].Name != "" }

// readSteps reads the steps' tables in root, and their directories.
func (t *Task) readSteps(root table, lookup LookupEnv) error {
	tables := root.tables("steps")
	if len(tables) == 0 {
		step, err := t.readStep(root, table{err: root.err}, lookup)
		t.Steps = []Step{step}
		return err
	}
	taken := map[string]bool{}
	for _, own := range tables {
		name := own.text("name")
		if name == "." || !filepath.IsLocal(name) || strings.ContainsAny(name, `/\`) || taken[strings.ToLower(name)] {
			own.mistype("name", "the name of a directory in steps/ that no other step has")
			return nil
		}
		taken[strings.ToLower(name)] = true
		for _, dir := range []string{filepath.Join(t.dir, "steps"), filepath.Join(t.dir, "steps", name)} {
			if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
				return fmt.Errorf("%s must be a directory, for the step %.100q", dir, name)
			}
		}
		step, err := t.readStep(root, own, lookup)
		if err != nil {
			return err
		}
		t.Steps = append(t.Steps, step)
	}
	return nil
}

// readStep fills in what the step's own table leaves out from the task's.
func (t *Task) readStep(root, own table, lookup LookupEnv) (Step, error) {
	step := Step{
		Name: own.text("name"), Agent: t.Agent, Verifier: t.Verifier, Healthcheck: healthcheck(own), minReward: minReward(own),
		Collect: append(hooks(root.table("verifier")), hooks(own.table("verifier"))...), solution: solutionIn(t.dir),
	}
	dir := t.dir
	if step.Name != "" {
		dir = filepath.Join(t.dir, "steps", step.Name)
		step.override(own, lookup)
		if err := step.readDir(dir); err != nil {
			return step, err
		}
	}
	if separate(own.table("verifier"), separate(root.table("verifier"), false)) {
		environment, hasTests, err := t.verifierEnvironment(root, own, dir, lookup)
		step.Separate, step.Artifacts = environment, artifacts(root, own)
		step.Verifier.Network = phaseNetwork(own.table("verifier"), phaseNetwork(root.table("verifier"), environment.Network))
		if hasTests || err != nil {
			return step, err
		}
	}
	err := step.findTests(dir, t.dir)
	return step, err
}

func (s *Step) override(own table, lookup LookupEnv) {
	agent, verifier := own.table("agent"), own.table("verifier")
	s.Agent = Phase{
		User: cmp.Or(agent.user(), s.Agent.User), Timeout: cmp.Or(limit(agent, 0), s.Agent.Timeout),
		Network: phaseNetwork(agent, s.Agent.Network),
	}
	env := maps.Clone(s.Verifier.Env)
	maps.Copy(env, variables(verifier.table("env"), lookup))
	s.Verifier = Phase{
		User: cmp.Or(verifier.user(), s.Verifier.User), Network: phaseNetwork(verifier, s.Verifier.Network), Env: env,
		Timeout: limit(verifier, verifierSeconds), // in Harbor, a step does not inherit the task's
	}
}

func (s *Step) readDir(dir string) error {
	if own := solutionIn(dir); exists(own.dir) {
		s.solution = own
	}
	workdir := Tree{dir: filepath.Join(dir, "workdir")}
	if exists(workdir.dir) {
		s.Workdir, s.HasSetup = &workdir, exists(filepath.Join(workdir.dir, SetupScript))
	}
	return workdir.checkDir()
}

// findTests lays the step's own tests over those that all steps share.
func (s *Step) findTests(dir, taskDir string) error {
	own, shared := testsIn(dir), testsIn(taskDir)
	if dir == taskDir || !exists(own.dir) {
		s.Tests = &shared
		return shared.checkScript()
	}
	s.Tests = &own
	if !exists(shared.dir) {
		return own.checkScript()
	}
	own.under = &shared
	if exists(filepath.Join(own.dir, own.script)) {
		return cmp.Or(own.checkScript(), shared.checkDir())
	}
	return cmp.Or(own.checkDir(), shared.checkScript())
}

func testsIn(dir string) Tree {
	return Tree{dir: filepath.Join(dir, "tests"), script: "test.sh", filtered: true}
}

func solutionIn(dir string) Tree {
	return Tree{dir: filepath.Join(dir, "solution"), script: "solve.sh", filtered: true}
}

// separate reports whether a [verifier] asks for a sandbox of its own.
func separate(verifier table, fallback bool) bool {
	switch mode := verifier.text("environment_mode"); {
	case mode == "":
		return fallback || verifier.has("environment")
	case mode == "separate":
		return true
	case mode != "shared":
		verifier.mistype("environment_mode", `"shared" or "separate"`)
	case verifier.has("environment"):
		verifier.fail("environment", `does not go with environment_mode = "shared"`)
	}
	return false
}

// verifierEnvironment returns the environment of a separate verifier. Its settings are the step's, or else the
// task's for verifiers, or else the agent's. Its image is looked for in the same order, and has the tests in it
// unless it is the agent's.
func (t *Task) verifierEnvironment(root, own table, stepDir string, lookup LookupEnv) (_ *Environment, hasTests bool, _ error) {
	settings := root.table("environment")
	for _, verifier := range []table{root.table("verifier"), own.table("verifier")} {
		if verifier.has("environment") {
			settings = verifier.table("environment")
		}
	}
	environment := configureEnvironment(settings, lookup)
	environment.Healthcheck = nil // Harbor runs none there
	for _, level := range []struct {
		config table
		dir    string
	}{{own, stepDir}, {root, t.dir}} {
		if level.config.values == nil {
			continue // the task has no [[steps]]
		}
		environment.dir = testsIn(level.dir).dir
		environment.image = level.config.table("verifier").table("environment").text("docker_image")
		if environment.image != "" || exists(environment.dockerfilePath()) || exists(environment.composePath()) {
			err := environment.read()
			environment.Files = nil
			return &environment, true, err
		}
	}
	environment.source, environment.Files = t.source, t.Files
	return &environment, false, nil
}

func hooks(verifier table) (hooks []Hook) {
	for _, hook := range verifier.tables("collect") {
		requireMainService(hook)
		hooks = append(hooks, Hook{Command: command(hook), User: hook.user(), Timeout: limit(hook, 60)})
	}
	return hooks
}

func requireMainService(t table) {
	if service := t.text("service"); service != "" && service != "main" {
		t.fail("service", "is %.40q, and Docker Compose tasks are not supported", service)
	}
}

func minReward(step table) map[string]float64 {
	if !step.has("min_reward") {
		return nil
	}
	if _, named := step.values["min_reward"].(map[string]any); !named {
		return map[string]float64{defaultReward: step.signed("min_reward")}
	}
	least, named := map[string]float64{}, step.table("min_reward")
	for _, key := range named.keys() {
		least[key] = named.signed(key)
	}
	return least
}
