package e2e_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

const tenantJob = `
job "acme" {
  namespace = "acme"
  group "slots" {
    count = 3
    task "sandbox" {
      driver = "paddock"
      config {
        pool     = "acme"
        template = "base"
      }
      resources {
        cpu        = 100
        memory     = 64
        memory_max = 512
      }
    }
  }
}`

func TestASecondTenant(t *testing.T) {
	c, ctx, dir := shared(t), t.Context(), t.TempDir()
	write := func(name, text string) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
		return filepath.Join(dir, name)
	}
	require.Contains(t, c.try(t, "paddock", "tenant", "create", "acme", "--template", "bass").Stderr, `no template "bass"`)
	require.Contains(t, c.try(t, "paddock", "tenant", "create", "acme", "--max-storage", "lots").Stderr, "like 500MB")
	c.must(t, "paddock", "tenant", "create", "acme", "--max-leases", "2", "--max-storage", "1TiB", "--template", "base")
	t.Cleanup(func() { c.must(t, "paddock", "tenant", "delete", "acme") })
	require.Contains(t, c.try(t, "paddock", "tenant", "create", "acme").Stderr, "exists")
	c.must(t, "nomad", "namespace", "apply", "acme")
	c.must(t, "nomad", "job", "run", "-detach", write("job.hcl", tenantJob))
	t.Cleanup(func() { c.must(t, "nomad", "job", "stop", "-detach", "-purge", "-namespace", "acme", "acme") })
	secret := strings.TrimSpace(c.must(t, "paddock", "token", "create", "acme", "--name", "trainer", "--ttl", "1h"))
	acme, err := api.NewClient(api.Config{Addr: c.Addr, Token: secret})
	require.NoError(t, err)
	asAcme := func(args ...string) output {
		cmd := c.command(t, "paddock", args...)
		cmd.Env = append(cmd.Env, "PADDOCK_TOKEN="+secret)
		return finish(t, cmd)
	}
	eventually(t, func(t *assert.CollectT) {
		pools, err := acme.Pools(ctx)
		require.NoError(t, err)
		require.Len(t, pools, 1)
		require.Equal(t, 3, pools[0].Slots)
	})
	lease, err := acme.CreateLease(ctx, api.LeaseRequest{})
	require.NoError(t, err)
	theirs, ours := sandbox{lease, acme}, c.lease(t, api.LeaseRequest{})
	theirs.sh(t, "echo acme >/mark")

	// Neither reaches the other's lease or snapshot, not even on the node that has both.
	kept, err := acme.CreateSnapshot(ctx, theirs.ID, api.SnapshotRequest{Name: "kept"})
	require.NoError(t, err)
	_, err = acme.Exec(ctx, ours.ID, script("true"))
	refusal(t, err, api.CodeNotFound)
	_, err = c.API.Exec(ctx, theirs.ID, script("true"))
	refusal(t, err, api.CodeNotFound)
	for _, ref := range []string{kept.ID, kept.Name} {
		_, err = c.API.Reset(ctx, ours.ID, api.ResetRequest{Snapshot: ref})
		refusal(t, err, api.CodeNotFound)
	}
	require.Contains(t, asAcme("token", "create", "acme").Stderr, "scope admin")

	// The pool has a third slot, but the quota holds for forks and resumes.
	now := new(0.0)
	fork, err := acme.Fork(ctx, theirs.ID, api.ForkRequest{Count: 1})
	require.NoError(t, err)
	_, err = acme.Fork(ctx, theirs.ID, api.ForkRequest{Count: 1, WaitSeconds: now})
	refusal(t, err, api.CodeQuota)
	_, err = acme.Pause(ctx, theirs.ID, api.PauseRequest{})
	require.NoError(t, err)
	third, err := acme.CreateLease(ctx, api.LeaseRequest{})
	require.NoError(t, err)
	_, err = acme.Resume(ctx, theirs.ID, api.ResumeRequest{WaitSeconds: now})
	refusal(t, err, api.CodeQuota)
	require.Regexp(t, `acme +2 of 2 +[0-9.]+ [kMG]B of 1099.5 GB +0 of unlimited`, asAcme("tenant", "inspect").Stdout)
	require.NoError(t, acme.Release(ctx, third.ID))
	_, err = acme.Resume(ctx, theirs.ID, api.ResumeRequest{})
	require.NoError(t, err)
	require.Equal(t, "acme\n", theirs.sh(t, "cat /mark"))

	c.must(t, "paddock", "tenant", "update", "acme", "--max-storage", "1kB")
	_, err = acme.CreateSnapshot(ctx, theirs.ID, api.SnapshotRequest{})
	refusal(t, err, api.CodeQuota)
	require.NoError(t, acme.Release(ctx, fork.Leases[0].ID))

	// With one seat left, two episodes take turns.
	results := filepath.Join(dir, "results.jsonl")
	out := asAcme("rollout", write("tasks.jsonl", `{"id":"t","verify":"true"}`), "--samples", "2", "--out", results)
	require.Zero(t, out.Code, out.Stderr)
	text, err := os.ReadFile(results)
	require.NoError(t, err)
	require.Equal(t, 2, strings.Count(string(text), `"reward":1`), string(text))
	require.NoError(t, acme.Release(ctx, theirs.ID))

	var list api.TokenList
	require.NoError(t, json.Unmarshal([]byte(c.must(t, "paddock", "token", "list", "acme", "--json")), &list))
	require.Len(t, list.Tokens, 1)
	require.Contains(t, c.must(t, "paddock", "token", "list"), "trainer")
	c.must(t, "paddock", "token", "revoke", list.Tokens[0].ID)
	require.Contains(t, asAcme("lease", "list").Stderr, "revoked")
}
