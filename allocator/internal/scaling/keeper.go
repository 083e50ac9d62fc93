package scaling

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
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

// keeper sizes one pool. All but listed and stop belongs to its goroutine.
type keeper struct {
	Config
	key poolKey
	// listed is the job's index in the last survey.
	listed atomic.Uint64
	stop   func()

	sizer Sizer
	spec  spec
	// closure has the keeper's own name, since a later keeper knows nothing of what this one asked for.
	closure nodeapi.Closure
	// closedOn has the nodes that may have slots closed.
	closedOn map[string][]string
	// published is the pool's record, once the ledger has taken it.
	published ledger.Elastic
	// refused is why the last scale failed, and complaint the last thing that was logged as wrong.
	refused, complaint string
}

func startKeeper(ctx context.Context, config Config, key poolKey) *keeper {
	config.Logger = config.Logger.With("pool", key.pool)
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	k := &keeper{Config: config, key: key, closure: nodeapi.Closure{Owner: api.NewID(), Pool: key.pool, TTL: nodeapi.ClosureTTL}}
	k.stop = func() { cancel(); <-done }
	go func() { defer close(done); k.run(ctx) }()
	return k
}

// run starts a round when the job changes or more slots are wanted, and otherwise by the clock.
func (k *keeper) run(ctx context.Context) {
	tick := time.NewTicker(tickEvery)
	defer tick.Stop()
	var last time.Time
	var listed uint64
	for target, troubled := 0, false; ; {
		load, before, period := k.Fleet.Load(k.key.pool), target, restEvery
		if k.spec.flaw == "" {
			target = k.sizer.Target(time.Now(), load)
			if troubled || target != k.spec.Count || load.Slots != k.spec.Count || len(k.closedOn) > 0 {
				period = roundEvery
			}
		}
		if index := k.listed.Load(); index != listed || target > before || time.Since(last) >= period {
			err := k.round(ctx)
			if ctx.Err() != nil {
				return
			}
			blocked := k.published.Scaling.Blocked
			listed, last, troubled = index, time.Now(), err != nil || blocked != ""
			if err != nil {
				blocked = err.Error()
			}
			if blocked != k.complaint && blocked != "" {
				k.Logger.Warn("a pool cannot be brought to its size", "why", blocked)
			}
			k.complaint = blocked
		}
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
	}
}

func (k *keeper) round(ctx context.Context) error {
	stubs, err := k.observe(ctx)
	if errors.Is(err, errGone) {
		return nil // the next survey ends this keeper
	}
	if k.published.Name == "" {
		// A job whose pool's name is taken must not follow the load of the pool that has it.
		if err != nil {
			return err
		}
		if err := k.publish(ctx, k.spec.flaw); err != nil {
			return err
		}
	}
	if k.spec.flaw != "" {
		return errors.Join(err, k.publish(ctx, k.spec.flaw))
	}
	// Also while Nomad is down: slots must open for waiters, and those that it is to stop must stay closed.
	load := k.Fleet.Load(k.key.pool)
	target := k.sizer.Target(time.Now(), load)
	// One limit for both, so that a stalled allocator does not scale on a closure that has lapsed.
	act, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	empty := k.close(act, k.sizer.Close(load))
	if err != nil {
		return errors.Join(err, k.publish(ctx, err.Error()))
	}
	if count := k.sizer.Count(time.Now(), empty); count != k.spec.Count {
		k.scale(act, count, load)
	} else if target == count {
		k.refused = ""
	}
	return k.publish(ctx, cmp.Or(k.refused, k.diagnose(ctx, stubs)))
}

var errGone = errors.New("the job no longer has the pool")

func (k *keeper) query(ctx context.Context) *nomad.QueryOptions {
	return (&nomad.QueryOptions{Namespace: k.key.namespace}).WithContext(ctx)
}

