package ledger

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/lifecycle"
)

// ErrRefused says that a grant was not committed and never will be: it was settled first, or its key,
// its volume or its paused lease is taken.
var ErrRefused = errors.New("the grant was refused")

// Grant is one lease, or a group of them, that is committed at one instant or not at all.
type Grant struct {
	// ID is the group's, or else the lease's.
	ID     string
	Group  bool
	Tenant string
	Leases []Lease
	// Key is the idempotency key, if any. Fingerprint identifies the request that came with it.
	Key, Fingerprint string
	Claims           []Claim
}

// group is the outcome of a group's grant. One that names no lease is a tombstone.
type group struct {
	Version int      `json:"version"`
	Tenant  string   `json:"tenant"`
	ID      string   `json:"id"`
	Leases  []string `json:"leases,omitempty"`
	// Resumed is the lease that the grant placed again.
	Resumed   string    `json:"resumed,omitempty"`
	DecidedAt time.Time `json:"decided_at"`
}

func (g group) committed() bool { return len(g.Leases) > 0 || g.Resumed != "" }

// keyUse is what an idempotency key led to.
type keyUse struct {
	Version     int    `json:"version"`
	Tenant      string `json:"tenant"`
	Grant       string `json:"grant"`
	Group       bool   `json:"group,omitempty"`
	Fingerprint string `json:"fingerprint"`
}

// Key is an idempotency key within its tenant.
type Key struct{ Tenant, Text string }

// noKey is the hash of a Key with no text.
const noKey = "none"

func (k Key) hash() string {
	if k.Text == "" {
		return noKey
	}
	sum := sha256.Sum256([]byte(k.Text))
	return hex.EncodeToString(sum[:])
}

func (k Key) path() string { return keyOf(keysDir, k.Tenant, k.hash()) }

// Grants decides whether a grant is committed, and remembers the idempotency key that led to it.
type Grants struct {
	kv        *client
	leases    *Leases
	snapshots *Snapshots
}

// Commit records a grant together with its idempotency key. After ErrRefused or an *api.Error it is not
// committed. After any other error the write may have happened, or may still happen: Settle decides.
func (gs *Grants) Commit(ctx context.Context, grant Grant) error {
	first := grant.Leases[0]
	if first.Resumed != "" {
		ops, err := gs.resumeOps(ctx, grant)
		if err != nil {
			return err
		}
		return refusal(gs.kv.write(ctx, ops...))
	}
	if first.Start != "" {
		if err := gs.snapshots.touch(ctx, first.Start); errors.Is(err, ErrNotFound) {
			return api.Errorf(api.CodeNotFound, "the snapshot was deleted during the wait")
		} else if err != nil {
			return err
		}
	}
	var ops []*consul.KVTxnOp
	var ids []string
	for _, lease := range grant.Leases {
		lease.Version, lease.KeyHash = Version, Key{grant.Tenant, grant.Key}.hash()
		op := put(keyOf(liveDir, lease.Lease.ID), 0, lease)
		if len(op.Value) > maxTxnBytes {
			return api.Errorf(api.CodeTooLarge, "env and labels take %d bytes as JSON; the limit is %d", len(op.Value), maxTxnBytes)
		}
		ops = append(ops, op)
		ids = append(ids, lease.Lease.ID)
	}
	if grant.Group {
		key := keyOf(groupsDir, grant.ID)
		if err := gs.stage(ctx, key, ops); err != nil {
			return err
		}
		ops = []*consul.KVTxnOp{put(key, 0, group{
			Version: Version, Tenant: grant.Tenant, ID: grant.ID, Leases: ids, DecidedAt: time.Now().UTC(),
		})}
	} else {
		ops = append(ops, absent(keyOf(endedDir, grant.ID)))
	}
	for _, claim := range grant.Claims {
		ops = append(ops, claim.ops(grant)...)
	}
	if grant.Key != "" {
		ops = append(ops, put(Key{grant.Tenant, grant.Key}.path(), 0, keyUse{
			Version: Version, Tenant: grant.Tenant, Grant: grant.ID, Group: grant.Group, Fingerprint: grant.Fingerprint,
		}))
	}
	return refusal(gs.kv.write(ctx, ops...))
}

// resumeOps commit a grant that places a lease again. Its group record has no leases of its own.
func (gs *Grants) resumeOps(ctx context.Context, grant Grant) ([]*consul.KVTxnOp, error) {
	next := grant.Leases[0]
	next.Version = Version
	old, err := get[Lease](ctx, gs.kv, keyOf(liveDir, next.Lease.ID))
	if err != nil {
		return nil, err
	}
	was := old.value
	if !old.exists() || !was.Phase().Allows(lifecycle.Resume) || was.Epoch+1 != next.Epoch || was.Amended != next.Amended {
		return nil, ErrRefused
	}
	outcome := group{Version: Version, Tenant: grant.Tenant, ID: grant.ID, Resumed: next.Lease.ID, DecidedAt: time.Now().UTC()}
	return []*consul.KVTxnOp{put(old.key, old.index, next), put(keyOf(groupsDir, grant.ID), 0, outcome)}, nil
}

