package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/leasehttp"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

const (
	closuresFile    = "closures.json"
	closuresVersion = 1
)

// closure is a node.Closure in force. Its Allocs are sorted.
type closure struct {
	nodeapi.Closure
	until time.Time
}

// withheldLocked says whether the slot takes no new lease, because its pool is about to shrink.
func (s *slot) withheldLocked() bool {
	return slices.ContainsFunc(s.node.closures, func(c closure) bool { return c.covers(s) })
}

func (c closure) covers(s *slot) bool {
	_, found := slices.BinarySearch(c.Allocs, s.spec.AllocID)
	return found && c.Pool == s.spec.Config.Pool
}

func (n *Node) serveClosure(w http.ResponseWriter, r *http.Request) error {
	var req nodeapi.Closure
	if err := httpio.Decode(w, r, &req); err != nil {
		return err
	}
	return leasehttp.OK(w)(n.closeSlots(req))
}

// closeSlots has the closure on disk before it calls a slot empty, so that the next driver keeps its word.
func (n *Node) closeSlots(req nodeapi.Closure) (nodeapi.Closed, error) {
	if req.TTL <= 0 || req.TTL > nodeapi.ClosureTTL {
		return nodeapi.Closed{}, api.Errorf(api.CodeInvalid, "ttl must be above 0 and at most %v, not %v", nodeapi.ClosureTTL, req.TTL)
	}
	slices.Sort(req.Allocs)
	next := closure{Closure: req, until: time.Now().Add(req.TTL)}
	n.mu.Lock()
	defer n.mu.Unlock()
	closures, changed := slices.Clone(n.closures), true
	i := slices.IndexFunc(closures, func(c closure) bool { return c.Owner == req.Owner && c.Pool == req.Pool })
	switch {
	case i < 0:
		closures = append(closures, next)
	case closures[i].Seq > req.Seq:
		return nodeapi.Closed{}, api.Errorf(api.CodeConflict, "a later closure of pool %s has overtaken this one", req.Pool)
	default:
		changed, closures[i] = !slices.Equal(closures[i].Allocs, req.Allocs) || closures[i].TTL != req.TTL, next
	}
	// Slots can open on a full disk: a stale file only closes them for a while after a restart.
	if err := n.saveClosures(closures, changed); err != nil && len(req.Allocs) > 0 {
		return nodeapi.Closed{}, fmt.Errorf("record the closed slots: %w", err)
	}
	if changed {
		n.setClosuresLocked(closures)
	} else {
		n.closures = closures
	}
	var reply nodeapi.Closed
	for _, s := range n.slots {
		if next.covers(s) && s.running() && s.hold == nil && s.lease == nil {
			reply.Empty = append(reply.Empty, s.spec.AllocID)
		}
	}
	return reply, nil
}

func (n *Node) setClosuresLocked(closures []closure) {
	was := map[*slot]bool{}
	for _, s := range n.slots {
		was[s] = s.withheldLocked()
	}
	n.closures = closures
	for s, before := range was {
		switch now := s.withheldLocked(); {
		case now == before || !s.running():
		case now:
			s.note("Closed to new leases, since Nomad may soon stop the slot")
		default:
			s.note("Open to new leases again")
		}
	}
	n.changedLocked()
}

func (n *Node) saveClosures(closures []closure, changed bool) error {
	if !changed {
		return nil
	}
	return statefile.Write(n.dir(closuresFile), closuresVersion, closures)
}

func (n *Node) loadClosures() error {
	err := statefile.Read(n.dir(closuresFile), closuresVersion, &n.closures)
	if err != nil && !statefile.Lost(err) {
		return err
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		n.log.Warn("dropping a record that is damaged", "name", closuresFile, "error", err)
	}
	for i := range n.closures {
		n.closures[i].until = time.Now().Add(n.closures[i].TTL)
	}
	return nil
}

// lapseClosures opens the slots of a shrink that nobody is carrying on.
func (n *Node) lapseClosures() {
	n.mu.Lock()
	defer n.mu.Unlock()
	standing := slices.DeleteFunc(slices.Clone(n.closures), func(c closure) bool { return time.Now().After(c.until) })
	if len(standing) < len(n.closures) {
		_ = n.saveClosures(standing, true) // as in closeSlots
		n.setClosuresLocked(standing)
	}
}
