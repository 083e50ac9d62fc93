package scaling

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	// tickEvery is the period of the look at a pool's load, which costs no call.
	tickEvery = 100 * time.Millisecond
	// roundEvery is the period of rounds while a pool is not as it should be, and restEvery while it is.
	roundEvery = time.Second
	restEvery  = time.Minute
)

// controller sizes one pool. All but listed and stop belongs to its goroutine.
type controller struct {
	Config
	key poolKey
	// listed is the job's index in the last survey.
	listed atomic.Uint64
	stop   func()

	sizer Sizer
	spec  spec
	// closure has the controller's own name, since a later controller knows nothing of what this one asked for.
	closure nodeapi.Closure
	// closedOn has the nodes that may have slots closed.
	closedOn map[string][]string
	// published is the pool's record, once the ledger has taken it.
	published ledger.Elastic
	// refused is why the last scale failed, and logged the last thing that was logged as wrong.
	refused, logged string
}

func startController(ctx context.Context, config Config, key poolKey) *controller {
	config.Logger = config.Logger.With("pool", key.pool)
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	c := &controller{Config: config, key: key, closure: nodeapi.Closure{Owner: api.NewID(), Pool: key.pool, TTL: nodeapi.ClosureTTL}}
	c.stop = func() { cancel(); <-done }
	go func() { defer close(done); c.run(ctx) }()
	return c
}

// run starts a round when the job changes or more slots are wanted, and otherwise by the clock.
func (c *controller) run(ctx context.Context) {
	tick := time.NewTicker(tickEvery)
	defer tick.Stop()
	var last time.Time
	var listed uint64
	for target, troubled := 0, false; ; {
		load, before, period := c.Fleet.Load(c.key.pool), target, restEvery
		if c.spec.flaw == "" {
			target = c.sizer.Target(time.Now(), load)
			if troubled || target != c.spec.Count || load.Slots != c.spec.Count || len(c.closedOn) > 0 {
				period = roundEvery
			}
		}
		if index := c.listed.Load(); index != listed || target > before || time.Since(last) >= period {
			err := c.round(ctx)
			if ctx.Err() != nil {
				return
			}
			blocked := c.published.Scaling.Blocked
			listed, last, troubled = index, time.Now(), err != nil || blocked != ""
			if err != nil {
				blocked = err.Error()
			}
			if blocked != c.logged && blocked != "" {
				c.Logger.Warn("a pool cannot be brought to its size", "why", blocked)
			}
			c.logged = blocked
		}
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
	}
}

func (c *controller) round(ctx context.Context) error {
	stubs, err := c.observe(ctx)
	if errors.Is(err, errGone) {
		return nil // the next survey ends this controller
	}
	if c.published.Name == "" {
		// A job whose pool's name is taken must not follow the load of the pool that has it.
		if err != nil {
			return err
		}
		if err := c.publish(ctx, c.spec.flaw); err != nil {
			return err
		}
	}
	if c.spec.flaw != "" {
		return errors.Join(err, c.publish(ctx, c.spec.flaw))
	}
	// Also while Nomad is down: slots must open for waiters, and those that it is to stop must stay closed.
	load := c.Fleet.Load(c.key.pool)
	target := c.sizer.Target(time.Now(), load)
	// One limit for both, so that a stalled allocator does not scale on a closure that has lapsed.
	act, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	empty := c.close(act, c.sizer.Close(load))
	if err != nil {
		return errors.Join(err, c.publish(ctx, err.Error()))
	}
	if count := c.sizer.Count(time.Now(), empty); count != c.spec.Count {
		c.scale(act, count, load)
	} else if target == count {
		c.refused = ""
	}
	return c.publish(ctx, cmp.Or(c.refused, c.diagnose(ctx, stubs)))
}

var errGone = errors.New("the job no longer has the pool")

func (c *controller) query(ctx context.Context) *nomad.QueryOptions {
	return (&nomad.QueryOptions{Namespace: c.key.namespace}).WithContext(ctx)
}

// observe changes nothing if it fails.
func (c *controller) observe(ctx context.Context) ([]*nomad.AllocationListStub, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	job, err := readJob(ctx, c.Nomad, jobKey{c.key.namespace, c.key.job})
	if hasStatus(err, http.StatusNotFound) {
		return nil, errGone
	} else if err != nil {
		return nil, err
	}
	spec, ok := specsOf(job)[c.key.pool]
	if !ok {
		return nil, errGone
	}
	stubs, _, err := c.Nomad.Jobs().Allocations(c.key.job, false, c.query(ctx))
	if err != nil {
		return nil, refusal("list the job's allocations", "read-job", err)
	}
	c.spec = spec
	if spec.flaw != "" {
		c.sizer, c.closedOn = Sizer{}, nil // what it closed will lapse
	} else {
		c.sizer.Observe(time.Now(), spec.Job, allocsOf(stubs, spec.group))
	}
	return stubs, nil
}

// close closes allocs, opens all else that this controller closed, and returns those that are empty.
func (c *controller) close(ctx context.Context, allocs []Alloc) map[string]bool {
	closed, told := map[string][]string{}, map[string][]string{}
	for name := range c.closedOn {
		told[name] = nil
	}
	for _, a := range allocs {
		closed[a.Node] = append(closed[a.Node], a.ID)
		told[a.Node] = closed[a.Node]
	}
	c.closure.Seq++
	empty, err := c.Fleet.CloseSlots(ctx, c.closure, told)
	c.closedOn = closed
	if err != nil {
		c.Logger.Debug("a node did not answer about its closed slots", "error", err)
		c.closedOn = told
	}
	return empty
}

