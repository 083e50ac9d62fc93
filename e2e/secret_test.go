package e2e_test

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress"
)

// carelessTask asks Nomad for every token in every place that it can put one.
const carelessTask = `
vault {}
identity {
  env  = true
  file = true
}
identity {
  name = "extra"
  aud  = ["extra"]
  env  = true
  file = true
}
env {
  KEPT     = "kept"
  COPIED   = "${VAULT_TOKEN}"
  EMBEDDED = "Bearer ${NOMAD_TOKEN} ${NOMAD_TOKEN_extra}"
}
resources {
  cpu    = 10
  memory = 256
}
`

// tokenSurvey prints the environment of every process, and the name of each socket or token among the files.
const tokenSurvey = `cat /proc/[0-9]*/environ | tr '\0' '\n'
find / \( -path /proc -o -path /sys -o -path /usr -o -path /var/lib \) -prune -o \( -type s -o -name '*.sock' -o -name '*_token' -o -name '*.jwt' \) -printf 'found %p\n'`

// tokens returns what Nomad gave a carelessTask. They lie beside api.sock, and stand in for it where
// the cluster's path is too long for Nomad to make the socket.
func (a allocation) tokens(t *testing.T) (tokens []string) {
	t.Helper()
	dir := filepath.Join(a.c.Nodes[0].DataDir, "alloc", a.id, "task", "secrets")
	for _, name := range []string{"vault_token", "nomad_token", "nomad_extra.jwt"} {
		token, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		tokens = append(tokens, string(token))
	}
	return tokens
}

func requireNoTokens(t *testing.T, surveyed string, tokens []string) {
	t.Helper()
	require.Contains(t, surveyed, "KEPT=kept")
	for _, text := range append([]string{"found /", "api.sock", "COPIED=hv", "EMBEDDED=Bearer ey"}, tokens...) {
		require.NotContains(t, surveyed, text)
	}
}

// newBroker mounts Vault's RabbitMQ engine with one role, and returns the users that it has made and not removed.
func newBroker(t *testing.T, c *cluster, mount, role string) *sync.Map {
	t.Helper()
	var users sync.Map
	broker := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user := path.Base(r.URL.Path); r.Method == http.MethodDelete {
			users.Delete(user)
		} else if strings.HasPrefix(r.URL.Path, "/api/users/") {
			users.Store(user, true)
		}
		w.WriteHeader(http.StatusNoContent)
	}))
	t.Cleanup(broker.Close)
	c.vaultWrite(t, "sys/mounts/"+mount, map[string]any{"type": "rabbitmq"})
	t.Cleanup(func() { c.must(t, "vault", "secrets", "disable", mount) })
	c.vaultWrite(t, mount+"/config/connection", map[string]any{"connection_uri": broker.URL, "username": "a", "password": "b", "verify_connection": false})
	c.vaultWrite(t, mount+"/config/lease", map[string]any{"ttl": "1h", "max_ttl": "2h"})
	c.vaultWrite(t, mount+"/roles/"+role, map[string]any{"tags": "management"})
	return &users
}

