// Package volumes makes and deletes volumes, and holds each to one writer or any number of readers.
package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/allocator/internal/fleet"
	"github.com/paddock-rl/paddock/allocator/internal/leases"
	"github.com/paddock-rl/paddock/allocator/internal/pools"
	"github.com/paddock-rl/paddock/allocator/internal/tenants"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Volumes is the volumes of every tenant. It has no state of its own.
type Volumes struct {
	Ledger    *ledger.Ledger
	Tenants   *tenants.Directory
	Fleet     *fleet.Fleet
	Scheduler *pools.Scheduler
	Leases    *leases.Locator
	Log       hclog.Logger
}

func noSuchVolume(name string) error {
	return api.Errorf(api.CodeNotFound, "there is no volume %.128q", name)
}

// List returns a tenant's volumes.
func (vs *Volumes) List(ctx context.Context, tenant string) ([]api.Volume, error) {
	return vs.Ledger.Volumes.List(ctx, tenant)
}

// Get returns one of a tenant's volumes.
func (vs *Volumes) Get(ctx context.Context, tenant, name string) (api.Volume, error) {
	v, err := vs.Ledger.Volumes.Get(ctx, tenant, name)
	if err == nil && !v.Exists() {
		err = noSuchVolume(name)
	}
	return v.Volume, err
}

// Create makes an empty volume, unless it exists. Its first writer decides where it lives.
func (vs *Volumes) Create(ctx context.Context, tenant, name string) (api.Volume, error) {
	v, err := vs.Ledger.Volumes.Get(ctx, tenant, name)
	if err == nil {
		err = vs.checkQuota(ctx, v, 0)
	}
	if err != nil {
		return api.Volume{}, err
	}
	return vs.Ledger.Volumes.Create(ctx, tenant, name)
}

// checkQuota refuses a volume that does not exist yet, if its tenant has no room for it besides others that are new too.
func (vs *Volumes) checkQuota(ctx context.Context, v ledger.Volume, others int) error {
	quota, err := vs.Tenants.Quota(ctx, v.Tenant)
	if err != nil || quota.Volumes == nil || v.Exists() {
		return err
	}
	existing, err := vs.List(ctx, v.Tenant)
	if err == nil && int64(len(existing)+others) >= *quota.Volumes {
		err = api.Errorf(api.CodeQuota, "tenant %q may have %d volumes, which leaves no room for %q; delete one, or have the operator raise the quota",
			v.Tenant, *quota.Volumes, v.Volume.Name)
	}
	return err
}

// Delete deletes a volume that no lease has, and its files.
func (vs *Volumes) Delete(ctx context.Context, tenant, name string) error {
	v, err := vs.Ledger.Volumes.Get(ctx, tenant, name)
	if err != nil || !v.Exists() {
		return err
	}
	if err := vs.checkUnused(ctx, v, true); err != nil {
		return err
	}
	vs.Fleet.CatchUp(ctx)
	holder := vs.Scheduler.WithVolumeStore(v.Store)
	// With every node answering and none that has the files, they went with a node that was lost.
	if _, down := vs.Fleet.Count(); v.Store != "" && holder == nil && down > 0 {
		return api.Errorf(api.CodeUnavailable, "no node that has the files of volume %q answers; try again", name)
	}
	// The record goes first, so that no lease ever mounts a volume that is half deleted.
	if err := vs.Ledger.Volumes.Delete(ctx, v); errors.Is(err, ledger.ErrRefused) {
		return api.Errorf(api.CodeConflict, "a lease has just taken volume %q", name)
	} else if err != nil || holder == nil {
		return err
	}
	call, cancel := holder.Bind(context.WithoutCancel(ctx))
	defer cancel()
	if err := holder.Client.RemoveVolume(call, v.Volume.Dir); err != nil {
		vs.Log.Error("a deleted volume's files remain; remove them by hand", "node", holder.ID, "dir", v.Volume.Dir, "error", err)
	}
	return nil
}

// Mounts is the volumes of one grant.
type Mounts struct {
	Volumes []nodeapi.Volume
	// Claims make the grant's commit fail if a volume has changed hands since Find.
	Claims []ledger.Claim
	// Store is empty while none of the volumes has been written to.
	Store string
}

// Find reads the volumes that count leases ask for, and checks that they may have them. kept is for a lease
// that is placed again, which has kept its claims.
func (vs *Volumes) Find(ctx context.Context, tenant string, mounts []api.VolumeMount, count int, kept bool) (found Mounts, _ error) {
	fresh := 0
	for _, mount := range mounts {
		if count > 1 && !mount.ReadOnly {
			return found, api.Errorf(api.CodeInvalid, "volumes: %q must be read_only for a group, since a volume has one writer", mount.Name)
		}
		v, err := vs.Ledger.Volumes.Get(ctx, tenant, mount.Name)
		if err != nil {
			return found, err
		}
		if !v.Exists() && mount.ReadOnly {
			return found, noSuchVolume(mount.Name)
		}
		if !v.Exists() {
			if err := vs.checkQuota(ctx, v, fresh); err != nil {
				return found, err
			}
			fresh++
		}
		found.Store = cmp.Or(found.Store, v.Store)
		if v.Store != "" && v.Store != found.Store {
			return found, api.Errorf(api.CodeUnsatisfiable, "volumes: %q lives in another volume_dir than the rest, so no node has them all", mount.Name)
		}
		found.Volumes = append(found.Volumes, nodeapi.Volume{VolumeMount: mount, Dir: v.Volume.Dir})
		if kept {
			continue
		}
		if err := vs.checkUnused(ctx, v, !mount.ReadOnly); err != nil {
			return found, err
		}
		found.Claims = append(found.Claims, ledger.Claim{Volume: v, ReadOnly: mount.ReadOnly})
	}
	return found, nil
}

// checkUnused returns a conflict if v has a writer, or a reader where the caller needs it alone.
func (vs *Volumes) checkUnused(ctx context.Context, v ledger.Volume, alone bool) error {
	var users []ledger.Lease
	if v.Writer != "" {
		writer, err := vs.Ledger.Leases.Get(ctx, v.Writer)
		if err == nil {
			users = append(users, writer)
		} else if !errors.Is(err, ledger.ErrNotFound) {
			return err
		}
	}
	if alone && v.HadReaders() {
		readers, err := vs.Leases.Live(ctx, func(r ledger.Lease) bool {
			return r.Tenant == v.Tenant && slices.ContainsFunc(r.Request.Volumes, func(m api.VolumeMount) bool { return m.Name == v.Volume.Name })
		})
		if err != nil {
			return fmt.Errorf("look for the readers of volume %q: %w", v.Volume.Name, err)
		}
		users = append(users, readers...)
	}
	// The nodes know of an end before Consul does.
	for _, lease := range vs.Leases.Current(ctx, users) {
		if lease.State != api.StateEnded {
			return api.Errorf(api.CodeConflict, "volume %q is in use by lease %s; it can have one writer, or any number of readers",
				v.Volume.Name, lease.ID)
		}
	}
	return nil
}
