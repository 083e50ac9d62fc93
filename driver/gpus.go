package driver

import (
	"context"
	"errors"
	"fmt"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/driver/internal/runtimes"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// admit refuses a task whose GPUs cannot be handed over, and a pool that has strayed onto a GPU node.
func (n *Node) admit(ctx context.Context, spec TaskSpec) error {
	if spec.Grant.IsZero() {
		if spec.Config.Pool != "" && n.cfg.NodeClass == api.ClassGPU && !spec.Config.SpareCores {
			return errors.New(`pool: this node has the class "gpu" and the slot has no GPU; ` +
				`give the job the constraint ${node.class} != gpu, or set spare_cores and a low priority`)
		}
		return nil
	}
	if spec.Config.Runtime != runtimes.GVisor {
		return fmt.Errorf("device: the runtime %q cannot give a sandbox a device; use %q", spec.Config.Runtime, runtimes.GVisor)
	}
	if err := spec.Grant.Validate(); err != nil {
		return fmt.Errorf("device: %w", err)
	}
	if _, err := n.gpus.Resolve(ctx, spec.Grant); err != nil {
		return fmt.Errorf("%w: device: %w", ErrRetry, err)
	}
	return nil
}

// checkSaving refuses a lease on a slot with GPUs that starts from a snapshot, or counts on taking one.
func checkSaving(req nodeapi.HoldRequest, s *slot) error {
	asked := req.Request
	if s.base.HasGPUs() && (req.Start != nil || req.Resume != nil || asked.Checkpoint || asked.OnExpiry == api.OnExpiryPause) {
		return instance.ErrUnsaveable
	}
	return nil
}
