package rollout

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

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
	if err := e.probe(ctx, rootUser); err != nil {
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