// stage writes the leases of a group that is still undecided. No reader sees them until it is committed.
func (gs *Grants) stage(ctx context.Context, groupKey string, leases []*consul.KVTxnOp) error {
	for len(leases) > 0 {
		batch, size := []*consul.KVTxnOp{absent(groupKey)}, 0
		for len(leases) > 0 && len(batch) < maxOps && size+len(leases[0].Value) <= maxTxnBytes {
			size += len(leases[0].Value)
			batch = append(batch, leases[0])
			leases = leases[1:]
		}
		if err := refusal(gs.kv.write(ctx, batch...)); err != nil {
			return err
		}
	}
	return nil
}

// Settle says whether a grant was committed. If it was not, a tombstone makes sure that it never will be.
func (gs *Grants) Settle(ctx context.Context, grant string, isGroup bool) (committed bool, err error) {
	now := time.Now().UTC()
	if isGroup {
		err := update(ctx, gs.kv, keyOf(groupsDir, grant), func(old stored[group]) (*consul.KVTxnOp, error) {
			committed = old.value.committed()
			if old.exists() {
				return nil, nil
			}
			return put(old.key, 0, group{Version: Version, Tenant: api.DefaultTenant, ID: grant, DecidedAt: now}), nil
		})
		return committed, err
	}
	live, ended := keyOf(liveDir, grant), keyOf(endedDir, grant)
	for {
		records, err := read[Lease](ctx, gs.kv, live, ended)
		if err != nil {
			return false, err
		}
		for _, record := range records {
			if record.exists() {
				return !record.value.isTombstone(), nil
			}
		}
		tombstone := Lease{Version: Version, Tenant: api.DefaultTenant, Lease: api.Lease{ID: grant}, EndedAt: now}
		if ok, err := gs.kv.write(ctx, absent(live), put(ended, 0, tombstone)); ok || err != nil {
			return false, err
		}
	}
}

// ByKey returns the grant that an idempotency key led to, or ErrNotFound.
func (gs *Grants) ByKey(ctx context.Context, key Key) (Grant, error) {
	use, err := get[keyUse](ctx, gs.kv, key.path())
	if err != nil {
		return Grant{}, err
	}
	if !use.exists() {
		return Grant{}, fmt.Errorf("idempotency key: %w", ErrNotFound)
	}
	grant := Grant{
		ID: use.value.Grant, Group: use.value.Group, Tenant: key.Tenant, Key: key.Text, Fingerprint: use.value.Fingerprint,
	}
	ids := []string{grant.ID}
	if grant.Group {
		g, err := get[group](ctx, gs.kv, keyOf(groupsDir, grant.ID))
		if err != nil {
			return Grant{}, err
		}
		ids = g.value.Leases
	}
	if grant.Leases, err = gs.leases.readLeases(ctx, ids, map[string]bool{grant.ID: true}); err != nil {
		return Grant{}, err
	}
	if len(ids) == 0 || len(grant.Leases) < len(ids) {
		// The sweep takes a key before its leases, so this key is gone or its leases were deleted by hand.
		if _, err := gs.kv.write(ctx, remove(use)); err != nil {
			return Grant{}, err
		}
		return Grant{}, fmt.Errorf("idempotency key: %w", ErrNotFound)
	}
	return grant, nil
}

// KeysUsed says which of keys have led to a grant.
func (gs *Grants) KeysUsed(ctx context.Context, keys []Key) ([]bool, error) {
	paths := make([]string, len(keys))
	for i, key := range keys {
		paths[i] = key.path()
	}
	records, err := read[keyUse](ctx, gs.kv, paths...)
	used := make([]bool, len(records))
	for i, record := range records {
		used[i] = record.exists()
	}
	return used, err
}

// FreeKey deletes the idempotency key of a grant, so that a repeat of the request makes a new grant.
func (gs *Grants) FreeKey(ctx context.Context, grant Grant) error {
	if grant.Key == "" {
		return nil
	}
	return update(ctx, gs.kv, Key{grant.Tenant, grant.Key}.path(), func(old stored[keyUse]) (*consul.KVTxnOp, error) {
		if old.value.Grant != grant.ID {
			return nil, nil
		}
		return remove(old), nil
	})
}
