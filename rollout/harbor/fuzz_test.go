package harbor_test

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// FuzzConfig has a task.toml refused by name, or give limits and networks that the API takes.
func FuzzConfig(f *testing.F) {
	for _, seed := range []string{
		fullConfig, "", "[[steps]]\nname = 1979-05-27T07:32:00Z", "\xff\xfea\x00=\x001\x00",
		"[environment]\ndocker_image = 'a/b:c'\nmemory = '1.5G'\ncpus = '2'\nallow_internet = 'no'\n[verifier]\ntimeout_sec = nan",
		"environment = {docker_image = 'a', storage = '512m', os = 'Linux', gpus = 0}\nsolution.env.A = '${B}'",
		"artifacts = ['/a', {source = 'b', exclude = ['[!a]*']}]\nverifier = {environment.cpus = 2, collect = [{command = 'a'}]}",
		"metadata.paddock = {may_change = ['/a'], reward_range = [0, 1e2], reward_key = 'a', keep_verifier_effects = true}",
	} {
		f.Add(seed)
	}
	dir := f.TempDir()
	write(f, dir, files{"environment/Dockerfile": "FROM base\n", "tests/test.sh": "true\n"})
	pool := api.Egress{Allow: []string{"*", "*.org:22"}}
	f.Fuzz(func(t *testing.T, config string) {
		write(t, dir, files{"task.toml": config})
		task, err := harbor.Read(dir, lookup)
		if err != nil {
			require.ErrorContains(t, err, filepath.Base(dir))
			return
		}
		require.GreaterOrEqual(t, min(task.Needs.CPUs, task.Needs.MemoryMB, task.Needs.DiskMB), 0)
		require.Positive(t, task.Verifier.Timeout)
		for _, limit := range []time.Duration{task.Agent.Timeout, task.Verifier.Timeout} {
			require.True(t, limit == 0 || time.Millisecond <= limit && limit <= api.MaxTimeout, limit)
		}
		if check := task.Healthcheck; check != nil {
			require.True(t, check.Timeout > 0 && check.Retries >= 0 && min(check.Interval, check.StartPeriod, check.StartInterval) >= 0, check)
		}
		for _, network := range []harbor.Network{task.Network, task.Agent.Network, task.Verifier.Network} {
			granted, err := network.Within(pool)
			require.NoError(t, err)
			_, err = allow.Parse(granted.Allow)
			require.NoError(t, err)
		}
	})
}