// observe changes nothing if it fails.
func (k *keeper) observe(ctx context.Context) ([]*nomad.AllocationListStub, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	job, err := readJob(ctx, k.Nomad, jobKey{k.key.namespace, k.key.job})
	if hasStatus(err, http.StatusNotFound) {
		return nil, errGone
	} else if err != nil {
		return nil, err
	}
	spec, ok := specsOf(job)[k.key.pool]
	if !ok {
		return nil, errGone
	}
	stubs, _, err := k.Nomad.Jobs().Allocations(k.key.job, false, k.query(ctx))
	if err != nil {
		return nil, refusal("list the job's allocations", "read-job", err)
	}
	if k.spec = spec; spec.flaw != "" {
		k.sizer, k.closedOn = Sizer{}, nil // what it closed will lapse
	} else {
		k.sizer.Observe(time.Now(), spec.Job, allocsOf(stubs, spec.group))
	}
	return stubs, nil
}

// close closes allocs, opens all else that this keeper closed, and returns those that are empty.
func (k *keeper) close(ctx context.Context, allocs []Alloc) map[string]bool {
	closed, told := map[string][]string{}, map[string][]string{}
	for name := range k.closedOn {
		told[name] = nil
	}
	for _, a := range allocs {
		closed[a.Node] = append(closed[a.Node], a.ID)
		told[a.Node] = closed[a.Node]
	}
	k.closure.Seq++
	empty, err := k.Fleet.CloseSlots(ctx, k.closure, told)
	if k.closedOn = closed; err != nil {
		k.Logger.Debug("a node did not answer about its closed slots", "error", err)
		k.closedOn = told
	}
	return empty
}

func (k *keeper) scale(ctx context.Context, count int, load Load) {
	_, _, err := k.Nomad.Jobs().ScaleWithRequest(k.key.job, &nomad.ScalingRequest{
		Count: new(int64(count)), JobModifyIndex: k.spec.Index,
		Target:  map[string]string{"Job": k.key.job, "Group": k.spec.group},
		Message: fmt.Sprintf("Paddock: %d slots leased, %d waited for, %d to keep warm", load.Leased, load.Waiting, k.spec.Warm),
	}, (&nomad.WriteOptions{Namespace: k.key.namespace}).WithContext(ctx))
	switch k.refused = ""; {
	case err == nil:
		k.Logger.Info("scaled a pool", "from", k.spec.Count, "to", count, "leased", load.Leased, "waiting", load.Waiting)
		k.spec.record.Scaling.Desired = count
	case strings.Contains(err.Error(), nomad.RegisterEnforceIndexErrPrefix):
		k.Logger.Debug("the job changed while it was being scaled", "error", err)
	default:
		k.refused = refusal("scale the job", "scale-job", err).Error()
	}
}

// diagnose says why the pool lacks slots, if Nomad knows.
func (k *keeper) diagnose(ctx context.Context, stubs []*nomad.AllocationListStub) string {
	lacking := k.spec.Count - k.sizer.count(Live) - k.sizer.count(Disconnected)
	if lacking <= 0 {
		return ""
	}
	if why := failure(stubs, k.spec.group); why != "" {
		return why
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	evals, _, err := k.Nomad.Jobs().Evaluations(k.key.job, k.query(ctx))
	if err != nil {
		return refusal("list the job's evaluations", "read-job", err).Error()
	}
	if why := unplaced(evals, k.spec.group); why != "" {
		return fmt.Sprintf("Nomad cannot place %d of %d slots: %s", lacking, k.spec.Count, why)
	}
	return ""
}

func (k *keeper) publish(ctx context.Context, blocked string) error {
	record := k.spec.record
	record.Scaling.Blocked = blocked
	err := k.Ledger.Pools.SetElastic(ctx, record)
	if err == nil {
		k.published = record
	} else if errors.Is(err, ledger.ErrPoolTaken) {
		k.published = ledger.Elastic{}
		err = errors.Join(err, k.Ledger.Pools.RemoveElastic(ctx, record))
	}
	return err
}
