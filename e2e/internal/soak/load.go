package soak

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/clock"
)

const (
	// sampleEvery is long, since a sample reads a file for each thread of each sandbox.
	sampleEvery = 3 * time.Second
	// gain is how much of the gap between the load and its target one sample closes.
	gain = 0.4
)

// Load is how many sandboxes wanted a CPU while the spinners were on.
type Load struct {
	Cores, Samples int
	// Runnable, Episodes and Spinners are sums over the samples.
	Runnable, Episodes, Spinners int
	// SpinnerCPU is what the spinners used in Time.
	SpinnerCPU, Time time.Duration
}

func (l Load) mean(sum int) float64 { return float64(sum) / float64(max(l.Samples, 1)) }

// PerCore is the mean number of runnable sandboxes for each core.
func (l Load) PerCore() float64 { return l.mean(l.Runnable) / float64(max(l.Cores, 1)) }

func (l Load) String() string {
	return fmt.Sprintf("%.1f runnable sandboxes for each of %d cores over %s, from %.0f episodes and %.1f spinners; those took %.0f%% of the CPU",
		l.PerCore(), l.Cores, l.Time.Round(time.Second), l.mean(l.Episodes), l.mean(l.Spinners),
		100*l.SpinnerCPU.Seconds()/max(l.Time.Seconds()*float64(l.Cores), 1))
}

// targetLoad is how many sandboxes should be runnable, and so the most spinners that are needed.
func (c Config) targetLoad() int { return c.Oversubscription * runtime.NumCPU() }

// level is how many of a row of workers may work. The others look now and then whether they may again.
type level struct{ atomic.Int64 }

func (l *level) set(n float64) { l.Store(int64(n + 0.5)) }

// await reports whether the ith worker may go on, which it may not once ctx is done.
func (l *level) await(ctx context.Context, i int) bool {
	for int64(i) >= l.Load() && ctx.Err() == nil {
		_ = clock.Sleep(ctx, sampleEvery/4)
	}
	return ctx.Err() == nil
}

// oversubscribe plays episodes until more is done, and keeps the load at its target. As many run at once
// as make that load themselves, and spinners make up what they lack: a full set of spinners beside them
// would take most of the machine from the run.
func (r *run) oversubscribe(ctx, more context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	more, stop := context.WithCancel(more)
	defer stop()
	defer context.AfterFunc(ctx, stop)()
	spinning, stopSpinning := context.WithTimeout(more, cmp.Or(r.SpinFor, math.MaxInt64))
	defer stopSpinning()

	var players, spinners level
	for i := range r.Parallel {
		group.Go(func() error { return r.playWhile(ctx, func() bool { return players.await(more, i) }) })
	}
	for i := range r.targetLoad() {
		group.Go(func() error { return r.spinWhile(ctx, func() bool { return spinners.await(spinning, i) }) })
	}
	if r.targetLoad() == 0 {
		players.set(float64(r.Parallel))
	} else {
		r.steer(spinning, &players, &spinners)
	}
	return group.Wait()
}

// steer moves both levels towards the target until ctx is done. One spinner always stays.
func (r *run) steer(ctx context.Context, players, spinners *level) {
	began, target, most := time.Now(), float64(r.targetLoad()), float64(r.Parallel)
	playing, spinning := min(2*target, most), target
	for {
		players.set(playing)
		spinners.set(spinning)
		if clock.Sleep(ctx, sampleEvery) != nil {
			return
		}
		runnable := r.countRunnable()
		r.journal.note(func(report *Report) {
			load := &report.Load
			load.Cores, load.Time = runtime.NumCPU(), time.Since(began)
			load.Samples++
			load.Runnable += runnable
			load.Episodes += int(r.started.Load()) - report.Episodes().All
			load.Spinners += int(spinners.Load())
		})
		lack := target - float64(runnable)
		playing = min(max(playing+gain*(lack+spinning), target), most)
		spinning = min(max(spinning+gain*lack, 1), target)
	}
}
