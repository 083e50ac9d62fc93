package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// attempt is one try at a grant: hold, ready, commit, confirm. The commit is the instant at which
// the leases exist. If the allocator dies at any step, each node learns the outcome from Consul.
type attempt struct {
	*Allocator
	order *order
	grant ledger.Grant
	parts []part
}

// part is a share, and its stretch of the grant's leases.
type part struct {
	share
	leases []ledger.Lease
	ready  bool
}

func (a *Allocator) newAttempt(o *order, shares []share) *attempt {
	t := &attempt{Allocator: a, order: o, grant: ledger.Grant{
		ID: api.NewID(), Group: o.group, Tenant: o.key.Tenant, Key: o.key.Text, Fingerprint: o.fingerprint,
		Leases: make([]ledger.Lease, o.count),
	}}
	model := ledger.Lease{Tenant: o.key.Tenant, Epoch: 1, Request: o.request, Lease: api.Lease{
		ID: t.grant.ID, Pool: o.request.Pool, Template: o.request.Template, TemplateDigest: o.digest,
		Labels: o.request.Labels, CreatedAt: time.Now().UTC(), State: api.StateRunning, Disturbed: []string{},
	}}
	if model.Lease.Labels == nil {
		model.Lease.Labels = map[string]string{}
	}
	model.Lease.Snapshot, model.Lease.Volumes = o.request.Snapshot, o.request.Volumes
	if o.start != nil {
		model.Start = o.start.ID
	}
	if o.paused != nil {
		model = placedAgain(o, t.grant.ID)
	}
	for _, claim := range o.claims {
		claim.Store = shares[0].volumeStore // a writer is alone in its grant
		t.grant.Claims = append(t.grant.Claims, claim)
	}
	rest := t.grant.Leases
	for _, s := range shares {
		p := part{share: s, leases: rest[:s.count]}
		for i := range p.leases {
			p.leases[i] = model
			p.leases[i].NodeID = s.member.id
			if o.group && o.paused == nil {
				p.leases[i].Group, p.leases[i].Lease.ID = t.grant.ID, api.NewID()
			}
		}
		t.parts, rest = append(t.parts, p), rest[s.count:]
	}
	return t
}

// hold takes the holds one node after another, in the plan's order. It keeps all or none.
func (t *attempt) hold(ctx context.Context) error {
	for i := range t.parts {
		p := &t.parts[i]
		// A hold that was cancelled could reach the node after its drop, and block slots until it lapsed.
		call, cancel := p.member.brief(context.WithoutCancel(ctx))
		hold, err := p.member.client.Hold(call, nodeapi.HoldRequest{
			Grant: t.grant.ID, Group: t.grant.Group, Leases: routesOf(p.leases), Request: t.order.request,
			TemplateDigest: t.order.digest, CreatedAt: p.leases[0].Lease.CreatedAt,
			Volumes: t.order.volumes, Start: t.order.start, Saved: p.leases[0].Saved, Resume: t.order.resumeFrom,
			Narrowed: p.leases[0].Narrowed, Build: t.order.build,
		})
		cancel()
		if err != nil {
			err = t.blame(p, err)
			if api.CodeOf(err) == "" {
				i++ // The node may have taken it.
			}
			t.drop(ctx, t.parts[:i])
			return err
		}
		t.fleet.learn(p.member, hold.Status)
		p.ready = hold.Ready
		for j := range p.leases {
			p.leases[j].Lease.Node = hold.Status.Name
		}
	}
	return nil
}

// blame marks the errors of p's node that are worth another attempt, and steers that one elsewhere.
func (t *attempt) blame(p *part, err error) error {
	f, m := t.fleet, p.member
	f.mu.Lock()
	defer f.mu.Unlock()
	switch api.CodeOf(err) {
	case api.CodeNoCapacity:
		// Another allocator was quicker. Unless the news of that is here, it is on its way.
		m.shunned = m.shunned || m.status.Seq == p.seq
	case "", api.CodeUnavailable:
		m.shunned = true
	case api.CodeNotFound:
		// A driver that restarts forgets its holds.
	default:
		return err
	}
	return mishap{err}
}

