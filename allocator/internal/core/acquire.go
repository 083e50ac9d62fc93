package core

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// maxMishaps is how often a request is placed again after a node or Consul failed it.
const maxMishaps = 3

// order is a request for leases, on its way to being granted.
type order struct {
	// request has Pool filled in, unless it has Needs. Once digest is set, its Template is a bare name.
	request api.LeaseRequest
	digest  string
	count   int
	group   bool
	// build says that the allocator itself asks, for a slot with no secrets.
	build bool
	// key always has the tenant. Its text is empty if the caller sent none.
	key               ledger.Key
	fingerprint       string
	arrived, deadline time.Time
	// asked is what a repeat must match, where that is not the request.
	asked any
	// prepare, if set, completes the order once it is known to be no repeat.
	prepare func(context.Context) error
	// elsewhere is closed when an order that has needs should wait no longer in its pool.
	elsewhere <-chan struct{}
	// gate is set while the order has passed its tenant's quota and has no booking yet.
	gate *gate

	// start is the snapshot that the leases start from, if any.
	start *nodeapi.Snapshot
	// paused is the lease to place again, and resumeFrom the snapshot that it goes on from, if any.
	paused     *ledger.Lease
	resumeFrom *nodeapi.Snapshot
	// volumeStore is empty while none of the volumes has been written to.
	volumes     []nodeapi.Volume
	claims      []ledger.Claim
	volumeStore string
}

// mishap is a failure that leaves nothing behind, and that another attempt may avoid.
type mishap struct{ error }

func (m mishap) Unwrap() error { return m.error }

// Lease grants one lease for a valid request. A repeat with the same key, unless that is empty, gets the same lease.
func (a *Allocator) Lease(ctx context.Context, tenant, key string, request api.LeaseRequest) (api.Lease, error) {
	group, err := a.acquire(ctx, &order{request: request, count: 1, key: ledger.Key{Tenant: tenant, Text: key}})
	if err != nil {
		return api.Lease{}, err
	}
	return group.Leases[0], nil
}

// Group is Lease for several leases, all or none.
func (a *Allocator) Group(ctx context.Context, tenant, key string, request api.GroupRequest) (api.Group, error) {
	return a.acquire(ctx, &order{
		request: request.LeaseRequest, count: request.Count, group: true, key: ledger.Key{Tenant: tenant, Text: key},
	})
}

func (a *Allocator) acquire(ctx context.Context, o *order) (api.Group, error) {
	if egress := o.request.Egress; egress != nil {
		// The node would refuse this too, but only after the wait for a slot.
		if _, err := allow.Parse(egress.Allow); err != nil {
			return api.Group{}, api.Errorf(api.CodeInvalid, "egress: %v", err)
		}
	}
	if o.request.Snapshot != "" {
		o.prepare = func(ctx context.Context) error { return a.findStart(ctx, o) }
	} else if o.request.Needs == nil {
		o.request.Pool = cmp.Or(o.request.Pool, api.DefaultPoolOf(o.key.Tenant))
	}
	o.arrived = time.Now()
	o.deadline = o.arrived.Add(api.Duration(o.request.WaitSeconds, api.DefaultWait))
	if o.key.Text == "" {
		return a.place(ctx, o)
	}
	body, err := json.Marshal([]any{o.request, o.count, o.group, o.asked})
	if err != nil {
		return api.Group{}, err
	}
	o.fingerprint = fmt.Sprintf("%x", sha256.Sum256(body))
	leave, err := a.flights.enter(ctx, o)
	if err != nil {
		return api.Group{}, err
	}
	defer leave()
	for {
		if group, err := a.replay(ctx, o); !errors.Is(err, ledger.ErrNotFound) {
			return group, err
		}
		group, err := a.place(ctx, o)
		if api.CodeOf(err) == api.CodeConflict { // it may be its own twin that has its volume
			if used, _ := a.ledger.Grants.KeysUsed(ctx, []ledger.Key{o.key}); len(used) == 1 && used[0] {
				continue
			}
		}
		if !errors.Is(err, errRepeat) {
			return group, err
		}
	}
}

