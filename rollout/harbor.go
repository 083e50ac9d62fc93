package rollout

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

const (
	// tailBytes is how much of the end of a failed build's or command's output goes into the result.
	tailBytes = 2000
	// setupLimit is for a stage's setup script, to which Harbor gives no time limit.
	setupLimit = time.Hour
	logsDir    = "/logs"
)

// place gives each Harbor task the smallest pool that has its resources, or else an Err.
func (r *run) place(jobs []job, pools map[string]api.Pool) {
	for _, job := range jobs {
		task := job.task
		if task.harbor == nil || task.Err != nil || task.placed != "" {
			continue
		}
		names := r.Pools
		if task.Pool != "" || len(names) == 0 {
			names = []string{r.poolOf(task)}
		}
		var offered []api.Pool
		for _, name := range names {
			offered = append(offered, cmp.Or(pools[name], api.Pool{Name: name}))
		}
		var err error
		if task.placed, err = task.harbor.Needs.Fit(offered); err != nil && r.BestEffort {
			task.shortfall = err.Error()
		} else if err != nil {
			task.Err = task.locate(fmt.Errorf("%w: name a larger pool in --pools, or run it with less by --best-effort", err))
		}
	}
}

// harborTemplate is the template of the Harbor tasks that have one environment.
type harborTemplate struct {
	// neverHandsOver says that its ENTRYPOINT keeps running by itself, so that only a first episode waits for it.
	neverHandsOver atomic.Bool

	// turn guards the rest until the template is built. After that it does not change.
	turn *semaphore.Weighted
	api.Template
	// refusal is why it can never be built. A fault of the platform is not kept.
	refusal error
}

// template builds the template of one of a task's environments unless the cluster has it. Other episodes wait for the first.
func (r *run) template(ctx context.Context, task *Task, environment *harbor.Environment) (*harborTemplate, error) {
	entry, _ := r.templates.LoadOrStore(environment.TemplateName(), &harborTemplate{turn: semaphore.NewWeighted(1)})
	once := entry.(*harborTemplate)
	if err := once.turn.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer once.turn.Release(1)
	if once.Digest != "" || once.refusal != nil {
		return once, once.refusal
	}
	log := &logTail{began: func() { r.notice("%s: building the template %s", task.ID, environment.TemplateName()) }}
	template, err := environment.Template(ctx, r.Client, log)
	if err == nil {
		once.Template = template
		return once, nil
	}
	err = fmt.Errorf("building the environment: %w", err)
	if len(log.tail) > 0 {
		err = fmt.Errorf("%w\n%s", err, log)
	}
	if refused(err) {
		once.refusal = err
	}
	return nil, err
}

// logTail keeps the end of a log.
type logTail struct {
	// began, if set, is called at the first write.
	began func()
	tail  []byte
}

func (l *logTail) Write(p []byte) (int, error) {
	if l.tail == nil && l.began != nil {
		l.began()
	}
	l.tail = append(l.tail, p...)
	l.tail = l.tail[max(len(l.tail)-tailBytes, 0):]
	return len(p), nil
}

func (l *logTail) String() string { return strings.TrimSpace(strings.ToValidUTF8(string(l.tail), "")) }

// startHarbor makes the sandbox what Harbor's container is once it has started.
func (s sandbox) startHarbor(ctx context.Context, environment *harbor.Environment, template *harborTemplate, cwd string, egress api.Egress) (entrypoint, error) {
	if err := s.setEgress(ctx, egress); err != nil {
		return entrypoint{}, err
	}
	// Harbor mounts these directories, and any user may write them.
	if err := s.writeDirs(ctx, logsDir, rootUser, 0o777, "agent", "artifacts", "verifier"); err != nil {
		return entrypoint{}, fmt.Errorf("making %s: %w", logsDir, err)
	}
	if err := s.probe(ctx, cwd, rootUser); err != nil {
		return entrypoint{}, fmt.Errorf("a Harbor task's image needs bash: %w", err)
	}
	process, err := s.startEntrypoint(ctx, template)
	if err == nil {
		err = s.upload(ctx, environment.Files, template.workDir(cwd))
	}
	if err == nil {
		err = s.awaitHealth(ctx, environment.Healthcheck, cwd, "")
	}
	if err == nil {
		err = process.check(ctx)
	}
	return process, err
}

func (t *harborTemplate) workDir(cwd string) string { return cmp.Or(cwd, t.Config.WorkDir, "/") }

