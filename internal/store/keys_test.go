package store_test

import (
	"bytes"
	"encoding/base64"
	"os"
	"path/filepath"
	"testing"

	vault "github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestEncryption(t *testing.T) {
	server := toolchaintest.Vault(t)
	client, err := vault.NewClient(&vault.Config{Address: "http://" + server.Addr})
	require.NoError(t, err)
	client.SetToken(server.Token)
	client.SetMaxRetries(0)

	const path = "secret/data/store"
	encrypted := store.Encrypted(client, path)
	one, two := base64.StdEncoding.EncodeToString(noise(32)), base64.StdEncoding.EncodeToString(noise(33)[1:])
	write := func(t *testing.T, fields map[string]any) {
		_, err := client.Logical().WriteWithContext(t.Context(), path, map[string]any{"data": fields})
		require.NoError(t, err)
	}

	t.Run("a bad secret is named", func(t *testing.T) {
		_, err := store.Open(t.Context(), t.TempDir(), encrypted)
		require.ErrorContains(t, err, "no such secret")
		for want, fields := range map[string]map[string]any{
			`"a" must hold 32 bytes`: {"current": "a", "a": "hunter22"},
			`"current" must name`:    {"a": one},
		} {
			write(t, fields)
			_, err := store.Open(t.Context(), t.TempDir(), encrypted)
			require.ErrorIs(t, err, store.ErrKey)
			require.ErrorContains(t, err, want)
			require.NotContains(t, err.Error(), "hunter22")
		}
	})

	t.Run("content is hidden, and plain blobs stay readable", func(t *testing.T) {
		write(t, map[string]any{"current": "a", "a": one})
		dir := t.TempDir()
		plain, secret := open(t, dir), open(t, dir, encrypted)
		shows := func(s *store.Store, content []byte) bool {
			object, err := os.ReadFile(filepath.Join(dir, objectName(put(t, s, content))))
			require.NoError(t, err)
			requireHolds(t, secret, content)
			return bytes.Contains(object, content[100:132])
		}
		require.True(t, shows(plain, noise(200_000)))
		require.False(t, shows(secret, noise(200_001)))
		put(t, secret, nil)
		requireHolds(t, secret, nil)
		_, err := get(t, plain, digestOf(noise(200_001)))
		require.ErrorIs(t, err, store.ErrKey)
		requireDamageShows(t, secret, dir)
	})

	t.Run("files are hidden too", func(t *testing.T) {
		write(t, map[string]any{"current": "a", "a": one})
		dir := t.TempDir()
		testFiles(t, open(t, dir, encrypted), ".age")
		object, err := os.ReadFile(filepath.Join(dir, "notes/b/x.age"))
		require.NoError(t, err)
		require.NotContains(t, string(object), "notes/b/x")
		_, err = open(t, dir).OpenFile(t.Context(), "notes/b/x.age")
		require.ErrorIs(t, err, store.ErrKey)
	})

	t.Run("rotation", func(t *testing.T) {
		write(t, map[string]any{"current": "a", "a": one})
		dir := t.TempDir()
		before := open(t, dir, encrypted)
		old := put(t, before, noise(1))
		write(t, map[string]any{"current": "b", "a": one, "b": two})
		after := open(t, dir, encrypted)
		put(t, after, noise(2))
		requireHolds(t, after, noise(1))
		requireHolds(t, before, noise(2))

		for want, fields := range map[string]map[string]any{
			`has no key "a"`:           {"current": "b", "b": two},
			`key "a" does not open it`: {"current": "a", "a": two},
		} {
			write(t, fields)
			_, err := get(t, open(t, dir, encrypted), old)
			require.ErrorIs(t, err, store.ErrKey)
			require.NotErrorIs(t, err, store.ErrCorrupt)
			require.ErrorContains(t, err, want)
		}
	})

	t.Run("KV version 1", func(t *testing.T) {
		require.NoError(t, client.Sys().MountWithContext(t.Context(), "old", &vault.MountInput{Type: "kv"}))
		_, err := client.Logical().WriteWithContext(t.Context(), "old/store", map[string]any{"current": "a", "a": one})
		require.NoError(t, err)
		s := open(t, t.TempDir(), store.Encrypted(client, "old/store"))
		put(t, s, noise(1))
		requireHolds(t, s, noise(1))
	})

	t.Run("without Vault, nothing is written plain", func(t *testing.T) {
		write(t, map[string]any{"current": "a", "a": one})
		s := open(t, t.TempDir(), encrypted)
		server.Stop()
		put(t, s, noise(1))
		requireHolds(t, s, noise(1))
		_, err := open(t, t.TempDir(), encrypted, store.Lazy()).Put(t.Context(), bytes.NewReader(nil))
		require.ErrorIs(t, err, store.ErrKey)
	})
}
