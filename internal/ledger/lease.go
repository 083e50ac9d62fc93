package ledger

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Lease is the record of a lease. While the lease is live, its node knows its state and deadline better.
type Lease struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	// Epoch rises with each placement. NodeID is empty while the lease has no slot.
	Epoch   uint64           `json:"epoch"`
	NodeID  string           `json:"node_id"`
	Group   string           `json:"group,omitempty"`
	Request api.LeaseRequest `json:"request"`
	Lease   api.Lease        `json:"lease"`
	EndedAt time.Time        `json:"ended_at,omitzero"`
	// KeyHash names the record of the first grant's idempotency key, or is noKey.
	KeyHash string `json:"key_hash,omitempty"`
	// Resumed is the grant of the present placement, unless that is the first.
	Resumed string `json:"resumed,omitempty"`
	// ResumeKey is the idempotency key of the call that made it, if that had one.
	ResumeKey string `json:"resume_key,omitempty"`
	// Start is the id of the snapshot that the lease started from.
	Start string `json:"start,omitempty"`
	// Saved is where a paused lease goes on, or the last checkpoint of one that runs.
	Saved    *nodeapi.Saved    `json:"saved,omitempty"`
	Narrowed *nodeapi.Narrowed `json:"narrowed,omitempty"`
	// Amended counts the holder's changes to a moving lease. A placement that missed one is refused.
	Amended int `json:"amended,omitempty"`
	// Build says that the allocator holds the lease for a build, outside its tenant's quota.
	Build bool `json:"build,omitempty"`
}

// Phase returns where the lease stands, as far as its record says. A failure on a node is not recorded.
func (r Lease) Phase() lifecycle.Phase { return lifecycle.OfRecord(r.Lease, r.NodeID != "", r.Ended()) }

// Overdue says whether a lease that has no node has passed its limit.
func (r Lease) Overdue() bool {
	return r.Phase().Unplaced() && !r.Lease.ExpiresAt.IsZero() && time.Now().After(r.Lease.ExpiresAt)
}

// Ended says whether the lease is over.
func (r Lease) Ended() bool { return !r.EndedAt.IsZero() }

// Placement returns the id under which the lease's present node held it.
func (r Lease) Placement() string { return cmp.Or(r.Resumed, r.Grant()) }

// Grant returns the id under which the lease was first committed.
func (r Lease) Grant() string {
	if r.Group != "" {
		return r.Group
	}
	return r.Lease.ID
}

// isTombstone says whether the record only blocks the commit of a lease that was never granted.
func (r Lease) isTombstone() bool { return r.Epoch == 0 }

// Leases reads and changes the records of leases that were granted.
type Leases struct {
	kv        *client
	snapshots *Snapshots
	// ended is as Ledger.Counting describes.
	ended func(api.Reason)
}

// Get returns the record of a lease that was granted, or ErrNotFound.
func (l *Leases) Get(ctx context.Context, id string) (Lease, error) {
	leases, err := l.readLeases(ctx, []string{id}, map[string]bool{})
	if err != nil {
		return Lease{}, err
	}
	if len(leases) == 0 {
		return Lease{}, fmt.Errorf("lease %s: %w", id, ErrNotFound)
	}
	return leases[0], nil
}

// GetMany returns the records of those of ids that were granted, by id. It reads many in each call to Consul.
func (l *Leases) GetMany(ctx context.Context, ids []string) (map[string]Lease, error) {
	leases, err := l.readLeases(ctx, ids, map[string]bool{})
	found := make(map[string]Lease, len(leases))
	for _, lease := range leases {
		found[lease.Lease.ID] = lease
	}
	return found, err
}

// readLeases returns those of ids that were granted. It notes in committed the groups that it looked up.
func (l *Leases) readLeases(ctx context.Context, ids []string, committed map[string]bool) ([]Lease, error) {
	// Batches have an even size, so a lease's two keys are read at one instant, and one that is ending is not missed.
	keys := make([]string, 0, 2*len(ids))
	for _, id := range ids {
		keys = append(keys, keyOf(liveDir, id), keyOf(endedDir, id))
	}
	return l.readGranted(ctx, keys, committed)
}