func (c *controller) scale(ctx context.Context, count int, load Load) {
	_, _, err := c.Nomad.Jobs().ScaleWithRequest(c.key.job, &nomad.ScalingRequest{
		Count: new(int64(count)), JobModifyIndex: c.spec.Index,
		Target:  map[string]string{"Job": c.key.job, "Group": c.spec.group},
		Message: fmt.Sprintf("Paddock: %d slots leased, %d waited for, %d to keep warm", load.Leased, load.Waiting, c.spec.Warm),
	}, (&nomad.WriteOptions{Namespace: c.key.namespace}).WithContext(ctx))
	c.refused = ""
	switch {
	case err == nil:
		c.Logger.Info("scaled a pool", "from", c.spec.Count, "to", count, "leased", load.Leased, "waiting", load.Waiting)
		c.spec.record.Scaling.Desired = count
	case strings.Contains(err.Error(), nomad.RegisterEnforceIndexErrPrefix):
		c.Logger.Debug("the job changed while it was being scaled", "error", err)
	default:
		c.refused = refusal("scale the job", "scale-job", err).Error()
	}
}

// diagnose says why the pool lacks slots, if Nomad knows.
func (c *controller) diagnose(ctx context.Context, stubs []*nomad.AllocationListStub) string {
	lacking := c.spec.Count - c.sizer.count(Live) - c.sizer.count(Disconnected)
	if lacking <= 0 {
		return ""
	}
	if why := failure(stubs, c.spec.group); why != "" {
		return why
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	evals, _, err := c.Nomad.Jobs().Evaluations(c.key.job, c.query(ctx))
	if err != nil {
		return refusal("list the job's evaluations", "read-job", err).Error()
	}
	if why := unplaced(evals, c.spec.group); why != "" {
		return fmt.Sprintf("Nomad cannot place %d of %d slots: %s", lacking, c.spec.Count, why)
	}
	return ""
}

func (c *controller) publish(ctx context.Context, blocked string) error {
	record := c.spec.record
	record.Scaling.Blocked = blocked
	err := c.Ledger.Pools.SetElastic(ctx, record)
	if err == nil {
		c.published = record
	} else if errors.Is(err, ledger.ErrPoolTaken) {
		c.published = ledger.Elastic{}
		err = errors.Join(err, c.Ledger.Pools.RemoveElastic(ctx, record))
	}
	return err
}

const alreadyRuledOut = "computed class ineligible"

// unplaced gives Nomad's reason for not placing a group's allocations, or nothing if it has not given up.
func unplaced(evals []*nomad.Evaluation, group string) string {
	if !slices.ContainsFunc(evals, func(e *nomad.Evaluation) bool { return e.Status == nomad.EvalStatusBlocked }) {
		return ""
	}
	var last *nomad.Evaluation
	for _, e := range evals {
		if e.FailedTGAllocs[group] != nil && (last == nil || e.ModifyIndex > last.ModifyIndex) {
			last = e
		}
	}
	if last == nil {
		return ""
	}
	metric := last.FailedTGAllocs[group]
	var reasons []string
	add := func(format string, counts map[string]int) {
		for _, key := range slices.Sorted(maps.Keys(counts)) {
			nodes := fmt.Sprint(counts[key], " nodes")
			if counts[key] == 1 {
				nodes = "1 node"
			}
			reasons = append(reasons, fmt.Sprintf(format, key, nodes))
		}
	}
	add("%s exhausted on %s", metric.DimensionExhausted)
	// Nomad names a constraint only for the first node of a kind, and in a later evaluation for none.
	constraints := maps.Clone(metric.ConstraintFiltered)
	delete(constraints, alreadyRuledOut)
	add("the constraint %q rules out %s", constraints)
	if n := metric.ConstraintFiltered[alreadyRuledOut]; n > 0 {
		add("%s rule out %s", map[string]int{"the job's constraints": n})
	}
	for _, quota := range metric.QuotaExhausted {
		reasons = append(reasons, "a quota is used up: "+quota)
	}
	if len(reasons) == 0 {
		reasons = []string{"no node is ready and eligible in the job's datacenters and node pool"}
	}
	return strings.Join(reasons, "; ")
}

// failure says why the last of a group's allocations that failed, and is not replaced, did so.
func failure(stubs []*nomad.AllocationListStub, group string) (why string) {
	var latest int64
	for _, stub := range stubs {
		if stub.TaskGroup != group || stub.ClientStatus != nomad.AllocClientStatusFailed ||
			stub.DesiredStatus != nomad.AllocDesiredStatusRun || stub.NextAllocation != "" {
			continue
		}
		for _, task := range stub.TaskStates {
			for _, event := range task.Events {
				isCause := event.Type == nomad.TaskDriverFailure || event.FailsTask && event.Type != nomad.TaskNotRestarting
				if isCause && event.Time > latest {
					latest, why = event.Time, fmt.Sprintf("a slot on %s failed: %s", stub.NodeName, event.DisplayMessage)
				}
			}
		}
	}
	return why
}
