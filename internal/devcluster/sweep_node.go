package devcluster

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/paddock-rl/paddock/driver"
)

// SweepNode removes the sandboxes, cgroups and mounts of a node that no Cluster started, once its
// agent and driver are dead. dataDir is the Nomad client's, and stateDir the driver's.
func SweepNode(ctx context.Context, dataDir, stateDir string) error {
	err := errors.Join(
		driver.Purge(ctx, driver.Config{StateDir: stateDir}),
		removeTaskCgroups(ctx, entryNames(filepath.Join(dataDir, "alloc"))))
	removeSharedCgroups()
	return errors.Join(err, unmountUnder(dataDir), unmountUnder(stateDir))
}
