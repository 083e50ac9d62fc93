package grants

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/allocator/internal/quotas"
	"github.com/paddock-rl/paddock/allocator/internal/volumes"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// attempt is one try at a grant: hold, ready, commit, confirm. The commit is the instant at which
// the leases exist. If the allocator dies at any step, each node learns the outcome from Consul.
type attempt struct {
	ledger      *ledger.Ledger
	scheduler   *pools.Scheduler
	leases      *leases.Locator
	quotas      *quotas.Quotas
	log         hclog.Logger
	loadTimeout time.Duration

	request request
	volumes []nodeapi.Volume
	grant   ledger.Grant
	parts   []part
}

// part is one node's slots in a grant, and the leases that are assigned to them.
type part struct {
	pools.Share
	leases []ledger.Lease
	ready  bool
}

func (g *Granter) newAttempt(r request, mounts volumes.Mounts, shares []pools.Share) *attempt {
	t := &attempt{
		ledger: g.Ledger, scheduler: g.Scheduler, leases: g.Leases, quotas: g.Quotas, log: g.Loop.Log, loadTimeout: g.LoadTimeout,
		request: r, volumes: mounts.Volumes, grant: ledger.Grant{
			ID: api.NewID(), Group: r.group, Tenant: r.key.Tenant, Key: r.key.Text, Fingerprint: r.fingerprint,
			Leases: make([]ledger.Lease, r.count),
		},
	}
	for _, claim := range mounts.Claims {
		claim.Store = shares[0].VolumeStore // A writer is alone in its grant.
		t.grant.Claims = append(t.grant.Claims, claim)
	}
	model, rest := r.record(t.grant.ID), t.grant.Leases
	for _, s := range shares {
		p := part{Share: s, leases: rest[:s.Count]}
		for i := range p.leases {
			p.leases[i] = model
			p.leases[i].NodeID = s.Node.ID
			if r.group && r.paused == nil {
				p.leases[i].Group, p.leases[i].Lease.ID = t.grant.ID, api.NewID()
			}
		}
		t.parts, rest = append(t.parts, p), rest[s.Count:]
	}
	return t
}

// record returns what the records of all the leases of a grant have in common.
func (r request) record(grant string) ledger.Lease {
	if r.paused != nil {
		record := *r.paused
		record.Epoch, record.Resumed, record.Request = record.Epoch+1, grant, r.lease
		record.Lease, _ = lifecycle.Apply(record.Lease, lifecycle.Resume, "", "") // The commit checks the phase.
		record.Lease.Pool = r.lease.Pool
		return record
	}
	record := ledger.Lease{Tenant: r.key.Tenant, Epoch: 1, Request: r.lease, Build: r.build, Lease: api.Lease{
		ID: grant, Pool: r.lease.Pool, Template: r.lease.Template, TemplateDigest: r.digest,
		Labels: r.lease.Labels, CreatedAt: time.Now().UTC(), State: api.StateRunning, Disturbed: []string{},
		Snapshot: r.lease.Snapshot, Volumes: r.lease.Volumes,
	}}
	if record.Lease.Labels == nil {
		record.Lease.Labels = map[string]string{}
	}
	if r.start != nil {
		record.Start = r.start.ID
	}
	return record
}

// hold takes the holds one node after another, in the plan's order. It keeps all or none.
func (t *attempt) hold(ctx context.Context) error {
	for i := range t.parts {
		p := &t.parts[i]
		// A hold that was cancelled could reach the node after its drop, and block slots until it lapsed.
		call, cancel := p.Node.BindShort(context.WithoutCancel(ctx))
		hold, err := p.Node.Client.Hold(call, nodeapi.HoldRequest{
			Grant: t.grant.ID, Group: t.grant.Group, Leases: leases.RoutesOf(p.leases), Request: t.request.lease,
			TemplateDigest: t.request.digest, CreatedAt: p.leases[0].Lease.CreatedAt,
			Volumes: t.volumes, Start: t.request.start, Saved: p.leases[0].Saved, Resume: t.request.resumeFrom,
			Narrowed: p.leases[0].Narrowed, Build: t.request.build,
		})
		cancel()
		if err != nil {
			err = t.classify(p, err)
			if api.CodeOf(err) == "" {
				i++ // The node may have taken it.
			}
			t.drop(ctx, t.parts[:i])
			return err
		}
		t.scheduler.Learn(p.Node, hold.Status)
		p.ready = hold.Ready
		for j := range p.leases {
			p.leases[j].Lease.Node = hold.Status.Name
		}
	}
	return nil
}

// classify marks the errors of p's node that are worth another attempt, and steers that one elsewhere.
func (t *attempt) classify(p *part, err error) error {
	switch code := api.CodeOf(err); code {
	case api.CodeNoCapacity, api.CodeUnavailable, "":
		t.scheduler.Avoid(p.Share, code == api.CodeNoCapacity)
	case api.CodeNotFound:
		// A driver that restarts forgets its holds.
	default:
		return err
	}
	return retryable{err}
}