func TestSecretsOfAPool(t *testing.T) {
	const pool, own = "secrets", "secret/data/default/testsecretsofapool/"
	c, u := shared(t), newUpstream(t)
	token, first := c.newSecret(t, own+"api"), c.newSecret(t, own+"rotated")
	theirs, unread := c.newSecret(t, "secret/data/default/another/api"), c.newSecret(t, own+"unread")
	users := newBroker(t, c, "broker", "default.testsecretsofapool")
	c.vaultWrite(t, "broker/roles/default.another", map[string]any{"tags": "management"})
	a := c.runTask(t, "service", carelessTask+fmt.Sprintf("config {\npool = %q\n%s}", pool, u.blocks(
		[3]string{"API_TOKEN", own + "api", "token"},
		[3]string{"ROTATED", own + "rotated", "token"},
		[3]string{"UNREAD", own + "unread", "token"},
		[3]string{"THEIRS", "secret/data/default/another/api", "token"},
		[3]string{"DYNAMIC", "broker/creds/default.testsecretsofapool", "username"},
		[3]string{"THEIR_DYNAMIC", "broker/creds/default.another", "username"},
	)))
	c.awaitIdle(t, pool, 1)
	s := c.lease(t, api.LeaseRequest{Pool: pool})
	placeholder, stars := egress.Placeholder("API_TOKEN"), strings.Repeat("*", len(token))
	basic := base64.StdEncoding.EncodeToString([]byte("me:" + token))
	sent := func(t *testing.T, variable string) string {
		s.sh(t, u.bearer(variable))
		credentials := u.take()
		require.Len(t, credentials, 1)
		return strings.TrimPrefix(credentials[0], "Bearer ")
	}
	// unavailable checks a request whose secret cannot be had.
	unavailable := func(t *testing.T, variable, reason string) {
		result := s.exec(t, script(u.bearer(variable)+" -w '%{http_code}'"))
		require.Regexp(t, "^paddock: secret "+variable+" is unavailable: .*"+reason+".*\n502$", result.Stdout)
		require.NotContains(t, result.Stdout, "127.0.0.1")
		require.Empty(t, u.take())
		codes := []string{egress.DisturbedSecretUnavailable}
		require.Equal(t, codes, result.Disturbed)
		require.Equal(t, codes, s.view(t).Disturbed)
		s.awaitRecord(t, u.API+" failed .*secret "+variable+" .*"+reason)
	}

	// The old value grows stale while other things are tested.
	require.Equal(t, first, sent(t, "ROTATED"))
	second := c.newSecret(t, own+"rotated")

	t.Run("its own host gets the value, and the guest a mask", func(t *testing.T) {
		require.Equal(t, placeholder+"\n", s.sh(t, "echo $API_TOKEN"))
		for _, version := range []string{"1.1", "2"} {
			reply := s.sh(t, u.bearer("API_TOKEN")+" -i --http"+version)
			require.Regexp(t, "^HTTP/"+version+" 200", reply)
			require.Contains(t, reply, "cho: Bearer "+stars)
			require.Contains(t, reply, "got [Bearer "+stars+"]")
		}
		reply := s.sh(t, "curl -sSi -u me:$API_TOKEN https://"+u.API+" | tee /reply")
		require.Contains(t, reply, "got [me:"+stars+"]")
		require.NotContains(t, reply, basic)
		require.Equal(t, []string{"Bearer " + token, "Bearer " + token, "me:" + token}, u.take())
		s.awaitRecord(t, u.API+` allowed \[API_TOKEN\]`)
	})

	t.Run("another host does not", func(t *testing.T) {
		ca, err := os.ReadFile(u.CAFile)
		require.NoError(t, err)
		s.write(t, "/ca.pem", string(ca))
		s.sh(t, `curl -fsS --cacert /ca.pem -H "Authorization: Bearer $API_TOKEN" https://`+u.Other)
		require.Contains(t, s.sh(t, u.bearer("API_TOKEN")+" -w '%{http_code}' -H 'Host: "+u.Other+"'"), "\n421")
		require.Equal(t, []string{"Bearer " + placeholder}, u.take())
		require.Empty(t, s.view(t).Disturbed)
	})

	t.Run("another job's secret is denied", func(t *testing.T) {
		unavailable(t, "THEIRS", "denied")
		unavailable(t, "THEIR_DYNAMIC", "denied")
	})

	t.Run("no value or token is anywhere", func(t *testing.T) {
		tokens := a.tokens(t)
		requireNoTokens(t, s.sh(t, tokenSurvey), tokens)

		// Texts that must be found show that the search sees into each place.
		inMemory, onDisk := rand.Text(), rand.Text()
		s.sh(t, fmt.Sprintf("echo %s > /canary; env X=%s sleep 900 &", onDisk, inMemory))
		secrets := []string{token, basic, first, theirs}
		found := newSearch(slices.Concat(secrets, tokens, []string{inMemory, onDisk, s.ID, own})...)
		found.sandboxes(c)
		require.True(t, found.has("sandbox process", inMemory))
		diff, err := c.API.Diff(t.Context(), s.ID)
		require.NoError(t, err)
		defer diff.Close()
		files, err := io.ReadAll(diff)
		require.NoError(t, err)
		found.text("files", string(files))
		require.True(t, found.has("files", onDisk))
		s.snapshot(t, api.SnapshotRequest{})
		found.tree(t, "checkpoint", filepath.Join(c.Nodes[0].StateDir, "snapshots"))
		require.True(t, found.has("checkpoint", inMemory) && found.has("checkpoint", onDisk))

		found.text("Consul", c.must(t, "consul", "kv", "get", "-recurse"))
		require.True(t, found.has("Consul", s.ID))
		for _, route := range []string{"job/testsecretsofapool", "job/testsecretsofapool/submission?version=0", "allocation/" + a.id} {
			var reply any
			_, err := a.client.Raw().Query("/v1/"+route, &reply, nil)
			require.NoError(t, err)
			found.text("Nomad "+route, fmt.Sprint(reply))
		}
		require.True(t, found.has("Nomad", own))
		// Every log, and the data of Consul, Nomad and the node, with its templates' snapshots.
		found.tree(t, "disk", c.Dir)
		require.True(t, found.has("disk "+c.Nodes[0].StateDir, s.ID) && found.has("disk "+c.Nodes[0].DataDir, tokens[0]))

		for _, secret := range secrets {
			require.Empty(t, found.found[secret])
		}
		for _, token := range tokens {
			for _, place := range []string{"sandbox", "files", "checkpoint", "Consul", "disk " + c.Nodes[0].StateDir, "disk " + filepath.Dir(c.Vault.LogPath)} {
				require.False(t, found.has(place, token), "%s", found.found[token])
			}
		}
	})

	t.Run("a rotated value comes into use", func(t *testing.T) {
		require.EventuallyWithT(t, func(collect *assert.CollectT) {
			_, err := c.API.Exec(t.Context(), s.ID, script(u.bearer("ROTATED")))
			require.NoError(collect, err)
			require.Equal(collect, []string{"Bearer " + second}, u.take())
		}, patience, time.Second)
	})

	t.Run("Vault is sealed, down, and back", func(t *testing.T) {
		func() {
			defer func() {
				_ = c.Vault.Kill(os.Kill) // it may be down already
				require.NoError(t, c.Vault.Start(t.Context()))
			}()
			s.reset(t)
			c.vaultWrite(t, "sys/seal", nil)
			unavailable(t, "UNREAD", "sealed")
			require.Empty(t, s.reset(t).Disturbed)
			require.NoError(t, c.Vault.Kill(os.Kill))
			unavailable(t, "UNREAD", "cannot reach Vault")
			require.Empty(t, s.exec(t, script("curl -fsS https://"+u.API)).Disturbed, "a request with no secret needs no Vault")
			require.Equal(t, []string{""}, u.take())
		}()
		require.Equal(t, unread, sent(t, "UNREAD"))
	})

	t.Run("the job's policy lets a dynamic secret be renewed and revoked", func(t *testing.T) {
		user := sent(t, "DYNAMIC")
		_, exists := users.Load(user)
		require.True(t, exists)
		leases := "broker/creds/default.testsecretsofapool/"
		id := leases + strings.Fields(c.must(t, "vault", "list", "sys/leases/lookup/"+leases))[2]
		asJob := func(args ...string) output {
			cmd := c.command(t, "vault", args...)
			cmd.Env = append(cmd.Env, "VAULT_TOKEN="+a.tokens(t)[0])
			return finish(t, cmd)
		}
		out := asJob("lease", "renew", id)
		require.Zero(t, out.Code, out.Stderr)
		require.Contains(t, asJob("write", "sys/leases/revoke/"+id, "lease_id=broker/creds/default.another/x").Stderr, "permission denied")

		c.must(t, "nomad", "job", "stop", "-detach", "testsecretsofapool")
		eventually(t, func(t *assert.CollectT) {
			_, exists := users.Load(user)
			require.False(t, exists)
		})
	})
}

