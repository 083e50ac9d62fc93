package agent

import (
	"context"
	"math"
	"time"

	"github.com/paddock-rl/paddock/internal/guest"
)

// killAtTimeout ends a command that is still running when its time is up. It waits in short steps, so that
// time in which the sandbox was asleep or in a snapshot counts for one step at most.
func (t *table) killAtTimeout(c *command) {
	const longestStep = 250 * time.Millisecond
	for left := t.spend(c, 0); left > 0; {
		step := min(left, longestStep)
		select {
		case <-c.done:
			return
		case <-time.After(step):
		}
		left = t.spend(c, step)
	}
	t.mu.Lock()
	late := !c.exited // the wait for its children has its own bound
	c.flag(func(e *guest.Exit) { e.TimedOut = late })
	t.mu.Unlock()
	if late {
		_ = t.kill(context.Background(), c) // if /proc cannot be read, it still kills the group
	}
}

// spend takes d from the time that c has left, and returns the rest.
func (t *table) spend(c *command, d time.Duration) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	c.timeLeft -= d
	return c.timeLeft
}

func (a *agent) giveBack(_ *request, d time.Duration) error {
	if d < 0 {
		return refuse(guest.KindInvalid, "the time to give back is negative")
	}
	t := a.commands
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.running {
		if c.timeLeft > 0 {
			c.timeLeft += min(d, math.MaxInt64-c.timeLeft)
		}
	}
	return nil
}