// finish takes a held attempt through the remaining steps.
func (t *attempt) finish(ctx context.Context, claim *quotas.Claim) (api.Group, error) {
	if err := t.awaitReady(ctx); err != nil {
		t.drop(ctx, t.parts)
		return api.Group{}, err
	}
	// From here on a caller that hangs up must not stop the work half done.
	work := context.WithoutCancel(ctx)
	if err := t.bookAndCommit(work, claim); err != nil {
		return api.Group{}, err
	}
	granted := t.confirm(work)
	if t.request.paused != nil { // Its holder knows its id, so nothing is undone, whatever has become of it or of this call.
		return api.Group{Leases: granted}, nil
	}
	if slices.ContainsFunc(granted, func(l api.Lease) bool { return l.Reason == api.ReasonNodeLost }) {
		err := t.ledger.Grants.FreeKey(work, t.grant)
		t.undo(work)
		if err != nil {
			return api.Group{}, err
		}
		return api.Group{}, retryable{errors.New("a node lost its part of the grant")}
	}
	if ctx.Err() != nil && t.grant.Key == "" {
		// Without a key nobody can ever ask for these leases again.
		t.undo(work)
		return api.Group{}, ctx.Err()
	}
	return api.Group{ID: t.grant.ID, Leases: granted}, nil
}

// awaitReady returns when every sandbox is up. Holds that are ready early are kept alive meanwhile.
func (t *attempt) awaitReady(ctx context.Context) error {
	var loading atomic.Int64
	for _, p := range t.parts {
		if !p.ready {
			loading.Add(1)
		}
	}
	if loading.Load() == 0 {
		return ctx.Err()
	}
	load, done := context.WithTimeout(ctx, t.loadTimeout)
	defer done()
	polls, pollCtx := errgroup.WithContext(load)
	for i := range t.parts {
		p := &t.parts[i]
		polls.Go(func() error {
			for !p.ready || clock.Sleep(pollCtx, nodeapi.ReadyPoll) == nil {
				call, cancel := p.Node.BindShort(pollCtx)
				hold, err := p.Node.Client.Ready(call, t.grant.ID)
				cancel()
				if pollCtx.Err() != nil {
					break
				}
				if err != nil {
					return t.classify(p, err)
				}
				if hold.Ready && !p.ready {
					p.ready = true
					if loading.Add(-1) == 0 {
						done()
					}
				}
			}
			return nil
		})
	}
	if err := polls.Wait(); err != nil {
		return err
	}
	if loading.Load() > 0 && ctx.Err() == nil {
		return api.Errorf(api.CodeTemplateBuilding, "template %q is still loading after %v; try again",
			t.request.lease.Template, t.loadTimeout)
	}
	return ctx.Err()
}

// bookAndCommit is commit, after a booking if the tenant has a quota.
func (t *attempt) bookAndCommit(ctx context.Context, claim *quotas.Claim) error {
	booked, err := t.quotas.Book(ctx, claim, t.grant)
	if err != nil {
		t.drop(ctx, t.parts)
		return retryable{err}
	}
	if err = t.commit(ctx); err != nil && booked {
		_ = t.quotas.Recount(ctx, t.grant.Tenant, t.grant.ID) // Failing that, a later count frees the booking.
	}
	return err
}

// commit returns nil if the grant is committed. If that cannot be known, the holds are left for the nodes to settle.
func (t *attempt) commit(ctx context.Context) error {
	expires := time.Now().UTC().Add(api.Duration(t.request.lease.TTLSeconds, api.DefaultTTL))
	for i := range t.grant.Leases {
		t.grant.Leases[i].Lease.ExpiresAt = expires
	}
	failure := t.ledger.Grants.Commit(ctx, t.grant)
	if failure == nil {
		return nil
	}
	committed, err := t.ledger.Grants.Settle(ctx, t.grant.ID, t.grant.Group)
	if err != nil {
		return fmt.Errorf("record the grant: %w", failure)
	}
	if committed {
		return nil
	}
	t.drop(ctx, t.parts)
	if api.CodeOf(failure) != "" {
		return failure
	}
	if keyUsed(ctx, t.ledger, t.request.key) {
		return errRepeat
	}
	return retryable{fmt.Errorf("record the grant: %w", failure)}
}

// confirm tells the nodes, and returns the leases in the grant's order. The record stands in for a
// lease whose node does not answer: the lease exists, and its first call confirms it.
func (t *attempt) confirm(ctx context.Context) []api.Lease {
	results := make([][]api.Lease, len(t.parts))
	var calls sync.WaitGroup
	for i, p := range t.parts {
		calls.Go(func() {
			var err error
			if results[i], err = t.leases.Confirm(ctx, p.Node, p.leases); err != nil {
				t.log.Warn("cannot confirm a grant; its node will settle it", "grant", t.grant.ID, "error", err)
				for _, record := range p.leases {
					results[i] = append(results[i], record.Lease)
				}
			}
		})
	}
	calls.Wait()
	return slices.Concat(results...)
}

// drop gives up holds. One that it misses lapses on its node.
func (t *attempt) drop(ctx context.Context, parts []part) {
	var calls sync.WaitGroup
	for _, p := range parts {
		calls.Go(func() {
			call, cancel := p.Node.BindShort(context.WithoutCancel(ctx))
			defer cancel()
			if err := p.Node.Client.Drop(call, t.grant.ID); err != nil {
				t.log.Debug("cannot drop a hold", "grant", t.grant.ID, "error", err)
			}
		})
	}
	calls.Wait()
}

// undo releases a committed grant. A lease that it misses ends at its TTL.
func (t *attempt) undo(ctx context.Context) {
	if err := t.leases.ReleaseAll(ctx, t.grant.Leases); err != nil {
		t.log.Warn("cannot release a grant that nobody will use", "grant", t.grant.ID, "error", err)
	}
}