// learn takes in a status that came in a reply, which may be ahead of the watch.
func (f *fleet) learn(m *member, status nodeapi.Status) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.members[m.id] == m && status.Seq > m.status.Seq {
		f.setStatus(m, status)
	}
}

// finish takes a held attempt through the remaining steps.
func (t *attempt) finish(ctx context.Context) (api.Group, error) {
	if err := t.awaitReady(ctx); err != nil {
		t.drop(ctx, t.parts)
		return api.Group{}, err
	}
	// From here on a caller that hangs up must not stop the work half done.
	work := context.WithoutCancel(ctx)
	if err := t.commitInQuota(work); err != nil {
		return api.Group{}, err
	}
	leases := t.confirm(work)
	if t.order.paused != nil { // its holder knows its id, whatever has become of it or of this call
		return api.Group{Leases: leases}, nil
	}
	if slices.ContainsFunc(leases, func(l api.Lease) bool { return l.Reason == api.ReasonNodeLost }) {
		err := t.ledger.Grants.FreeKey(work, t.grant)
		t.undo(work)
		if err != nil {
			return api.Group{}, err
		}
		return api.Group{}, mishap{errors.New("a node lost its part of the grant")}
	}
	if ctx.Err() != nil && t.grant.Key == "" {
		// Without a key nobody can ever ask for these leases again.
		t.undo(work)
		return api.Group{}, ctx.Err()
	}
	return api.Group{ID: t.grant.ID, Leases: leases}, nil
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
	load, done := context.WithTimeout(ctx, t.config.LoadTimeout)
	defer done()
	polls, pollCtx := errgroup.WithContext(load)
	for i := range t.parts {
		p := &t.parts[i]
		polls.Go(func() error {
			for !p.ready || clock.Sleep(pollCtx, nodeapi.ReadyPoll) == nil {
				call, cancel := p.member.brief(pollCtx)
				hold, err := p.member.client.Ready(call, t.grant.ID)
				cancel()
				if pollCtx.Err() != nil {
					break
				}
				if err != nil {
					return t.blame(p, err)
				}
				if hold.Ready && !p.ready {
					if p.ready = true; loading.Add(-1) == 0 {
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
			t.order.request.Template, t.config.LoadTimeout)
	}
	return ctx.Err()
}

// commit returns nil if the grant is committed. If that cannot be known, the holds are left for the nodes to settle.
func (t *attempt) commit(ctx context.Context) error {
	expires := time.Now().UTC().Add(api.Duration(t.order.request.TTLSeconds, api.DefaultTTL))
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
	if t.grant.Key != "" {
		if used, err := t.ledger.Grants.KeysUsed(ctx, []ledger.Key{t.order.key}); err == nil && used[0] {
			return errRepeat
		}
	}
	return mishap{fmt.Errorf("record the grant: %w", failure)}
}

// confirm tells the nodes, and returns the leases in the grant's order. The record stands in for a
// lease whose node does not answer: the lease exists, and its first call confirms it.
func (t *attempt) confirm(ctx context.Context) []api.Lease {
	results := make([][]api.Lease, len(t.parts))
	var calls sync.WaitGroup
	for i, p := range t.parts {
		calls.Go(func() {
			var err error
			if results[i], err = t.confirmOn(ctx, p.member, p.leases); err != nil {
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
			call, cancel := p.member.brief(context.WithoutCancel(ctx))
			defer cancel()
			if err := p.member.client.Drop(call, t.grant.ID); err != nil {
				t.log.Debug("cannot drop a hold", "grant", t.grant.ID, "error", err)
			}
		})
	}
	calls.Wait()
}

// undo releases a committed grant. A lease that it misses ends at its TTL.
func (t *attempt) undo(ctx context.Context) {
	if err := t.releaseAll(ctx, t.grant.Leases); err != nil {
		t.log.Warn("cannot release a grant that nobody will use", "grant", t.grant.ID, "error", err)
	}
}
