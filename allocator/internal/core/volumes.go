package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Volumes lists a tenant's volumes.
func (a *Allocator) Volumes(ctx context.Context, tenant string) ([]api.Volume, error) {
	return a.ledger.Volumes.List(ctx, tenant)
}

// Volume returns one of a tenant's volumes.
func (a *Allocator) Volume(ctx context.Context, tenant, name string) (api.Volume, error) {
	v, err := a.ledger.Volumes.Get(ctx, tenant, name)
	if err == nil && !v.Exists() {
		err = noSuchVolume(name)
	}
	return v.Volume, err
}

// CreateVolume makes an empty volume, unless it exists. Its first writer decides where it lives.
func (a *Allocator) CreateVolume(ctx context.Context, tenant, name string) (api.Volume, error) {
	v, err := a.ledger.Volumes.Get(ctx, tenant, name)
	if err == nil {
		err = a.checkNewVolume(ctx, v, 0)
	}
	if err != nil {
		return api.Volume{}, err
	}
	return a.ledger.Volumes.Create(ctx, tenant, name)
}

func noSuchVolume(name string) error {
	return api.Errorf(api.CodeNotFound, "there is no volume %.128q", name)
}

// DeleteVolume deletes a volume that no lease has, and its files.
func (a *Allocator) DeleteVolume(ctx context.Context, tenant, name string) error {
	v, err := a.ledger.Volumes.Get(ctx, tenant, name)
	if err != nil || !v.Exists() {
		return err
	}
	if err := a.checkUnused(ctx, v, true); err != nil {
		return err
	}
	a.fleet.catchUp(ctx)
	holder := a.fleet.withStore(v.Store)
	// With every node answering and none that has the files, they went with a node that was lost.
	if _, down := a.Nodes(); v.Store != "" && holder == nil && down > 0 {
		return api.Errorf(api.CodeUnavailable, "no node that has the files of volume %q answers; try again", name)
	}
	// The record goes first, so that no lease ever mounts a volume that is half deleted.
	if err := a.ledger.Volumes.Delete(ctx, v); errors.Is(err, ledger.ErrRefused) {
		return api.Errorf(api.CodeConflict, "a lease has just taken volume %q", name)
	} else if err != nil || holder == nil {
		return err
	}
	call, cancel := holder.bind(context.WithoutCancel(ctx))
	defer cancel()
	if err := holder.client.RemoveVolume(call, v.Volume.Dir); err != nil {
		a.log.Error("a deleted volume's files remain; remove them by hand", "node", holder.id, "dir", v.Volume.Dir, "error", err)
	}
	return nil
}

func (f *fleet) withStore(store string) *member {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.members {
		if m.up && store != "" && m.status.VolumeStore == store {
			return m
		}
	}
	return nil
}

// findVolumes reads the order's volumes, and checks that it may have them. The commit fails if they
// have changed hands since. A paused lease has kept its own.
func (a *Allocator) findVolumes(ctx context.Context, o *order) error {
	o.volumes, o.claims, o.volumeStore = nil, nil, ""
	fresh := 0
	for _, mount := range o.request.Volumes {
		if o.count > 1 && !mount.ReadOnly {
			return api.Errorf(api.CodeInvalid, "volumes: %q must be read_only for a group, since a volume has one writer", mount.Name)
		}
		v, err := a.ledger.Volumes.Get(ctx, o.key.Tenant, mount.Name)
		if err != nil {
			return err
		}
		if !v.Exists() && mount.ReadOnly {
			return noSuchVolume(mount.Name)
		}
		if !v.Exists() {
			if err := a.checkNewVolume(ctx, v, fresh); err != nil {
				return err
			}
			fresh++
		}
		if o.volumeStore = cmp.Or(o.volumeStore, v.Store); v.Store != "" && v.Store != o.volumeStore {
			return api.Errorf(api.CodeUnsatisfiable, "volumes: %q lives in another volume_dir than the rest, so no node has them all", mount.Name)
		}
		o.volumes = append(o.volumes, nodeapi.Volume{VolumeMount: mount, Dir: v.Volume.Dir})
		if o.paused != nil {
			continue
		}
		if err := a.checkUnused(ctx, v, !mount.ReadOnly); err != nil {
			return err
		}
		o.claims = append(o.claims, ledger.Claim{Volume: v, ReadOnly: mount.ReadOnly})
	}
	return nil
}

// checkUnused returns a conflict if v has a writer, or a reader where the caller needs it alone.
func (a *Allocator) checkUnused(ctx context.Context, v ledger.Volume, alone bool) error {
	var users []ledger.Lease
	if v.Writer != "" {
		writer, err := a.ledger.Leases.Get(ctx, v.Writer)
		if err == nil {
			users = append(users, writer)
		} else if !errors.Is(err, ledger.ErrNotFound) {
			return err
		}
	}
	if alone && v.HadReaders() {
		mounts := func(m api.VolumeMount) bool { return m.Name == v.Volume.Name }
		for record, err := range a.ledger.Leases.List(ctx, ledger.Range{Live: true}) {
			if err != nil {
				return fmt.Errorf("look for the readers of volume %q: %w", v.Volume.Name, err)
			}
			if record.Tenant == v.Tenant && slices.ContainsFunc(record.Request.Volumes, mounts) {
				users = append(users, record)
			}
		}
	}
	// The nodes know of an end before Consul does.
	for _, lease := range a.current(ctx, users) {
		if lease.State != api.StateEnded {
			return api.Errorf(api.CodeConflict, "volume %q is in use by lease %s; it can have one writer, or any number of readers",
				v.Volume.Name, lease.ID)
		}
	}
	return nil
}
