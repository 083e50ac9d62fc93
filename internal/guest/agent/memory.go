package agent

import (
	"cmp"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	// fastestGrowth, in bytes a millisecond, sets how soon the guard must look again.
	fastestGrowth = 4 << 20
	minPoll       = 5 * time.Millisecond
	maxPoll       = 250 * time.Millisecond
)

// memoryGuard kills the largest process when the sandbox has used up its memory, since going on to the
// host's limit would kill the whole sandbox. The runtime sets that limit higher, by enough for itself
// and for what a process takes before it dies.
type memoryGuard struct {
	table *table
	limit int64
	// strikes counts the kills in a row that brought no relief.
	strikes int
}

// room is how much more may be used. gVisor leaves the cache of a writable layer on disk out of the
// count, and never reports more than the limit, so the line must be a little under that.
func (g *memoryGuard) room() int64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // fails only for a bad address
	used := int64(info.Totalram-info.Freeram) * int64(info.Unit)
	return g.limit - g.limit/64 - used
}

// run polls only while something runs.
func (g *memoryGuard) run() {
	for range g.table.began {
		for checked := time.Now(); ; {
			room := g.room()
			if room >= 0 {
				g.strikes = 0
			} else if g.strike() {
				continue
			}
			time.Sleep(min(max(time.Duration(room/fastestGrowth)*time.Millisecond, minPoll), maxPoll))
			if time.Since(checked) >= maxPoll {
				if busy, err := g.table.busy(); !busy && err == nil {
					break
				}
				checked = time.Now()
			}
		}
	}
}

// strike kills the largest process, and twice as many each time that was not enough, since several may
// be growing at once. It reports whether it killed any.
func (g *memoryGuard) strike() bool {
	processes := g.table.proc.living()
	var total int64
	for _, p := range processes {
		total += p.resident
	}
	// If files in a tmpfs hold the memory, the command that would remove them must be let run.
	if len(processes) == 0 || g.strikes > 0 && total < g.limit/4 {
		return false
	}
	slices.SortStableFunc(processes, func(a, b process) int { return cmp.Compare(b.resident, a.resident) })
	largest := processes[0]
	killed := map[int]bool{}
	for _, p := range processes[:min(1<<min(g.strikes, 10), len(processes))] {
		if p.resident >= largest.resident/4 {
			g.table.killForMemory(p)
			killed[p.pid] = true
			total -= p.resident
		}
	}
	g.strikes++
	g.awaitRelief(largest, killed, total)
	return true
}

// awaitRelief waits for the memory of the killed processes to be freed, which takes long on a busy node, so that
// no other process is killed needlessly. It stops early if the others, which held spared bytes, keep growing.
func (g *memoryGuard) awaitRelief(largest process, killed map[int]bool, spared int64) {
	const forDeath, rounds, perRound = 1000, 50, 30
	for range forDeath {
		if s, ok := g.table.proc.status(largest.pid); !ok || s.dead {
			break
		}
		time.Sleep(time.Millisecond)
	}
	for range rounds {
		for range perRound {
			if g.room() >= 0 {
				return
			}
			time.Sleep(time.Millisecond)
		}
		var now int64
		for _, p := range g.table.proc.living() {
			if !killed[p.pid] {
				now += p.resident
			}
		}
		// A small victim has little to give back.
		if now > spared+g.limit/64 || largest.resident < g.limit/16 {
			return
		}
	}
}

func (t *table) killForMemory(p process) {
	owner, _ := t.owner(p.pid)
	t.mu.Lock()
	defer t.mu.Unlock()
	if c := t.running[owner]; c != nil {
		c.flag(func(e *guest.Exit) { e.OOMKilled = true })
	}
	t.addVictim(victim{pid: p.pid, name: p.name, owner: owner})
	_ = unix.Kill(p.pid, unix.SIGKILL)
}
