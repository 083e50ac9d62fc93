package agent

import "time"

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