// beginHarborStage makes the sandbox what Harbor's container is when its agent starts on stage i.
func (e *episode) beginHarborStage(ctx context.Context, i int) error {
	s := &e.stages[i]
	if i > 0 {
		if err := e.clearStage(ctx, &e.stages[i-1]); err != nil {
			return err
		}
	}
	if err := e.upload(ctx, s.harbor.Workdir, e.template.workDir(s.exec.Cwd)); err != nil {
		return err
	}
	if s.harbor.HasSetup {
		if err := e.runSetup(ctx, s); err != nil {
			return err
		}
	}
	if err := e.awaitHealth(ctx, s.harbor.Healthcheck, s.exec.Cwd, s.exec.User); err != nil {
		return err
	}
	if err := e.upload(ctx, s.solution, harbor.SolutionDir); err != nil {
		return err
	}
	return e.setEgress(ctx, s.egress)
}

// clearStage takes away the network and the logs of the stage before, and its tests if they entered the sandbox.
func (e *episode) clearStage(ctx context.Context, before *stage) error {
	if err := e.setEgress(ctx, e.egress); err != nil {
		return err
	}
	stale := []string{logsDir + "/agent", api.VerifierDir}
	if before.gradedInPlace {
		stale = append(stale, harbor.TestsDir)
		for name := range e.task.VerifyFiles {
			stale = append(stale, e.task.resolve(name))
		}
	}
	for _, name := range stale {
		if err := e.remove(ctx, name); err != nil {
			return err
		}
	}
	return e.writeDirs(ctx, logsDir, rootUser, 0o777, "agent", "verifier")
}

func (e *episode) runSetup(ctx context.Context, s *stage) error {
	program := api.Program{Command: "bash ./" + harbor.SetupScript, Cwd: s.exec.Cwd, User: s.exec.User, MergeStderr: true}
	result, err := e.client.Exec(ctx, e.lease, api.ExecRequest{Program: program, TimeoutSeconds: api.Seconds(setupLimit)})
	if err != nil || result.ExitCode != nil && *result.ExitCode == 0 {
		return err
	}
	output := &logTail{}
	_, _ = output.Write([]byte(result.Stdout)) // into memory
	return api.Errorf(api.CodeInvalid, "%s failed: %s", harbor.SetupScript, output)
}

// runHooks runs a stage's [[verifier.collect]] commands. As in Harbor, how they end does not matter.
func (e *episode) runHooks(ctx context.Context, s *stage) error {
	for _, hook := range s.harbor.Collect {
		program := api.Program{Command: hook.Command, Cwd: s.exec.Cwd, User: hook.User}
		if _, err := e.client.Exec(ctx, e.lease, api.ExecRequest{Program: program, TimeoutSeconds: api.Seconds(hook.Timeout)}); err != nil {
			return fmt.Errorf("verifier.collect: %w", err)
		}
	}
	return nil
}

// upload writes a tree, if there is one. It leaves what else is in dir, as Harbor does.
func (s sandbox) upload(ctx context.Context, tree *harbor.Tree, dir string) error {
	if tree == nil {
		return nil
	}
	err := s.watchFor(ctx, transferLimit, func(ctx context.Context) error {
		archive, err := tree.Open()
		if err != nil {
			return err
		}
		defer archive.Close()
		return s.client.WriteArchive(ctx, s.lease, dir, archive, api.WriteOptions{User: rootUser})
	})
	if err != nil {
		return fmt.Errorf("writing the task's files to %s: %w", dir, err)
	}
	return nil
}

// awaitHealth runs a check, if there is one. It counts no failure during the start period, as in Docker.
func (s sandbox) awaitHealth(ctx context.Context, check *harbor.Healthcheck, cwd, user string) error {
	if check == nil {
		return nil
	}
	req := api.ExecRequest{
		Program:        api.Program{Command: check.Command, Cwd: cwd, User: user, MergeStderr: true},
		TimeoutSeconds: api.Seconds(check.Timeout),
	}
	for began, failures := time.Now(), 0; ; {
		starting := time.Since(began) < check.StartPeriod
		result, err := s.client.Exec(ctx, s.lease, req)
		if err != nil || result.ExitCode != nil && *result.ExitCode == 0 {
			return err
		}
		wait := check.StartInterval
		if !starting {
			failures, wait = failures+1, check.Interval
		}
		if !starting && failures >= check.Retries {
			return api.Errorf(api.CodeInvalid, "the task's healthcheck failed %d times, last with the output %.500q", failures, result.Stdout)
		}
		if err := clock.Sleep(ctx, min(wait, leaseTTL/2)); err != nil {
			return err
		}
	}
}
