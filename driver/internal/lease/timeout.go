package lease

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/paddock-rl/paddock/driver/internal/instance"
)

const (
	// recordEvery is how much of its timeout a command uses up before the rest is written down. It is the most
	// that a pause or a restart of the driver adds to the timeout.
	recordEvery = time.Second
	// finestWait keeps a command that gets almost no CPU from having its timeout looked at without pause.
	finestWait = 10 * time.Millisecond
)

// stopwatch measures the time for which a command has had its sandbox. It stands while the node holds the sandbox still,
// and while other work keeps the sandbox from the CPU.
type stopwatch struct {
	box   *instance.Instance
	began time.Time
	// held and withheld are the box's at the start.
	held, withheld time.Duration
	// queued is how long the command waited for a core before it began.
	queued time.Duration
}

func startStopwatch(b *instance.Instance, queued time.Duration) stopwatch {
	return stopwatch{box: b, withheld: b.Withheld(), held: b.FrozenTime(), began: time.Now(), queued: queued}
}

// read returns the time that counts against the command, and the time for which it has waited for the CPU.
func (s stopwatch) read() (counted, waited time.Duration) {
	withheld := s.box.Withheld() - s.withheld
	free := time.Since(s.began) - (s.box.FrozenTime() - s.held)
	withheld = min(withheld, max(free, 0)) // the first reading may reach back to before the start
	return free - withheld, withheld + s.queued
}

// enforce kills a command that outlives its timeout, and reports whether it came to that.
// The guest is not trusted with the clock, nor to obey: if the command will not end, the sandbox does.
func (l *Lease) enforce(c *call, e *exec, watch stopwatch, finished <-chan struct{}) (late bool) {
	budget, record := *e.Left, e.start
	for left := budget; left > 0; {
		select {
		case <-finished:
			return false
		case <-time.After(min(max(left, finestWait), recordEvery/2+rand.N(recordEvery/2))): // the guest must not foresee a reading
		}
		counted, waited := watch.read()
		left = budget - counted
		if *record.Left-left >= recordEvery/2 {
			record.Left, record.Waited = new(left), e.Waited+waited
			_ = l.saveStart(record) // the command would only get more time
		}
	}
	_ = c.box.WithWatchdog(func(ctx context.Context) error { // a failure ends the box, which ends the wait
		for {
			_ = c.agent.Kill(ctx, e.Token) // repeated, since the command may not have reached the agent yet
			select {
			case <-finished:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(100 * time.Millisecond):
			}
		}
	})
	return true
}
