package agent

import (
	"context"
	"math"
	"runtime/debug"
	"slices"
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

// A command's children may hold its output after it has exited. Some are passing on what it wrote, as the tee in
// `exec > >(tee log)` is, and some are daemons. The agent polls them, and waits for those that are working.
const (
	// The agent polls the children after this many pauses. After the others it only checks whether the output is still held.
	pausesPerPoll = 5
	lingerPause   = 2 * time.Millisecond
	// The agent stops waiting once idlePolls polls have found the children idle, the last idleInRow of them in a row.
	// One poll proves little: it does not read all processes at one instant, and gVisor shows a process that was just woken as asleep.
	idlePolls = 10
	idleInRow = 4
	// workingPolls bounds the wait for children that keep working.
	workingPolls = 50
)

// finishSoon finishes a command that has exited, once its children have passed on its output. It needs t.mu.
func (t *table) finishSoon(c *command, code, signal int) {
	c.exited = true
	if !c.stdio.held() {
		t.finish(c, code, signal)
		return
	}
	c.makeRoomForChildren()
	go func() {
		atWork := t.linger(c)
		t.mu.Lock()
		defer t.mu.Unlock()
		c.cutShort = atWork
		t.finish(c, code, signal)
	}()
}

// makeRoomForChildren keeps a slow reader from blocking a child, which would then seem to be idle.
func (c *command) makeRoomForChildren() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range c.buffers {
		c.buffers[i].slack = 2 * maxPipe
	}
	c.announce()
}

// linger waits until c's output is no longer held, or its children are idle. It reports whether it gave up first.
func (t *table) linger(c *command) (atWork bool) {
	left := newPollBudget(workingPolls)
	last := activity{written: c.written()}
	for idle, inRow := 0, 0; idle < idlePolls || inRow < idleInRow; {
		if left.spent() {
			return true
		}
		for range pausesPerPoll {
			time.Sleep(lingerPause)
			if !c.stdio.held() {
				return false
			}
		}
		now := t.activityOf(c)
		if now.working || now.written != last.written {
			left.charge(now != last)
			inRow = 0
		} else {
			idle++
			inRow++
		}
		last = now
	}
	return false
}

// activity is what one poll shows of a command's processes.
type activity struct {
	working bool
	ticks   int
	written int64
}

// activityOf counts every process of c, since one that does not hold the output may feed one that does.
func (t *table) activityOf(c *command) activity {
	now := activity{written: c.written()}
	pids, _ := t.proc.pids() // without /proc, only the output tells
	for _, pid := range pids {
		if owner, _ := t.owner(pid); owner != c.tag {
			continue
		}
		s, present := t.proc.status(pid)
		now.working = now.working || !present || t.proc.working(pid, s)
		now.ticks += s.ticks
	}
	return now
}

func (c *command) written() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.buffers[0].size() + c.buffers[1].size()
}

// What is kept of the transient commands that have finished and were read.
const (
	maxSpent      = 32
	maxSpentBytes = 4 << 20
)

// firstReaderWait is how many seconds a transient command waits for its first reader. The caller may have hung up.
const firstReaderWait = 30

// awaitReader treats a transient command as if its reader had left, unless one comes within the given
// seconds. It counts them one by one, so that time in which the sandbox was frozen counts for one at most.
func (c *command) awaitReader(seconds int) {
	if seconds == 0 {
		c.addReader()()
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.wasRead {
		c.unread = time.AfterFunc(time.Second, func() { c.awaitReader(seconds - 1) })
	}
}

// addReader counts a call that follows the command's output, until leave is called.
func (c *command) addReader() (leave func()) {
	count := func(change int) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.readers, c.wasRead = c.readers+change, true
		if c.transient {
			c.unread.Stop()
			c.buffers[0].backpressure, c.buffers[1].backpressure = c.readers > 0, c.readers > 0
			c.announce()
		}
	}
	count(1)
	return func() { count(-1) }
}

// spent reports whether a finished command may be forgotten, and how much output it holds.
func (c *command) spent() (held int64, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.buffers[0].held() + c.buffers[1].held(), c.transient && c.wasRead && c.readers == 0
}

// forgetSpent runs as a command starts, which is when the memory is wanted. It needs t.mu.
func (t *table) forgetSpent() {
	var count int
	var kept, freed int64
	for _, c := range slices.Backward(t.finished) {
		switch held, ok := c.spent(); {
		case !ok:
		case count < maxSpent && kept+held <= maxSpentBytes:
			count, kept = count+1, kept+held
		default:
			delete(t.byID, c.id)
			freed += held
		}
	}
	t.finished = slices.DeleteFunc(t.finished, func(c *command) bool { return t.byID[c.id] != c })
	if freed > maxSpentBytes {
		debug.FreeOSMemory()
	}
}