// readGranted is readLeases for the keys of records.
func (l *Leases) readGranted(ctx context.Context, keys []string, committed map[string]bool) ([]Lease, error) {
	records, err := read[Lease](ctx, l.kv, keys...)
	if err != nil {
		return nil, err
	}
	var leases []Lease
	var unknown []string
	for _, record := range records {
		lease := record.value
		if !record.exists() || lease.isTombstone() {
			continue
		}
		leases = append(leases, lease)
		if _, known := committed[lease.Group]; !known && lease.Group != "" && !lease.Ended() {
			committed[lease.Group] = false
			unknown = append(unknown, keyOf(groupsDir, lease.Group))
		}
	}
	groups, err := read[group](ctx, l.kv, unknown...)
	if err != nil {
		return nil, err
	}
	for _, g := range groups {
		if g.value.committed() {
			committed[g.value.ID] = true
		}
	}
	return slices.DeleteFunc(leases, func(r Lease) bool { return r.Group != "" && !r.Ended() && !committed[r.Group] }), nil
}

// readLive is readLeases for a caller that does not want those that have ended.
func (l *Leases) readLive(ctx context.Context, ids []string, committed map[string]bool) ([]Lease, error) {
	return l.readGranted(ctx, keysOf(liveDir, ids), committed)
}

// Range selects leases by whether they have ended, and by id.
type Range struct {
	Live, Ended bool
	// Reverse begins with the highest id.
	Reverse bool
	// After, if set, skips the ids up to and including it.
	After string
	skip  func(id string) bool
}

func (r Range) reaches(id string) bool {
	if r.Reverse && r.After != "" {
		return id < r.After
	}
	return id > r.After
}

// List yields the granted leases of every tenant in the order of their ids. An error is the last thing yielded.
func (l *Leases) List(ctx context.Context, within Range) iter.Seq2[Lease, error] {
	return func(yield func(Lease, error) bool) {
		ids, err := l.leaseIDs(ctx, within)
		if err != nil {
			yield(Lease{}, err)
			return
		}
		committed := map[string]bool{}
		readBatch, size := l.readLive, maxOps
		if within.Ended {
			readBatch, size = l.readLeases, maxOps/2
		}
		for batch := range slices.Chunk(ids, size) {
			leases, err := readBatch(ctx, batch, committed)
			if err != nil {
				yield(Lease{}, err)
				return
			}
			for _, lease := range leases {
				if wanted := lease.Ended() && within.Ended || !lease.Ended() && within.Live; wanted && !yield(lease, nil) {
					return
				}
			}
		}
	}
}

func (l *Leases) leaseIDs(ctx context.Context, within Range) ([]string, error) {
	// Leases move from the first directory to the second, so this order misses none.
	var dirs, ids []string
	if within.Live {
		dirs = append(dirs, liveDir)
	}
	if within.Ended {
		dirs = append(dirs, endedDir)
	}
	for _, dir := range dirs {
		keys, err := l.kv.keys(ctx, dir)
		if err != nil {
			return nil, err
		}
		for _, key := range keys {
			if id := idOf(dir, key); within.reaches(id) && (within.skip == nil || !within.skip(id)) {
				ids = append(ids, id)
			}
		}
	}
	slices.Sort(ids)
	if within.Reverse {
		slices.Reverse(ids)
	}
	return slices.Compact(ids), nil
}

// Booked returns the records of those leases of bookings that were granted.
func (l *Leases) Booked(ctx context.Context, bookings []Booking) ([]Lease, error) {
	var ids []string
	for _, b := range bookings {
		ids = append(ids, b.Leases...)
	}
	slices.Sort(ids)
	return l.readLeases(ctx, slices.Compact(ids), map[string]bool{})
}
