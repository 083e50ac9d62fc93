package ledger

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"reflect"
	"slices"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	// touchFor is how long, at least, touch keeps a snapshot that no lease refers to. It covers a commit.
	touchFor = 3 * callTimeout
	// touchAhead is what a touch adds to touchFor, so that the touches that soon follow have nothing to write.
	touchAhead = callTimeout
)

// ErrNameTaken says that another snapshot has the name.
var ErrNameTaken = errors.New("the name is taken")

// Snapshot is the record of a snapshot. It stays while callers can see it or a live lease refers to it,
// so deleting a snapshot only hides it.
type Snapshot struct {
	Version  int              `json:"version"`
	Tenant   string           `json:"tenant"`
	Snapshot nodeapi.Snapshot `json:"snapshot"`
	Deleted  bool             `json:"deleted,omitempty"`
	// KeepUntil holds it for a lease that is about to refer to it.
	KeepUntil time.Time `json:"keep_until"`
}

// Visible says whether callers can see the snapshot.
func (s Snapshot) Visible() bool {
	expires := s.Snapshot.ExpiresAt
	return !s.Deleted && !s.Snapshot.Hidden && (expires == nil || time.Now().Before(*expires))
}

// snapshotName points at the snapshot that had the name last. The name is free once that is not visible.
type snapshotName struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	ID      string `json:"id"`
}

// Snapshots keeps the records and the names of snapshots.
type Snapshots struct{ kv *client }

// Add records a new snapshot, and keeps it for at least keep. It returns ErrNameTaken if a
// visible one has its name.
func (ss *Snapshots) Add(ctx context.Context, tenant string, s nodeapi.Snapshot, keep time.Duration) error {
	record := Snapshot{Version: Version, Tenant: tenant, Snapshot: s, KeepUntil: time.Now().Add(max(keep, touchFor)).UTC()}
	add := put(keyOf(snapshotsDir, s.ID), 0, record)
	for {
		ops := []*consul.KVTxnOp{add}
		if s.Name != "" {
			name, holder, err := ss.named(ctx, tenant, s.Name)
			if err != nil {
				return err
			}
			if holder.exists() && holder.value.Visible() {
				return fmt.Errorf("%w by snapshot %s", ErrNameTaken, name.value.ID)
			}
			ops = append(ops, put(name.key, name.index, snapshotName{Version: Version, Tenant: tenant, ID: s.ID}))
		}
		if ok, err := ss.kv.write(ctx, ops...); ok || err != nil {
			return err
		}
		if _, err := ss.Get(ctx, s.ID); !errors.Is(err, ErrNotFound) {
			return errors.Join(err, fmt.Errorf("snapshot %s is already recorded", s.ID))
		}
	}
}

func (ss *Snapshots) named(ctx context.Context, tenant, name string) (stored[snapshotName], stored[Snapshot], error) {
	pointer, err := get[snapshotName](ctx, ss.kv, keyOf(snapshotNamesDir, tenant, name))
	if err != nil || !pointer.exists() {
		return pointer, stored[Snapshot]{}, err
	}
	record, err := get[Snapshot](ctx, ss.kv, keyOf(snapshotsDir, pointer.value.ID))
	return pointer, record, err
}

// Get returns a record by its id, visible or not, or ErrNotFound.
func (ss *Snapshots) Get(ctx context.Context, id string) (Snapshot, error) {
	return find[Snapshot](ctx, ss.kv, keyOf(snapshotsDir, id), "snapshot "+id)
}

// Find returns a tenant's visible snapshot by its id or else its name, or ErrNotFound.
func (ss *Snapshots) Find(ctx context.Context, tenant, ref string) (nodeapi.Snapshot, error) {
	record, err := get[Snapshot](ctx, ss.kv, keyOf(snapshotsDir, ref))
	found := func() bool { return record.exists() && record.value.Tenant == tenant && record.value.Visible() }
	if err == nil && !found() {
		_, record, err = ss.named(ctx, tenant, ref)
	}
	if err == nil && !found() {
		err = fmt.Errorf("snapshot %s: %w", ref, ErrNotFound)
	}
	return record.value.Snapshot, err
}

// List yields the records whose ids are above after, in order. An error is the last thing yielded.
func (ss *Snapshots) List(ctx context.Context, after string) iter.Seq2[Snapshot, error] {
	return func(yield func(Snapshot, error) bool) {
		keys, err := ss.kv.keys(ctx, snapshotsDir)
		keys = slices.DeleteFunc(keys, func(key string) bool { return after != "" && key <= keyOf(snapshotsDir, after) })
		for batch := range slices.Chunk(keys, maxOps) {
			var records []stored[Snapshot]
			if records, err = read[Snapshot](ctx, ss.kv, batch...); err != nil {
				break
			}
			for _, record := range records {
				if record.exists() && !yield(record.value, nil) {
					return
				}
			}
		}
		if err != nil {
			yield(Snapshot{}, err)
		}
	}
}

