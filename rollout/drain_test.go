package rollout_test

import (
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/lifecycle"
	"github.com/paddock-rl/paddock/rollout"
)

func TestADrainJustBeforeTheLeaseIsReadChangesNoResult(t *testing.T) {
	for fields, want := range map[string]rollout.Status{`"verify":"true"`: rollout.StatusOK, `"verify":"die"`: rollout.StatusSandboxBroken} {
		synctest.Test(t, func(t *testing.T) {
			c := newCluster(1)
			c.before = func(r *http.Request, s *sandbox) error {
				switch {
				case s == nil:
				case r.Method != http.MethodGet || !strings.HasSuffix(r.URL.Path, s.lease.ID):
					if s.lease.Moving() {
						s.lose(api.StateRunning, "")
					}
				case s.lease.State == api.StateFailed:
					s.lease = asEnded(s.lease, api.ReasonDrained)
				case s.lease.State == api.StateRunning:
					s.lease.State, s.lease.Reason = api.StatePaused, api.ReasonDrained
				}
				return nil
			}
			got := c.runOne(t, fields)
			require.Equal(t, []any{want, 1}, []any{got.Status, got.Attempts})
		})
	}
}

func asEnded(lease api.Lease, reason api.Reason) api.Lease {
	lease, err := lifecycle.Apply(lease, lifecycle.End, reason, "")
	if err != nil {
		panic(err)
	}
	return lease
}
