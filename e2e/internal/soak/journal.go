package soak

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/internal/clock"
)

// journal is what has happened in a run so far: its log, its report, and the faults that explain a
// lost lease. It is safe for concurrent use.
type journal struct {
	log   *log.Logger
	began time.Time

	mu     sync.Mutex
	report Report
	cuts   []cut
	faults []faultRecord
	// excuses says why an episode's sandboxes may fail, by its id.
	excuses map[string]string
}

func newJournal(out io.Writer, seed uint64) *journal {
	return &journal{
		log: log.New(cmp.Or(out, io.Discard), "", 0), began: time.Now(), excuses: map[string]string{},
		report: Report{Seed: seed, Faults: map[string]int{}, Kinds: map[string]Count{}, Retries: map[string]int{}},
	}
}

func (j *journal) say(format string, args ...any) {
	j.log.Printf("%s %6.1fs  %s", time.Now().Format(time.TimeOnly), time.Since(j.began).Seconds(), fmt.Sprintf(format, args...))
}

// note changes the report.
func (j *journal) note(change func(*Report)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	change(&j.report)
}

// fail records a broken promise. The run goes on.
func (j *journal) fail(format string, args ...any) {
	problem := fmt.Sprintf(format, args...)
	j.say("WRONG: %s", problem)
	j.note(func(report *Report) { report.Problems = append(report.Problems, problem) })
}

func (j *journal) episodes() (n int) {
	j.note(func(report *Report) { n = report.Episodes().All })
	return n
}

func (j *journal) showProgress(ctx context.Context, began time.Time) {
	for clock.Sleep(ctx, time.Minute) == nil {
		j.note(func(report *Report) {
			report.Worked = time.Since(began)
			j.say("So far, with %d problems:\n%s", len(report.Problems), report.figures())
		})
	}
}

// faultRecord is a fault as it happened. to is zero while it lasts.
type faultRecord struct {
	fault
	from, to time.Time
}

func (s faultRecord) String() string {
	end := "now"
	if !s.to.IsZero() {
		end = s.to.Format(stamp)
	}
	return fmt.Sprintf("%s on %s, from %s to %s", s.kind, s.victim, s.from.Format(stamp), end)
}

func (j *journal) recordFault(f fault) (over func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	i := len(j.faults)
	j.faults = append(j.faults, faultRecord{fault: f, from: time.Now()})
	return func() {
		j.note(func(report *Report) {
			j.faults[i].to = time.Now()
			report.Faults[f.kind]++
		})
	}
}

func (j *journal) faultsSince(t time.Time) []faultRecord {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(j.faults), func(s faultRecord) bool { return !s.to.IsZero() && s.to.Before(t) })
}

// excuse lets the sandboxes of an episode fail. Whose fault that is called shows in its reward.
func (j *journal) excuse(episode, why string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.excuses[episode] = why
}

func (j *journal) excuseOf(episode string) string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.excuses[episode]
}

// recordCut notes a node's time out of reach, and how long its leases took to be declared lost.
func (j *journal) recordCut(c cut, took time.Duration) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.cuts = append(j.cuts, c)
	j.report.SlowestLoss = max(j.report.SlowestLoss, took)
}
