package allocator_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/api"
)

// A machine is often shut down as soon as it is drained, long before it is declared lost.
func TestALeaseThatHasLeftNeedsNothingOfItsNode(t *testing.T) {
	c := newCluster(t)
	n := c.addNode("n1", 1)
	a := c.addAllocator(core.Config{LostAfter: time.Hour})
	id := a.lease(``).ID
	n.end(id, api.ReasonDrained)
	eventually(t, func() bool { return a.pool().Leased == 0 })
	n.stop()
	eventually(t, func() bool { return a.do("GET", "/v1/leases/"+id, "").status == http.StatusOK })
}
