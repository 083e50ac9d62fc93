package rollout

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-rl/paddock/api"
)

const (
	annotators = 8
	// annotationBacklog is how many annotations may wait for a slow store. Later ones are left out.
	annotationBacklog = 1 << 14
	// annotationGrace is the most that they hold up the end of a run.
	annotationGrace = 5 * time.Second
)

// annotate returns post, which adds a saved result to its lease's trajectory and never waits, and finish, which follows the last post.
func (r *run) annotate(ctx context.Context) (post func(Outcome), finish func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx)) // an interrupted run has results too
	backlog := make(chan *Outcome, annotationBacklog)
	var missed atomic.Int64
	var workers sync.WaitGroup
	for range annotators {
		workers.Go(func() {
			for o := range backlog {
				err := r.Client.Annotate(ctx, o.LeaseID, api.Annotation{Reward: o.Reward, Labels: map[string]string{"status": string(o.Status)}})
				if err != nil && api.CodeOf(err) != api.CodeUnsatisfiable { // which is a cluster without trajectories
					missed.Add(1)
				}
			}
		})
	}
	post = func(o Outcome) {
		if !r.Annotate || o.LeaseID == "" {
			return
		}
		select {
		case backlog <- &o:
		default:
			missed.Add(1)
		}
	}
	return post, func() {
		close(backlog)
		defer cancel()
		defer time.AfterFunc(annotationGrace, cancel).Stop()
		workers.Wait()
		if n := missed.Load(); n > 0 {
			r.notice("%d trajectories may lack their reward, as it could not be posted in time; the results are whole", n)
		}
	}
}
