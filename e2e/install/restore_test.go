package install_test

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/provision"
)

// follow runs the first script under a heading of the operations page, in dir.
func (c *cluster) follow(t *testing.T, heading, dir string) {
	t.Helper()
	_, section, _ := strings.Cut(string(readFile(t, "../../docs/operations/maintenance.md")), "\n## "+heading+"\n")
	script := regexp.MustCompile("(?s)```sh\n(.*?)```").FindStringSubmatch(section)[1]
	script = strings.NewReplacer(
		provision.ConfigDir, c.server.path(provision.ConfigDir), provision.StateDir, c.server.path(provision.StateDir), "/srv/paddock", c.dir,
	).Replace(script)
	_, err := c.server.try(t, "sh", "-exc", `cd "$1"; [ ! -e "$2" ] || . "$2"
		systemctl() { shift; for unit; do "$PADDOCK_START" "$unit"; done; }
		`+script, "sh", dir, c.admin.envFile)
	require.NoError(t, err)
}

func TestBackupAndRestore(t *testing.T) {
	t.Parallel()
	s, ctx := newSite(t), t.Context()
	node := s.add(t, "cpu-1")
	c := &cluster{site: s, server: s.add(t, "server")}
	c.admin = c.server.admin()
	volumes := filepath.Join(s.dir, "volumes")
	require.NoError(t, os.Mkdir(volumes, 0o755))
	start := func() {
		require.NoError(t, c.server.provision(t, "server", "--name", "server", "--store", s.store, "--node", "cpu-1"))
		require.NoError(t, node.provision(t, "cpu", "--join", c.server.joinFile("cpu-1"), "--volume-dir", volumes))
		eventually(t, func() error { _, err := c.admin.try(t, "paddock", "pool", "list"); return err })
	}
	start()
	// With a second server in its configuration, the first would wait for that one.
	c.server.bootstrap(t, "--server", "other="+s.add(t, "other").Addr.String())
	start()
	var err error
	c.api, err = api.NewClient(api.Config{
		Addr: c.admin.variable(t, "PADDOCK_ADDR"), Token: c.admin.variable(t, "PADDOCK_TOKEN"), HTTPClient: c.server.caller(t, "", "").HTTP,
	})
	require.NoError(t, err)
	c.admin.must(t, "paddock", "template", "build", "base", "--image", "rootfs:"+smallRoot(t))
	c.admin.must(t, "vault", "kv", "put", "secret/default/py/api", "token=kept")
	c.admin.must(t, "nomad", "job", "run", "-detach", "-var=slots=3", "jobs/pool.nomad.hcl")
	c.awaitPool(t, "py", func(p api.Pool) bool { return p.Warm > 0 })
	lease := func(req api.LeaseRequest) string {
		req.Pool, req.WaitSeconds = "py", new(patience.Seconds())
		lease, err := c.api.CreateLease(ctx, req)
		require.NoError(t, err)
		return lease.ID
	}
	running, paused := lease(api.LeaseRequest{}), lease(api.LeaseRequest{Volumes: []api.VolumeMount{{Name: "data", Path: "/data"}}})
	c.sh(t, running, "echo snapshot >/tmp/x")
	c.admin.must(t, "paddock", "snapshot", "create", running, "--name", "noted")
	c.sh(t, paused, "echo sandbox >/tmp/x; echo volume >/data/x")
	c.admin.must(t, "paddock", "lease", "pause", paused)

	backup := t.TempDir()
	c.follow(t, "Backup", backup)
	for _, m := range s.machines {
		require.NoError(t, m.Kill())
	}
	require.NoError(t, devcluster.SweepNode(ctx, node.path(provision.StateDir, "nomad"), node.path(provision.StateDir, "driver")))
	for _, dir := range []string{s.store, volumes} {
		require.NoError(t, os.RemoveAll(dir))
	}
	for _, dir := range []string{c.server.path(provision.ConfigDir), c.server.path(provision.StateDir), c.server.path("log"), node.path("log")} {
		require.NoError(t, os.RemoveAll(dir))
		require.NoError(t, os.Mkdir(dir, 0o755))
	}
	c.follow(t, "Restore", backup)
	start()

	require.Equal(t, "kept", c.admin.must(t, "vault", "kv", "get", "-field=token", "secret/default/py/api"))
	c.awaitPool(t, "py", func(p api.Pool) bool { return p.Warm > 0 })
	c.admin.must(t, "paddock", "lease", "resume", paused)
	require.Equal(t, "sandbox\nvolume\n", c.sh(t, paused, "cat /tmp/x /data/x"))
	require.Equal(t, "snapshot\n", c.sh(t, lease(api.LeaseRequest{Snapshot: "noted"}), "cat /tmp/x"))
	eventually(t, func() error {
		out, err := c.admin.try(t, "paddock", "lease", "show", running)
		return errors.Join(err, expect(regexp.MustCompile(`Fault +platform`).MatchString(out), "%s", out))
	})

	c.admin.must(t, "vault", "patch", "paddock-pki/roles/api", "allowed_domains=paddock.example.com")
	require.Contains(t, c.admin.must(t, "paddock", "certs", "renew", "--role", "api", "--name", "paddock.example.com", "--dir", t.TempDir()), "is good until")
}
