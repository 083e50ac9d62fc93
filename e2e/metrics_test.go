package e2e_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

const monitoringDir = "../deploy/monitoring"

func (c *cluster) nodeMetrics() string { return "http://" + c.Nodes[0].MetricsAddr }

func (c *cluster) scrape(t require.TestingT, base string) string {
	reply, err := http.Get(base + "/metrics")
	require.NoError(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, reply.StatusCode, "%s", text)
	return string(text)
}

func promtool(t *testing.T, stdin string, args ...string) {
	t.Helper()
	path, err := toolchain.FromEnv().DebianProgram(t.Context(), "prometheus", "usr/bin/promtool")
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), path, args...)
	cmd.Dir, cmd.Stdin = monitoringDir, strings.NewReader(stdin)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "promtool %q:\n%s", args, out)
}

func monitoringFile(t *testing.T, name string) string {
	text, err := os.ReadFile(filepath.Join(monitoringDir, name))
	require.NoError(t, err)
	return string(text)
}

func TestMonitoringFiles(t *testing.T) {
	t.Parallel()
	promtool(t, "", "check", "rules", "alerts.yml")
	promtool(t, "", "test", "rules", "alerts_test.yml")
	promtool(t, "", "check", "config", "--syntax-only", "prometheus.yml")
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(monitoringFile(t, "alerts.yml"), -1) {
		require.Contains(t, monitoringFile(t, "alerts_test.yml"), "alertname: "+alert[1]+",", "every alert is tested")
	}

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal([]byte(monitoringFile(t, "dashboard.json")), &dashboard))
	require.NotEmpty(t, dashboard.Panels)
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, panel := range dashboard.Panels {
		require.NotEmpty(t, panel.Targets)
		for j, target := range panel.Targets {
			rules += fmt.Sprintf("  - {record: query_%d_%d, expr: %q}\n", i, j, strings.ReplaceAll(target.Expr, "$__rate_interval", "5m"))
		}
	}
	path := filepath.Join(t.TempDir(), "queries.yml")
	require.NoError(t, os.WriteFile(path, []byte(rules), 0o600))
	promtool(t, "", "check", "rules", path)
}

// checkMetrics follows a lease that has run four commands, been reset, paused and resumed, and sleeps.
func checkMetrics(t *testing.T, c *cluster) {
	ctx := t.Context()
	released, paused := c.lease(t, api.LeaseRequest{}), api.PauseRequest{TTLSeconds: new(0.001)}
	require.NoError(t, c.API.Release(ctx, released.ID))
	expired := c.lease(t, api.LeaseRequest{})
	_, err := c.API.Pause(ctx, expired.ID, paused)
	require.NoError(t, err)
	eventually(t, func(t *assert.CollectT) { require.Equal(t, api.ReasonExpired, expired.view(t).Reason) })

	var ofNode, ofAllocator string
	eventually(t, func(t *assert.CollectT) {
		ofNode, ofAllocator = c.scrape(t, c.nodeMetrics()), c.scrape(t, c.Addr)
		for text, lines := range map[string][]string{
			ofNode: {
				`paddock_exec_seconds_count{runtime="gvisor"} 4`, `paddock_reset_seconds_count{runtime="gvisor"} 1`,
				`paddock_snapshot_seconds_count{runtime="gvisor"} 2`, `paddock_slots{state="warm"} 1`, `paddock_cache_templates 1`,
				`paddock_lease_ends_total{reason="released"} 1`, `paddock_lease_ends_total{reason="expired"} 0`,
			},
			ofAllocator: {
				`paddock_lease_seconds_count{pool="default"} 4`, `paddock_wait_seconds_count{pool="default"} 4`,
				`paddock_lease_ends_total{reason="released"} 0`, `paddock_lease_ends_total{reason="expired"} 1`,
			},
		} {
			for _, line := range lines {
				require.Contains(t, text, line+"\n")
			}
		}
	})
	for _, series := range []string{
		`sandboxes_taken_total{purpose="lease",warm="true"}`, `sandboxes_taken_total{purpose="lease",warm="false"}`,
		`egress_connections_total{verdict="refused"}`, "cache_hits_total", "cache_bytes",
	} {
		require.Regexp(t, "\npaddock_"+regexp.QuoteMeta(series)+" [1-9]", ofNode)
	}
	require.NotRegexp(t, `(pool|tenant|lease)="|forbidden\.test`, ofNode, "a node's metrics need no token")
	require.NotContains(t, ofAllocator, expired.ID)
	promtool(t, ofNode, "check", "metrics")
	promtool(t, ofAllocator, "check", "metrics")

	// Only an elastic pool has this one, and the test of those finds it.
	exposed := "\n" + ofNode + ofAllocator + "paddock_pool_blocked 0\n"
	for _, file := range []string{"alerts.yml", "dashboard.json"} {
		for _, name := range regexp.MustCompile(`paddock_\w+`).FindAllString(monitoringFile(t, file), -1) {
			require.True(t, strings.Contains(exposed, "\n"+name+"{") || strings.Contains(exposed, "\n"+name+" "), "%s names %s", file, name)
		}
	}
}
