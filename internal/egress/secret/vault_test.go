package secret_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress/secret"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

const (
	patience = time.Minute
	tick     = 50 * time.Millisecond
	policy   = `
path "secret/data/job/*" { capabilities = ["read"] }
path "old/*" { capabilities = ["read"] }
path "rabbitmq/creds/*" { capabilities = ["read"] }
path "sys/leases/revoke/rabbitmq/creds/*" { capabilities = ["update"] }`
)

type object = map[string]any

func TestVault(t *testing.T) {
	server := toolchaintest.Vault(t)
	admin, err := api.NewClient(&api.Config{Address: "http://" + server.Addr})
	require.NoError(t, err)
	admin.SetToken(server.Token)
	write := func(t *testing.T, path string, data object) *api.Secret {
		reply, err := admin.Logical().Write(path, data)
		require.NoError(t, err)
		return reply
	}
	write(t, "sys/policy/job", object{"policy": policy})
	write(t, "sys/mounts/old", object{"type": "kv"})
	write(t, "secret/data/job/api", object{"data": object{"token": "first", "pin": 1234, "nested": object{"a": "hidden"}}})
	write(t, "secret/data/other/api", object{"data": object{"token": "theirs"}})
	t.Setenv("VAULT_TOKEN", server.Token) // must never be used

	tokenFile := filepath.Join(t.TempDir(), "vault_token")
	newToken := func(t *testing.T) string {
		token := write(t, "auth/token/create", object{"policies": "job"}).Auth.ClientToken
		require.NoError(t, os.WriteFile(tokenFile, []byte(token+"\n"), 0o600))
		return token
	}
	open := func(t *testing.T, refresh time.Duration) *secret.Vault {
		newToken(t)
		v, err := secret.Open(secret.Config{Address: admin.Address(), RefreshSeconds: refresh.Seconds()}, tokenFile, hclog.NewNullLogger())
		require.NoError(t, err)
		t.Cleanup(func() { v.Close(t.Context()) })
		return v
	}
	get := func(v *secret.Vault, path, field string) (string, error) {
		fields, err := v.Read(t.Context(), path)
		if err != nil {
			return "", err
		}
		return fields.Get(field)
	}
	must := func(t *testing.T, v *secret.Vault, path, field string) string {
		value, err := get(v, path, field)
		require.NoError(t, err)
		return value
	}

	t.Run("KV and rotation", func(t *testing.T) {
		cached, fresh := open(t, time.Hour), open(t, time.Nanosecond)
		require.Equal(t, "1234", must(t, fresh, "secret/data/job/api", "pin"))
		for _, value := range []string{"one", "two"} {
			write(t, "old/api", object{"token": value})
			write(t, "secret/data/job/rotated", object{"data": object{"token": value}})
			for _, path := range []string{"old/api", "secret/data/job/rotated"} {
				require.Equal(t, value, must(t, fresh, path, "token"))
				require.Equal(t, "one", must(t, cached, path, "token"))
			}
		}
	})

	t.Run("errors say why and hold no value", func(t *testing.T) {
		v := open(t, time.Nanosecond)
		write(t, "secret/data/job/gone", object{"data": object{"token": "hidden"}})
		_, err := admin.Logical().Delete("secret/data/job/gone")
		require.NoError(t, err)
		for _, c := range [][3]string{
			{"secret/data/other/api", "token", "denied"},
			{"secret/data/job/none", "token", "nothing at"},
			{"secret/data/job/gone", "token", "deleted"},
			{"secret/data/job/api", "tokn", `no field "tokn"`},
			{"secret/data/job/api", "nested", "not text"},
		} {
			_, err := get(v, c[0], c[1])
			require.ErrorContains(t, err, c[2])
			require.NotContains(t, err.Error(), "hidden")
		}
	})

	t.Run("the token is read at each use", func(t *testing.T) {
		v := open(t, time.Hour)
		require.Equal(t, "first", must(t, v, "secret/data/job/api", "token"))
		require.NoError(t, admin.Auth().Token().RevokeTree(newToken(t)))
		_, err := get(v, "secret/data/job/api", "token")
		require.ErrorContains(t, err, "denied")
		require.NoError(t, os.Remove(tokenFile))
		_, err = get(v, "secret/data/job/api", "token")
		require.ErrorContains(t, err, "vault block")
		require.NotContains(t, err.Error(), tokenFile)
		newToken(t)
		require.Equal(t, "first", must(t, v, "secret/data/job/api", "token"))
	})

	// Vault's RabbitMQ engine needs no more than a server that notes which users exist.
	var users sync.Map
	broker := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		if strings.HasPrefix(r.URL.Path, "/api/users/") {
			users.Store(path.Base(r.URL.Path), r.Method == http.MethodPut)
		}
		w.WriteHeader(http.StatusNoContent)
	}))
	defer broker.Close()
	exists := func(user string) bool {
		alive, _ := users.Load(user)
		return alive == true
	}
	write(t, "sys/mounts/rabbitmq", object{"type": "rabbitmq"})
	write(t, "rabbitmq/config/connection", object{"connection_uri": broker.URL, "username": "a", "password": "b", "verify_connection": false})
	write(t, "rabbitmq/roles/job", object{"tags": "management"})
	const creds = "rabbitmq/creds/job"

	t.Run("one lease for a path, revoked on Close", func(t *testing.T) {
		write(t, "rabbitmq/config/lease", object{"ttl": "1h", "max_ttl": "2h"})
		v := open(t, time.Nanosecond)
		var readers sync.WaitGroup
		for range 8 {
			readers.Go(func() { get(v, creds, "password") })
		}
		readers.Wait()
		leases, err := admin.Logical().List("sys/leases/lookup/" + creds)
		require.NoError(t, err)
		require.Len(t, leases.Data["keys"], 1)

		first := must(t, v, creds, "username")
		write(t, "sys/leases/revoke-prefix/"+creds, nil)
		second := must(t, v, creds, "username")
		require.NotEqual(t, first, second, "a lease that the operator revoked is replaced")
		require.True(t, exists(second))
		require.NoError(t, v.Close(t.Context()))
		require.False(t, exists(second))
		_, err = get(v, creds, "username")
		require.ErrorContains(t, err, "stopped")
	})

	t.Run("renewed while idle, and replaced at max_ttl", func(t *testing.T) {
		write(t, "rabbitmq/config/lease", object{"ttl": "4s", "max_ttl": "7s"})
		v := open(t, time.Hour)
		first := must(t, v, creds, "username")
		leases, err := admin.Logical().List("sys/leases/lookup/" + creds)
		require.NoError(t, err)
		id := creds + "/" + leases.Data["keys"].([]any)[0].(string)
		require.Eventually(t, func() bool {
			lease, err := admin.Sys().Lookup(id)
			return err == nil && lease.Data["last_renewal"] != nil
		}, patience, tick)
		require.Eventually(t, func() bool {
			user, err := get(v, creds, "username")
			return err == nil && user != first
		}, patience, tick)
	})

	t.Run("an engine's failure names no address", func(t *testing.T) {
		broker.Close()
		_, err := get(open(t, time.Hour), creds, "username")
		require.ErrorContains(t, err, "Vault answered 500")
		require.NotContains(t, err.Error(), "127.0.0.1")
	})

	t.Run("sealed, then down", func(t *testing.T) {
		v := open(t, time.Nanosecond)
		require.Equal(t, "first", must(t, v, "secret/data/job/api", "token"))
		require.NoError(t, admin.Sys().Seal())
		_, err := get(v, "secret/data/job/api", "token")
		require.ErrorContains(t, err, "sealed")
		server.Stop()
		_, err = get(v, "secret/data/job/api", "token")
		require.ErrorContains(t, err, "cannot reach Vault")
		require.NotContains(t, err.Error(), server.Addr)
	})
}
