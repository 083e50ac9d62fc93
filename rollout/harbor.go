package rollout

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// buildLogBytes is how much of the end of a failed build's log goes into the result.
const buildLogBytes = 2000

const logsDir = "/logs"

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

// templateOnce is the template of the Harbor tasks that have one environment.
type templateOnce struct {
	mu       sync.Mutex
	template api.Template
	// refusal is why it can never be built. A fault of the platform is not kept.
	refusal error
}

// template builds a Harbor task's template unless the cluster has it. Other episodes wait for the first.
func (r *run) template(ctx context.Context, task *Task) (api.Template, error) {
	entry, _ := r.templates.LoadOrStore(task.harbor.TemplateName(), &templateOnce{})
	once := entry.(*templateOnce)
	once.mu.Lock()
	defer once.mu.Unlock()
	if once.template.Digest != "" || once.refusal != nil {
		return once.template, once.refusal
	}
	log := &buildLog{began: func() { r.notice("%s: building the template %s", task.ID, task.harbor.TemplateName()) }}
	template, err := task.harbor.Template(ctx, r.Client, log)
	if err == nil {
		once.template = template
		return template, nil
	}
	err = fmt.Errorf("building the environment: %w", err)
	if len(log.tail) > 0 {
		err = fmt.Errorf("%w\n%s", err, strings.TrimSpace(strings.ToValidUTF8(string(log.tail), "")))
	}
	if refused(err) {
		once.refusal = err
	}
	return api.Template{}, err
}

// buildLog keeps the end of a log.
type buildLog struct {
	began func()
	tail  []byte
}

func (l *buildLog) Write(p []byte) (int, error) {
	if l.tail == nil {
		l.began()
	}
	l.tail = append(l.tail, p...)
	l.tail = l.tail[max(len(l.tail)-buildLogBytes, 0):]
	return len(p), nil
}

// resolveNetworks turns a Harbor task's networks into lists. The lease must still have its pool's list,
// since that is the only way to learn it. The episode goes on with a copy of the task.
func (e *episode) resolveNetworks(bestEffort bool) error {
	task := *e.task
	before, beforeErr := task.harbor.Network.Within(e.egress)
	agent, agentErr := task.harbor.Agent.Network.Within(e.egress)
	verifier, verifierErr := task.harbor.Verifier.Network.Within(e.egress)
	if err := cmp.Or(beforeErr, agentErr, verifierErr); err != nil && bestEffort {
		task.shortfall = strings.TrimPrefix(task.shortfall+"; "+err.Error(), "; ")
	} else if err != nil {
		// Tests that cannot fetch what they need would score 0, whatever the steps did.
		return api.Errorf(api.CodeForbidden, "%v: use a pool that has it, or run the task with less by --best-effort", err)
	}
	task.Egress, task.VerifyEgress = &agent, &verifier
	e.task, e.egress = &task, before
	return nil
}

// startHarbor makes the sandbox what Harbor's container is when its agent starts.
func (e *episode) startHarbor(ctx context.Context) error {
	t := e.task
	// Harbor mounts these directories, and any user may write them.
	if err := e.writeDirs(ctx, logsDir, rootUser, 0o777, "agent", "artifacts", "verifier"); err != nil {
		return fmt.Errorf("making %s: %w", logsDir, err)
	}
	if err := e.probe(ctx, t.Cwd, rootUser); err != nil {
		return fmt.Errorf("a Harbor task's image needs bash: %w", err)
	}
	if entrypoint := e.image.Entrypoint; len(entrypoint) > 0 {
		// Harbor replaces the image's CMD with this, and keeps its ENTRYPOINT.
		argv := slices.Concat(entrypoint, []string{"sh", "-c", "sleep infinity"})
		if _, err := e.client.StartProcess(ctx, e.lease, api.ProcessRequest{Program: api.Program{Argv: argv}}); err != nil {
			return fmt.Errorf("starting the image's ENTRYPOINT: %w", err)
		}
	}
	if t.harbor.Files != nil {
		if err := e.upload(ctx, *t.harbor.Files, cmp.Or(t.Cwd, e.image.WorkDir, "/")); err != nil {
			return err
		}
	}
	if t.harbor.Healthcheck != nil {
		if err := e.awaitHealth(ctx, *t.harbor.Healthcheck); err != nil {
			return err
		}
	}
	if t.solution != nil {
		if err := e.upload(ctx, *t.solution, harbor.SolutionDir); err != nil {
			return err
		}
	}
	return e.setEgress(ctx, *t.Egress)
}

// upload leaves what else is in dir, as Harbor does, since an image may keep the tests' data there.
func (e *episode) upload(ctx context.Context, tree harbor.Tree, dir string) error {
	err := e.watch(ctx, func(ctx context.Context) error {
		archive, err := tree.Open()
		if err != nil {
			return err
		}
		defer archive.Close()
		return e.client.WriteArchive(ctx, e.lease, dir, archive, api.WriteOptions{User: rootUser})
	})
	if err != nil {
		return fmt.Errorf("writing the task's files to %s: %w", dir, err)
	}
	return nil
}

// awaitHealth counts no failure during the start period, as in Docker.
func (e *episode) awaitHealth(ctx context.Context, check harbor.Healthcheck) error {
	req := api.ExecRequest{
		Program:        api.Program{Command: check.Command, Cwd: e.task.Cwd, MergeStderr: true},
		TimeoutSeconds: api.Seconds(check.Timeout),
	}
	for began, failures := time.Now(), 0; ; {
		starting := time.Since(began) < check.StartPeriod
		result, err := e.client.Exec(ctx, e.lease, req)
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
