package ledger

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/paddock-rl/paddock/api"
)

// Volume is a volume as it was read. A claim on it holds only if it has not changed since.
//
// Nothing is written when a lease lets go of a volume. The record names the last writer, and a second key
// changes whenever a reader comes. From those, a new user knows which leases it must check for having ended.
type Volume struct {
	Version int        `json:"version"`
	Tenant  string     `json:"tenant"`
	Volume  api.Volume `json:"volume"`
	// Store identifies the volume_dir that has its files. The first lease decides it.
	Store  string `json:"store,omitempty"`
	Writer string `json:"writer,omitempty"`

	index   uint64
	readers stored[readers]
}

type readers struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	// Grant makes each write a change.
	Grant string `json:"grant"`
}

// Exists is false for a volume that a claim would make.
func (v Volume) Exists() bool { return v.index != 0 }

// HadReaders says whether any lease has read the volume since its last writer came.
func (v Volume) HadReaders() bool { return v.readers.exists() }

func (v Volume) key() string { return keyOf(volumesDir, v.Tenant, v.Volume.Name) }

// Volumes keeps the records of volumes.
type Volumes struct{ kv *client }

// Get reads a volume. For a name that has none, it returns one that does not exist yet.
func (vs *Volumes) Get(ctx context.Context, tenant, name string) (Volume, error) {
	marker, err := get[readers](ctx, vs.kv, keyOf(readersDir, tenant, name))
	if err != nil {
		return Volume{}, err
	}
	record, err := get[Volume](ctx, vs.kv, keyOf(volumesDir, tenant, name))
	v := record.value
	if !record.exists() {
		// The suffix keeps a new volume apart from the files of a deleted one of the same name.
		dir := "volumes/" + name + "-" + strings.ToLower(rand.Text()[:8])
		v = Volume{Version: Version, Tenant: tenant, Volume: api.Volume{Name: name, CreatedAt: time.Now().UTC(), Dir: dir}}
	}
	v.index, v.readers = record.index, marker
	return v, err
}

// List lists a tenant's volumes by name.
func (vs *Volumes) List(ctx context.Context, tenant string) ([]api.Volume, error) {
	volumes := []api.Volume{}
	err := scan(ctx, vs.kv, tenantDir(volumesDir, tenant), func(record stored[Volume]) error {
		volumes = append(volumes, record.value.Volume)
		return nil
	})
	slices.SortFunc(volumes, func(a, b api.Volume) int { return strings.Compare(a.Name, b.Name) })
	return volumes, err
}

// Create makes a volume, unless it exists.
func (vs *Volumes) Create(ctx context.Context, tenant, name string) (api.Volume, error) {
	for {
		v, err := vs.Get(ctx, tenant, name)
		if err != nil || v.Exists() {
			return v.Volume, err
		}
		if ok, err := vs.kv.write(ctx, put(v.key(), 0, v)); ok || err != nil {
			return v.Volume, err
		}
	}
}

// Delete deletes a volume's record. It returns ErrRefused if a lease has claimed it since it was read.
func (vs *Volumes) Delete(ctx context.Context, v Volume) error {
	if err := refusal(vs.kv.write(ctx, v.noNewReaders(), remove(stored[Volume]{key: v.key(), index: v.index}))); err != nil {
		return fmt.Errorf("delete volume %s: %w", v.Volume.Name, err)
	}
	return nil
}

func (v Volume) noNewReaders() *consul.KVTxnOp {
	if v.HadReaders() {
		return remove(v.readers)
	}
	return absent(v.readers.key)
}

// Claim is a grant's use of a volume whose other users were found to be gone.
type Claim struct {
	Volume   Volume
	ReadOnly bool
	// Store identifies the volume_dir of the grant's nodes.
	Store string
}

func (c Claim) ops(grant Grant) []*consul.KVTxnOp {
	v := c.Volume
	if !c.ReadOnly {
		v.Store, v.Writer = c.Store, grant.Leases[0].Lease.ID
		return []*consul.KVTxnOp{put(v.key(), v.index, v), v.noNewReaders()}
	}
	// Readers do not exclude each other, so they neither change the record nor check the marker.
	mark := put(v.readers.key, 0, readers{Version: Version, Tenant: v.Tenant, Grant: grant.ID})
	mark.Verb = consul.KVSet
	return []*consul.KVTxnOp{{Verb: consul.KVCheckIndex, Key: v.key(), Index: v.index}, mark}
}
