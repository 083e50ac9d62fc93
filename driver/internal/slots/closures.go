package slots

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const closuresVersion = 1

// closure withholds slots from new leases because their pool is about to shrink. Its Allocs are sorted.
type closure struct {
	nodeapi.Closure
	until time.Time
}

func (c closure) covers(s *Slot) bool {
	_, found := slices.BinarySearch(c.Allocs, s.AllocID)
	return found && c.Pool == s.Pool.Name
}

func withheld(closures []closure, s *Slot) bool {
	return slices.ContainsFunc(closures, func(c closure) bool { return c.covers(s) })
}

// Closures keeps the closures that are in force, on disk and in a Table. It is safe for concurrent use.
type Closures struct {
	path  string
	table *Table

	// mu is held across writes of the file. No lease needs it, since the table has its own copy of the list.
	mu   sync.Mutex
	list []closure // replaced, never changed
}

// OpenClosures puts the closures of an earlier driver in force again, each for its whole TTL.
func OpenClosures(path string, table *Table, logger hclog.Logger) (*Closures, error) {
	var list []closure
	err := statefile.Read(path, closuresVersion, &list)
	if err != nil && !statefile.Lost(err) {
		return nil, err
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		logger.Warn("dropping a record that is damaged", "path", path, "error", err)
	}
	for i := range list {
		list[i].until = time.Now().Add(list[i].TTL)
	}
	table.withhold(list)
	return &Closures{path: path, table: table, list: list}, nil
}

// Set replaces an owner's closure of a pool, and lists its slots that are empty. The closure is on disk
// before any slot is called empty, so that the next driver does not lease that slot either.
func (c *Closures) Set(req nodeapi.Closure) (nodeapi.Closed, error) {
	if req.TTL <= 0 || req.TTL > nodeapi.ClosureTTL {
		return nodeapi.Closed{}, api.Errorf(api.CodeInvalid, "ttl must be above 0 and at most %v, not %v", nodeapi.ClosureTTL, req.TTL)
	}
	slices.Sort(req.Allocs)
	next := closure{Closure: req, until: time.Now().Add(req.TTL)}
	c.mu.Lock()
	defer c.mu.Unlock()
	list, changed := slices.Clone(c.list), true
	switch i := slices.IndexFunc(list, func(c closure) bool { return c.Owner == req.Owner && c.Pool == req.Pool }); {
	case i < 0:
		list = append(list, next)
	case list[i].Seq > req.Seq:
		return nodeapi.Closed{}, api.Errorf(api.CodeConflict, "a later closure of pool %s has overtaken this one", req.Pool)
	default:
		changed = !slices.Equal(list[i].Allocs, req.Allocs) || list[i].TTL != req.TTL
		list[i] = next
	}
	if changed {
		// Slots can open on a full disk: a stale file only closes them for a while after a restart.
		if err := statefile.Write(c.path, closuresVersion, list); err != nil && len(req.Allocs) > 0 {
			return nodeapi.Closed{}, fmt.Errorf("record the closed slots: %w", err)
		}
		c.table.withhold(list)
	}
	c.list = list
	return nodeapi.Closed{Empty: c.table.empty(next)}, nil
}

// Expire drops the closures whose owners have not repeated them in time.
func (c *Closures) Expire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	list := slices.DeleteFunc(slices.Clone(c.list), func(c closure) bool { return time.Now().After(c.until) })
	if len(list) < len(c.list) {
		_ = statefile.Write(c.path, closuresVersion, list) // as in Set
		c.list = list
		c.table.withhold(list)
	}
}

func (t *Table) withhold(closures []closure) {
	t.mu.Lock()
	before := t.closures
	t.closures = closures
	t.changedLocked()
	t.mu.Unlock()
	for _, s := range t.Running() {
		switch now := withheld(closures, s); {
		case now == withheld(before, s):
		case now:
			s.Log.Note("Closed to new leases, since Nomad may soon stop the slot")
		default:
			s.Log.Note("Open to new leases again")
		}
	}
}

// empty returns the allocations of the closure's slots that have neither a hold nor a lease.
func (t *Table) empty(c closure) (allocs []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.slots {
		if c.covers(s) && s.service != stopped && s.occupancy == free {
			allocs = append(allocs, s.AllocID)
		}
	}
	return allocs
}
