package driver_test

import (
	"bytes"
	"encoding/base64"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/snapshot"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestPauseGoesThroughAnEncryptedStore(t *testing.T) {
	r, ctx, vault := newRig(t), t.Context(), toolchaintest.Vault(t)
	t.Setenv("VAULT_TOKEN", vault.Token)
	r.config.Vault.Address, r.config.StoreKey = "http://"+vault.Addr, "secret/data/store"
	client, err := r.config.Vault.Client()
	require.NoError(t, err)
	key := base64.StdEncoding.EncodeToString(bytes.Repeat([]byte{7}, 32))
	_, err = client.KVv2("secret").Put(ctx, "store", map[string]any{"current": "one", "one": key})
	require.NoError(t, err)
	r.restart(t)
	r.addSlots(t, 1)

	lease, err := r.api.CreateLease(ctx, api.LeaseRequest{})
	require.NoError(t, err)
	require.NoError(t, r.api.WriteFile(ctx, lease.ID, "/file", strings.NewReader("private"), api.WriteOptions{}))
	_, err = r.api.Pause(ctx, lease.ID, api.PauseRequest{})
	require.NoError(t, err)

	record, err := r.ledger.Leases.Get(ctx, lease.ID)
	require.NoError(t, err)
	saved, err := r.ledger.Snapshots.Get(ctx, record.Saved.Snapshot)
	require.NoError(t, err)
	keyless, err := store.Open(ctx, r.config.Store)
	require.NoError(t, err)
	_, err = snapshot.Blobs(ctx, keyless, saved.Snapshot.Digest)
	require.ErrorContains(t, err, "encrypted")
	require.NoError(t, keyless.Close())

	// Without its own copy the node has to read the store.
	require.NoError(t, r.node.Close())
	require.NoError(t, os.RemoveAll(filepath.Join(r.config.StateDir, "snapshots")))
	r.node, err = driver.Open(r.config, hclog.NewNullLogger())
	require.NoError(t, err)
	_, err = r.api.Resume(ctx, lease.ID, api.ResumeRequest{})
	require.NoError(t, err)
	body, err := r.api.ReadFile(ctx, lease.ID, "/file")
	require.NoError(t, err)
	defer body.Close()
	file, err := io.ReadAll(body)
	require.NoError(t, err)
	require.Equal(t, "private", string(file))
}