func TestSecretOfABatchTask(t *testing.T) {
	const path = "secret/data/default/testsecretofabatchtask/api"
	c, u := shared(t), newUpstream(t)
	token := c.newSecret(t, path)
	commands := fmt.Sprintf("%s; curl -s %s; echo \" exit $?\"\n%s\necho surveyed; until [ -e /local/stop ]; do sleep .05; done", u.bearer("API_TOKEN"), u.Plain, tokenSurvey)
	a := c.runTask(t, "batch", carelessTask+fmt.Sprintf("config {\ncommand = \"bash\"\nargs = [\"-c\", %q]\n%s}", commands, u.blocks([3]string{"API_TOKEN", path, "token"})))
	a.awaitOutput(t, "surveyed\n")
	require.Contains(t, a.stdout(t), fmt.Sprintf("got [Bearer %s] exit %d\n", strings.Repeat("*", len(token)), curlNoSuchHost))
	require.Equal(t, []string{"Bearer " + token}, u.take())
	tokens := a.tokens(t)
	requireNoTokens(t, a.stdout(t), tokens)

	found := newSearch(append(tokens, token, "KEPT=kept")...)
	found.sandboxes(c)
	require.Len(t, found.found, 1, "%v", found.found)
	require.True(t, found.has("sandbox", "KEPT=kept"))

	require.NoError(t, os.WriteFile(filepath.Join(c.Nodes[0].DataDir, "alloc", a.id, "task", "local", "stop"), nil, 0o644))
	require.False(t, a.await(t, "dead").Failed, a.history(t))
}

func TestSecretNeedsAVaultBlock(t *testing.T) {
	a := shared(t).runTask(t, "batch", "config {\ncommand = \"true\"\n"+newUpstream(t).blocks([3]string{"X", "secret/data/x", "token"})+"}")
	require.True(t, a.await(t, "dead").Failed)
	require.Contains(t, a.history(t), "needs a vault block")
}