// GetMany returns the records that exist among ids.
func (ss *Snapshots) GetMany(ctx context.Context, ids []string) (map[string]Snapshot, error) {
	records, err := read[Snapshot](ctx, ss.kv, keysOf(snapshotsDir, ids)...)
	found := map[string]Snapshot{}
	for i, record := range records {
		if record.exists() {
			found[ids[i]] = record.value
		}
	}
	return found, err
}

// change writes nothing if change leaves the record as it was.
func (ss *Snapshots) change(ctx context.Context, id string, change func(*Snapshot)) error {
	return update(ctx, ss.kv, keyOf(snapshotsDir, id), func(old stored[Snapshot]) (*consul.KVTxnOp, error) {
		if !old.exists() {
			return nil, fmt.Errorf("snapshot %s: %w", id, ErrNotFound)
		}
		changed := old.value
		change(&changed)
		if reflect.DeepEqual(changed, old.value) {
			return nil, nil
		}
		return put(old.key, old.index, changed), nil
	})
}

// MarkDurable records that the store has a snapshot. It returns ErrNotFound if the record has gone.
func (ss *Snapshots) MarkDurable(ctx context.Context, id, digest string, bytes int64) error {
	return ss.change(ctx, id, func(s *Snapshot) {
		s.Snapshot.Digest, s.Snapshot.Bytes, s.Snapshot.Durable = digest, bytes, true
	})
}

// Disown records that a snapshot's node lost it before it was durable.
func (ss *Snapshots) Disown(ctx context.Context, id string) error {
	return ss.change(ctx, id, func(s *Snapshot) { s.Snapshot.NodeID = "" })
}

// Delete hides a snapshot and frees its name. It returns ErrNotFound if the record has gone.
func (ss *Snapshots) Delete(ctx context.Context, id string) error {
	return ss.change(ctx, id, func(s *Snapshot) { s.Deleted = true })
}

// touch keeps a snapshot for at least long enough to write a record that refers to it.
// It returns ErrNotFound if the record has gone.
//
// Hundreds of leases may start from one snapshot at once, and only one write to its record can win
// each round. So a snapshot that is kept for long enough already is only read.
func (ss *Snapshots) touch(ctx context.Context, id string) error {
	return ss.change(ctx, id, func(s *Snapshot) {
		if needed := time.Now().Add(touchFor).UTC(); s.KeepUntil.Before(needed) {
			s.KeepUntil = needed.Add(touchAhead)
		}
	})
}

// Release gives up the time that Add was asked to keep a snapshot for, but not what
// a touch has promised. It returns ErrNotFound if the record has gone.
func (ss *Snapshots) Release(ctx context.Context, id string) error {
	return ss.change(ctx, id, func(s *Snapshot) {
		if needed := time.Now().Add(touchFor).UTC(); s.KeepUntil.After(needed) {
			s.KeepUntil = needed
		}
	})
}

// Sweep deletes the records of snapshots that were not kept past now, that callers cannot see
// and that no live lease refers to. Nodes then drop their copies, and the store's collection their blobs.
func (ss *Snapshots) Sweep(ctx context.Context, now time.Time) error {
	// Snapshots are read before leases. A lease that starts to use one meanwhile touches it, which makes its deletion fail.
	due := map[string]stored[Snapshot]{}
	err := scan(ctx, ss.kv, snapshotsDir, func(record stored[Snapshot]) error {
		if s := record.value; !s.Visible() && s.KeepUntil.Before(now) {
			due[s.Snapshot.ID] = record
		}
		return nil
	})
	if err != nil || len(due) == 0 {
		return err
	}
	err = scan(ctx, ss.kv, liveDir, func(record stored[Lease]) error {
		delete(due, record.value.Start)
		if saved := record.value.Saved; saved != nil {
			delete(due, saved.Snapshot)
		}
		return nil
	})
	if err != nil {
		return err
	}
	var ops []*consul.KVTxnOp
	for id, record := range due {
		if name := record.value.Snapshot.Name; name != "" {
			pointer, _, err := ss.named(ctx, record.value.Tenant, name)
			if err != nil {
				return err
			}
			if pointer.value.ID == id {
				ops = append(ops, remove(pointer))
			}
		}
		ops = append(ops, remove(record))
	}
	return ss.kv.removeAll(ctx, ops)
}
