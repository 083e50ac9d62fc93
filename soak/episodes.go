package soak

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/rollout"
)

const (
	retries = 3
	// batchWaves is the size of a batch, in multiples of the episodes that run at once.
	batchWaves = 5
	// nullPercent is how many episodes in a hundred may end without a reward.
	nullPercent = 2
)

// task returns a task and its right reward. Every step appends a word of its own to one file, so the
// reward changes if a step is lost or runs twice, or if the sandbox has had another episode in it.
func (r *run) task(id string, random *rand.Rand) (task object, reward float64) {
	word := fmt.Sprintf("%x", random.Uint64())
	step, intact := "echo "+word+" >>/log", `[ "$(</log)" = `+word+` ]`
	switch random.IntN(12) {
	case 0:
		step = fmt.Sprintf(`curl -fsS -H "Authorization: Bearer $API_TOKEN" https://%s/?echo=%s >>/log`, r.upstream.addr, word)
	case 1: // needs the node's disk
		step = "head -c 2M /dev/zero >/data && " + step
	case 2, 3: // is likely to be running when something dies
		step = "sleep 1 && " + step
	default:
	}
	verify := intact
	switch reward = 1; random.IntN(4) {
	case 0:
		verify, reward = "! "+intact, 0
	case 1:
		reward = float64(1+random.IntN(99)) / 100
		verify = fmt.Sprintf("%s && echo %v >/logs/verifier/reward.txt", intact, reward)
	default:
	}
	return object{"id": id, "steps": []string{step}, "verify": verify}, reward
}

// rollOut runs batches until more is done. A batch starts once all episodes of the last have, so that
// a few which wait for a lost node hold nothing up.
func (r *run) rollOut(ctx, more context.Context, random *rand.Rand) error {
	group, ctx := errgroup.WithContext(ctx)
	for n := 1; more.Err() == nil && ctx.Err() == nil; n++ {
		var lines bytes.Buffer
		rewards := map[string]float64{}
		for i := range batchWaves * r.Parallel {
			id := fmt.Sprintf("%d.%d", n, i)
			task, reward := r.task(id, random)
			rewards[id] = reward
			_ = json.NewEncoder(&lines).Encode(task) // into memory
		}
		ebbing := make(chan struct{})
		ebb := sync.OnceFunc(func() { close(ebbing) })
		group.Go(func() error {
			defer ebb()
			return r.batch(ctx, n, &lines, rewards, ebb)
		})
		<-ebbing
	}
	return group.Wait()
}

// batch keeps its results file only if a reward in it is wrong.
func (r *run) batch(ctx context.Context, n int, lines *bytes.Buffer, rewards map[string]float64, ebb func()) error {
	tasks, err := rollout.ReadTasks(lines)
	if err != nil {
		return err
	}
	out, right := filepath.Join(r.Dir, fmt.Sprintf("results-%d.jsonl", n)), true
	_, err = rollout.Run(ctx, rollout.Config{
		Client: r.client, Tasks: tasks, Out: out, Parallel: r.Parallel, Retries: retries,
		Observe: func(p rollout.Progress) {
			if p.Finished != nil {
				right = r.judge(*p.Finished, rewards[p.Finished.Name()]) && right
			}
			if p.Total-p.Done < r.Parallel {
				ebb()
			}
		},
	})
	if err == nil && right {
		err = os.Remove(out)
	}
	return err
}

// judge counts an episode, and says whether its result is one that it may have.
func (r *run) judge(o rollout.Outcome, reward float64) bool {
	null := o.Status == rollout.StatusPlatformFault && o.Reward == nil
	right := o.Status == rollout.StatusOK && *o.Reward == reward
	text, _ := json.Marshal(o)
	r.note(func(report *Report) {
		report.Episodes++
		report.Retries += o.Attempts - 1
		if null {
			report.Nulls++
		} else if !right {
			report.WrongRewards++
		}
	})
	if null {
		r.say("No reward: %s", text)
	} else if !right {
		r.fail("an episode whose reward is %v got %s", reward, text)
	}
	return null || right
}

func (r *run) episodes() (n int) {
	r.note(func(report *Report) { n = report.Episodes })
	return n
}

// checkNulls allows a short run as many as can be under way during one fault.
func (r *run) checkNulls() {
	if nulls, all := r.report.Nulls, r.report.Episodes; nulls > max(all*nullPercent/100, r.Parallel) {
		r.fail("%d of %d episodes have no reward", nulls, all)
	}
}
