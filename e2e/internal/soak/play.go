package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout"
)

const (
	// retries is the default of `paddock rollout`.
	retries = 3
	// taskLabel has the id of a lease's episode. A rollout sets it, and forks inherit it.
	taskLabel = "task"
)

// play is what became of an episode.
type play struct {
	*episode
	began  time.Time
	result rollout.Result
	// retried says why each attempt but the last was given up.
	retried []retry
}

type retry struct {
	at  time.Time
	why string
}

// playWhile plays one episode after another.
func (r *run) playWhile(ctx context.Context, wanted func() bool) error {
	for wanted() {
		e := r.materials.episode(int(r.started.Add(1)) - 1)
		if err := r.playOne(ctx, e); err != nil {
			return fmt.Errorf("episode %s: %w", e.id, err)
		}
	}
	return nil
}

func (r *run) playOne(ctx context.Context, e *episode) error {
	task, err := e.task()
	if err != nil {
		return err
	}
	client, err := r.newClient(pacer{next: r.recorder, steps: e.steps, paused: r.countPause})
	if err != nil {
		return err
	}
	if e.status == rollout.StatusSandboxBroken {
		r.journal.excuse(e.id, "its policy attacks its agent")
	}
	p := &play{episode: e, began: time.Now()}
	if e.detour != nil {
		err = p.throughClient(ctx, client, task)
	} else {
		err = p.throughRollout(ctx, client, task, filepath.Join(r.Dir, "result-"+e.id+".jsonl"))
	}
	if err != nil {
		return err
	}
	return r.judge(p)
}

func (r *run) newClient(transport http.RoundTripper) (*api.Client, error) {
	return api.NewClient(api.Config{Addr: r.cluster.Addr, Token: r.cluster.Token, HTTPClient: &http.Client{Transport: transport}})
}

func (r *run) countPause(pause time.Duration) {
	r.journal.note(func(report *Report) {
		report.Pauses++
		report.LongestPause = max(report.LongestPause, pause)
		if pause > time.Duration(r.WatchdogSeconds)*time.Second {
			report.PausesPastWatchdog++
		}
	})
}

// throughRollout gives the episode a run of its own, so that one which waits holds up no other.
func (p *play) throughRollout(ctx context.Context, client *api.Client, task rollout.Task, out string) error {
	_, err := rollout.Run(ctx, rollout.Config{
		Client: client, Tasks: []rollout.Task{task}, Out: out, Parallel: 1, Retries: retries,
		Observe: func(progress rollout.Progress) {
			if _, why, again := strings.Cut(progress.Notice, "starts again: "); again {
				p.retried = append(p.retried, retry{time.Now(), why})
			}
		},
	})
	if err != nil {
		return err
	}
	line, err := os.ReadFile(out)
	if err != nil {
		return err
	}
	return errors.Join(json.Unmarshal(line, &p.result), os.Remove(out))
}
