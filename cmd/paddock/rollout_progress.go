package main

import (
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/leaseio"
	"github.com/paddock-rl/paddock/rollout"
)

const (
	redrawEvery = 200 * time.Millisecond
	eraseLine   = "\r\x1b[K"
)

// progressDisplay shows a rollout's progress. A terminal gets one live line, under a line for
// each episode that needs attention; a log gets a line for every episode.
type progressDisplay struct {
	out     *os.File
	live    bool
	began   time.Time
	stop    chan struct{}
	redraws sync.WaitGroup

	mu     sync.Mutex
	latest rollout.Progress
	// finished counts this run's results, and rewarded and sum those of them with a reward.
	finished, rewarded int
	sum                float64
}

func newProgressDisplay(out *os.File) *progressDisplay {
	d := &progressDisplay{out: out, began: time.Now(), stop: make(chan struct{})}
	d.live = term.IsTerminal(int(out.Fd())) && os.Getenv("TERM") != "dumb"
	if d.live {
		d.redraws.Go(d.redraw)
	}
	return d
}

func (d *progressDisplay) update(p rollout.Progress) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.latest = p
	if p.Notice != "" {
		d.print(p.Notice)
	}
	o := p.Finished
	if o == nil {
		return
	}
	d.finished++
	if o.Reward != nil {
		d.rewarded++
		d.sum += *o.Reward
	}
	line := fmt.Sprintf("[%d/%d] %s #%d: %s, reward %s, %s", p.Done, p.Total, o.Name(), o.Sample, o.Status, formatReward(o.Reward), console.Millis(o.DurationMS))
	if o.Error != nil {
		d.print(line + ": " + *o.Error)
	} else if !d.live {
		d.print(line)
	}
}

// print needs d.mu held.
func (d *progressDisplay) print(line string) {
	if d.live {
		fmt.Fprint(d.out, eraseLine)
	}
	fmt.Fprintln(d.out, console.OneLine(line))
}

func (d *progressDisplay) redraw() {
	ticker := time.NewTicker(redrawEvery)
	defer ticker.Stop()
	for {
		select {
		case <-d.stop:
			fmt.Fprint(d.out, eraseLine)
			return
		case <-ticker.C:
		}
		d.mu.Lock()
		if d.latest.Total > 0 {
			// A line that wrapped could not be erased.
			fmt.Fprintf(d.out, "%s%.*s", eraseLine, int(leaseio.TerminalSize(int(d.out.Fd())).Cols)-1, d.status())
		}
		d.mu.Unlock()
	}
}

// status needs d.mu held.
func (d *progressDisplay) status() string {
	p, elapsed := d.latest, time.Since(d.began)
	line := fmt.Sprintf("%d/%d done, %d running, %d waiting", p.Done, p.Total, p.Running, p.Waiting)
	if d.rewarded > 0 {
		line += ", mean reward " + formatReward(new(d.sum/float64(d.rewarded)))
	}
	line += ", " + elapsed.Round(time.Second).String()
	if d.finished > 0 {
		left := elapsed / time.Duration(d.finished) * time.Duration(p.Total-p.Done)
		line += fmt.Sprintf(", about %s left", left.Round(time.Second))
	}
	return line
}

func (d *progressDisplay) close() {
	close(d.stop)
	d.redraws.Wait()
}
