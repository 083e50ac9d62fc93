package agent

import (
	"runtime/debug"
	"slices"
	"time"
)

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
