// Package activity keeps the last minutes of each tenant's calls in memory, as counts and latencies.
package activity

import (
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/paddock-rl/paddock/api"
)

const (
	// A window has Steps of Step each.
	Step  = 5 * time.Second
	Steps = 120

	// A latency falls into one of the bins, which grow by equal factors from least to over an hour.
	least         = 250 * time.Microsecond
	binsPerOctave = 8
	bins          = 24 * binsPerOctave
)

// Window is safe for concurrent use, and its zero value is empty.
type Window struct {
	mu sync.Mutex
	// tenants has, for each tenant and operation, the steps that had a call, oldest first.
	tenants map[string]map[string][]*tally
	// step is the latest that was seen. It never falls, though the clock may.
	step int64
}

type tally struct {
	step          int64
	calls, errors int
	latencies     [bins]uint32
}

// Add counts a call that ended at now.
func (w *Window) Add(now time.Time, tenant, operation string, took time.Duration, failed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.advance(now)
	if w.tenants[tenant] == nil {
		w.tenants[tenant] = map[string][]*tally{}
	}
	steps := w.tenants[tenant][operation]
	if len(steps) == 0 || steps[len(steps)-1].step != w.step {
		steps = append(steps, &tally{step: w.step})
		w.tenants[tenant][operation] = steps
	}
	t := steps[len(steps)-1]
	t.calls++
	if failed {
		t.errors++
		return
	}
	t.latencies[min(int(binsPerOctave*math.Log2(float64(max(took, least))/float64(least))), bins-1)]++
}

// advance forgets what has left the window. It needs w.mu.
func (w *Window) advance(now time.Time) {
	if w.tenants == nil {
		w.tenants = map[string]map[string][]*tally{}
	}
	step := now.UnixNano() / int64(Step)
	if step <= w.step {
		return
	}
	w.step = step
	for tenant, operations := range w.tenants {
		for name, steps := range operations {
			operations[name] = slices.DeleteFunc(steps, func(t *tally) bool { return t.step <= step-Steps })
			if len(operations[name]) == 0 {
				delete(operations, name)
			}
		}
		if len(operations) == 0 {
			delete(w.tenants, tenant)
		}
	}
}

// Of returns a tenant's window as it is at now.
func (w *Window) Of(now time.Time, tenant string) api.Activity {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.advance(now)
	first := w.step - Steps + 1
	activity := api.Activity{
		Tenant: tenant, Since: startOf(first), Until: startOf(w.step + 1), StepSeconds: int(Step.Seconds()), Operations: []api.Operation{},
	}
	for _, name := range slices.Sorted(maps.Keys(w.tenants[tenant])) {
		operation, total := api.Operation{Name: name}, tally{step: first}
		for _, t := range w.tenants[tenant][name] {
			operation.Steps = append(operation.Steps, t.summary())
			total.calls, total.errors = total.calls+t.calls, total.errors+t.errors
			for bin, count := range &t.latencies {
				total.latencies[bin] += count
			}
		}
		operation.Total = total.summary()
		activity.Operations = append(activity.Operations, operation)
	}
	return activity
}

func startOf(step int64) time.Time { return time.Unix(0, step*int64(Step)).UTC() }

func (t *tally) summary() api.Tally {
	return api.Tally{At: startOf(t.step), Calls: t.calls, Errors: t.errors, P50MS: t.percentile(50), P95MS: t.percentile(95)}
}

// percentile returns the middle, in milliseconds, of the bin that has that rank.
func (t *tally) percentile(percent int) float64 {
	rank := ((t.calls-t.errors)*percent + 99) / 100
	for bin, count := range &t.latencies {
		rank -= int(count)
		if rank <= 0 && count > 0 {
			return math.Round(float64(least.Microseconds())*math.Exp2((float64(bin)+0.5)/binsPerOctave)) / 1000
		}
	}
	return 0
}