func (a *Allocator) place(ctx context.Context, o *order) (api.Group, error) {
	if prepare := o.prepare; prepare != nil {
		o.prepare = nil
		if err := prepare(ctx); err != nil {
			return api.Group{}, err
		}
	}
	if o.request.Needs != nil {
		return a.placeByNeed(ctx, o)
	}
	// All tenants' builds share the operator's pool.
	if !o.build {
		if err := a.checkOwner(ctx, o.key.Tenant, o.request.Pool); err != nil {
			return api.Group{}, err
		}
	}
	pool, err := a.admit(ctx, o.request.Pool, o.count)
	if err != nil {
		return api.Group{}, err
	}
	if err := a.resolve(ctx, o, pool.Template); err != nil {
		return api.Group{}, err
	}
	defer o.leaveGate()
	var earlier error
	for tries := 1; ; tries++ {
		if err := a.findVolumes(ctx, o); err != nil {
			return api.Group{}, err
		}
		if err := a.checkFit(ctx, o); err != nil {
			return api.Group{}, err
		}
		if err := a.awaitQuota(ctx, o); err != nil {
			return api.Group{}, err
		}
		attempt, err := a.takeSlots(ctx, o)
		if err == nil {
			var group api.Group
			if group, err = attempt.finish(ctx); err == nil {
				observe(a.metrics.lease, o.request.Pool, o.arrived)
				return group, nil
			}
		}
		// A node that has failed is passed over for a while, which looks like a full pool.
		if earlier != nil && api.CodeOf(err) == api.CodeNoCapacity {
			err = api.Errorf(api.CodeNoCapacity, "an attempt failed in pool %q, and no other slot came free in time: %v", o.request.Pool, earlier)
		}
		if _, again := errors.AsType[mishap](err); !again || tries == maxMishaps || ctx.Err() != nil {
			return api.Group{}, err
		}
		if err := a.stillPaused(ctx, o); err != nil {
			return api.Group{}, err
		}
		earlier = err
		a.log.Warn("placing a request again", "pool", o.request.Pool, "error", err)
	}
}

// takeSlots waits in the queue, and leaves it with holds on all the slots that o needs.
// Loading their template therefore holds up nobody else.
func (a *Allocator) takeSlots(ctx context.Context, o *order) (*attempt, error) {
	w := a.fleet.join(o)
	defer a.fleet.leave(w)
	defer observe(a.metrics.wait, o.request.Pool, time.Now())
	for {
		shares, err := a.await(ctx, o, w)
		if err != nil {
			return nil, err
		}
		if err := a.recheck(ctx, o); err != nil {
			return nil, err
		}
		if o.build {
			// The pool's job may have changed during the wait.
			if err := a.fleet.checkNoSecrets(o.request.Pool); err != nil {
				return nil, err
			}
		}
		if o.digest == "" {
			// The pool had no slot, and so no default template, when the request came.
			if err := a.resolve(ctx, o, a.fleet.summary(o.request.Pool).Template); err != nil {
				return nil, err
			}
		}
		if o.digest != "" {
			attempt := a.newAttempt(o, shares)
			if err := attempt.hold(ctx); api.CodeOf(err) != api.CodeNoCapacity {
				return attempt, err
			}
		} else if err := clock.Sleep(ctx, a.config.RetryEvery); err != nil {
			return nil, err
		}
		a.fleet.requeue(w)
	}
}

// recheck follows a wait, during which the order's lease or volumes may have gone to another.
func (a *Allocator) recheck(ctx context.Context, o *order) error {
	planned := o.volumeStore
	if err := cmp.Or(a.stillPaused(ctx, o), a.findVolumes(ctx, o)); err != nil {
		return err
	}
	if o.volumeStore != planned {
		return mishap{errors.New("a volume was first written to during the wait")}
	}
	return nil
}

// resolve finds the digest of o's image or template, or of fallback if o names neither.
func (a *Allocator) resolve(ctx context.Context, o *order, fallback string) (err error) {
	var name, digest string
	switch ref := cmp.Or(o.request.Template, fallback); {
	case o.digest != "":
		return nil
	case o.request.Image != "":
		name, digest, err = a.templates.ResolveImage(ctx, o.key.Tenant, o.request.Image, o.deadline)
	case ref != "":
		name, digest, err = a.templates.Resolve(ctx, o.key.Tenant, ref)
	}
	if err == nil {
		o.request.Template, o.request.Image, o.digest = name, "", digest
	}
	return err
}
