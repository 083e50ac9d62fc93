package driver

import (
	"fmt"
	"net/http"

	"github.com/paddock-rl/paddock/driver/internal/leasehttp"
	"github.com/paddock-rl/paddock/internal/httpio"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/trajectory"
)

func (n *Node) openSpool(blobs *store.Store) error {
	if n.cfg.DisableTrajectories {
		return nil
	}
	spool, err := trajectory.OpenSpool(trajectory.SpoolConfig{
		Dir: n.dir("trajectories"), Archive: trajectory.Archive{Store: blobs}, Logger: n.log,
		CheckStore: n.requireStore, PlacementBytes: int64(n.cfg.TrajectoryMB) << 20,
	})
	if err != nil {
		return fmt.Errorf("state_dir: %w", err)
	}
	n.host.Spool, n.closers = spool, append(n.closers, func() error { spool.Close(); return nil })
	return nil
}

func (n *Node) serveUnsent(w http.ResponseWriter, r *http.Request) error {
	var route nodeapi.Route
	if err := httpio.Decode(w, r, &route); err != nil {
		return err
	}
	stays, err := n.host.Spool.Unsent(route.Tenant, route.ID)
	return leasehttp.OK(w)(nodeapi.Unsent{Placements: stays}, err)
}
