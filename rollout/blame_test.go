package rollout_test

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout"
)

type episodeCase struct {
	name, fields string
	status       rollout.Status
	reward       *float64
}

var (
	zero, one = new(0.0), new(1.0)
	hidden    = `"verify_files":{"/t":"test"},"verify":"expect /t test; expect /a right"`
)

var episodes = []episodeCase{
	{"right", `"steps":["write /a right"],` + hidden, rollout.StatusOK, one},
	{"wrong", `"steps":["write /a wrong"],` + hidden, rollout.StatusOK, zero},
	{"failing steps go on", `"steps":["false","loop","","write /a right"],` + hidden, rollout.StatusOK, one},
	{"files under cwd", `"cwd":"/w","user":"user","files":{"a":"x"},"verify":"expect /w/a x"`, rollout.StatusOK, one},
	{"tests are hidden", `"steps":["expect /t test; write /a right"],"verify_files":{"/t":"test"},"verify":"false"`, rollout.StatusOK, zero},
	{"reward file wins", `"verify":"write ` + reward + ` 0.25; false"`, rollout.StatusOK, new(0.25)},
	{
		"each phase has its network", `"egress":{"allow":[]},"steps":["write /a right; reaches; daemon"],` +
			`"verify_egress":{"allow":["judge"]},"verify":"reaches judge; expect /a right"`, rollout.StatusOK, one,
	},
	{
		"steps have the pool's network", `"steps":["write /a right; reaches mirror judge"],` +
			`"verify_egress":{"allow":[]},"verify":"reaches; expect /a right"`, rollout.StatusOK, one,
	},
	{"network past the ceiling", `"steps":["die"],"verify_egress":{"allow":["outside"]},"verify":"true"`, rollout.StatusInvalidTask, nil},
	{"verify loops", `"verify":"write ` + reward + ` 1; loop"`, rollout.StatusVerifyTimeout, zero},
	{"step kills", `"steps":["die","false"],` + hidden, rollout.StatusSandboxBroken, zero},
	{"verify kills", `"verify":"die"`, rollout.StatusSandboxBroken, zero},
	{"full disk", `"steps":["fill"],` + hidden, rollout.StatusSandboxBroken, zero},
	{"reward out of range", `"verify":"write ` + reward + ` 5"`, rollout.StatusRewardOutOfRange, zero},
	{"reward in range", `"reward_range":[0,10],"verify":"write ` + reward + ` 5"`, rollout.StatusOK, new(5.0)},
	{"first step refused", `"steps":["refused"],"verify":"true"`, rollout.StatusSandboxBroken, zero},
	{"any step refused", `"steps":["true"],"timeout_seconds":7200,"verify":"true"`, rollout.StatusInvalidTask, nil},
	{"broken verifier", `"steps":["true","true"],"verify":"misspelt"`, rollout.StatusInvalidTask, nil},
	{"unwritable file", `"files":{"/proc/x":""},"verify":"true"`, rollout.StatusInvalidTask, nil},
	{"unknown image", `"image":"missing:1","verify":"true"`, rollout.StatusInvalidTask, nil},
	{"unknown template", `"template":"missing","verify":"true"`, rollout.StatusInvalidTask, nil},
	{"unknown user", `"user":"ghost","verify":"true"`, rollout.StatusInvalidTask, nil},
	{"unknown verify_user", `"verify_user":"ghost","verify":"true"`, rollout.StatusInvalidTask, nil},
}

func TestEpisodes(t *testing.T) {
	for _, want := range episodes {
		t.Run(want.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				got := newCluster(1).runOne(t, want.fields)
				require.Equal(t, want.status, got.Status)
				require.Equal(t, want.reward, got.Reward)
				require.Equal(t, 1, got.Attempts)
				require.Equal(t, want.status == rollout.StatusOK, got.Error == nil)
			})
		})
	}
}

func TestAStepThatCannotBeSentFails(t *testing.T) {
	for step, why := range map[string]string{
		`echo \u0000`: "NUL", "caf\xe9": "not UTF-8", `\ud800`: "surrogate", `\udc00\ud800x`: "surrogate", "": "blank", ` \n\t`: "blank",
		strings.Repeat("x", api.MaxCommandBytes+1): "the limit is", strings.Repeat("x", api.MaxRequestBytes+1): "the limit is",
	} {
		synctest.Test(t, func(t *testing.T) {
			got := newCluster(1).runOne(t, `"steps":["`+step+`","write /b \ufffd\ud83d\ude00"],`+hidden)
			require.Equal(t, []any{rollout.StatusOK, zero, 1}, []any{got.Status, got.Reward, got.Attempts}, why)
			require.Equal(t, []int{126, 0}, []int{*got.Steps[0].ExitCode, *got.Steps[1].ExitCode}, why)
			require.Contains(t, got.Steps[0].Stderr, why)
		})
	}
}

// faults are ours. Each strikes at one call, and returns how that call fails. Those
// that the guest could notice also spoil the sandbox, so that a missed one shows as a wrong reward.
var faults = map[string]func(*sandbox) error{
	"crash":     func(s *sandbox) error { s.lose(api.StateFailed, api.ReasonRuntimeCrashed); return nil },
	"node lost": func(s *sandbox) error { s.lose(api.StateEnded, api.ReasonNodeLost); return nil },
	"expired":   func(s *sandbox) error { s.lose(api.StateEnded, api.ReasonExpired); return nil },
	"rolled back": func(s *sandbox) error {
		s.lease.State, s.lease.RolledBack = api.StatePaused, &api.Rollback{}
		return nil
	},
	"node out of disk": func(s *sandbox) error {
		s.full, s.lease.Disturbed = true, []string{api.DisturbedNodeOutOfDisk}
		return nil
	},
	"node out of memory": func(s *sandbox) error {
		s.lose(api.StateFailed, api.ReasonGuestDied)
		s.lease.Disturbed = []string{api.DisturbedNodeOutOfMemory}
		return nil
	},
	"disturbed result": func(s *sandbox) error { s.disturbResult = true; return nil },
	"dropped":          func(*sandbox) error { return errors.New("connection reset") },
	"unavailable":      func(*sandbox) error { return api.Errorf(api.CodeUnavailable, "restarting") },
	"quota":            func(*sandbox) error { return api.Errorf(api.CodeQuota, "the tenant has all it may") },
	"unknown code":     func(*sandbox) error { return &api.Error{Code: "novel", Message: "new"} },
}

// inject strikes at the nth call to any lease, for each n in strikes. A release is spared.
func inject(c *cluster, strikes map[int]string) (calls *int) {
	calls = new(0)
	c.before = func(r *http.Request, s *sandbox) error {
		if s == nil || (r.Method == http.MethodDelete && strings.HasSuffix(r.URL.Path, s.lease.ID)) {
			return nil
		}
		*calls++
		if name, ok := strikes[*calls]; ok {
			return faults[name](s)
		}
		return nil
	}
	return calls
}

func TestOneFaultAnywhereChangesNoResult(t *testing.T) {
	for _, want := range episodes {
		synctest.Test(t, func(t *testing.T) {
			clean := newCluster(1)
			calls := inject(clean, nil)
			clean.runOne(t, want.fields)
			for name := range faults {
				for n := 1; n <= *calls; n++ {
					c := newCluster(1)
					inject(c, map[int]string{n: name})
					got := c.runOne(t, want.fields)
					require.Equal(t, want.status, got.Status, "%s: %s at call %d", want.name, name, n)
					require.Equal(t, want.reward, got.Reward, "%s: %s at call %d", want.name, name, n)
					require.LessOrEqual(t, got.Attempts, 2)
				}
			}
		})
	}
}

func TestManyFaultsGiveTheTrueResultOrNone(t *testing.T) {
	random, names := rand.New(rand.NewPCG(1, 2)), slices.Sorted(maps.Keys(faults))
	masked := 0
	for range 300 {
		want, strikes := episodes[random.IntN(len(episodes))], map[int]string{}
		for range random.IntN(15) {
			strikes[1+random.IntN(15)] = names[random.IntN(len(names))]
		}
		synctest.Test(t, func(t *testing.T) {
			c := newCluster(1)
			inject(c, strikes)
			got := c.runOne(t, want.fields)
			if got.Status == rollout.StatusPlatformFault {
				masked++
				require.Nil(t, got.Reward)
				require.Equal(t, 3, got.Attempts)
				return
			}
			require.Equal(t, want.status, got.Status, "%s: %v", want.name, strikes)
			require.Equal(t, want.reward, got.Reward, "%s: %v", want.name, strikes)
		})
	}
	require.Positive(t, masked)
}

func TestDisturbedSuccessIsNoReward(t *testing.T) {
	for _, name := range []string{"node out of disk", "disturbed result"} {
		synctest.Test(t, func(t *testing.T) {
			c := newCluster(1)
			c.before = func(r *http.Request, s *sandbox) error {
				if calls(r, "grade") {
					return faults[name](s)
				}
				return nil
			}
			got := c.runOne(t, `"verify":"true"`)
			require.Equal(t, rollout.StatusPlatformFault, got.Status)
			require.Nil(t, got.Reward)
			require.Contains(t, *got.Error, api.DisturbedNodeOutOfDisk)
			require.Len(t, c.leases, 3)
		})
	}
}

func TestFrozenPlatformIsNotAHangingGuest(t *testing.T) {
	for frozen := time.Minute; frozen < 7*time.Minute; frozen += 20 * time.Second {
		t.Run(fmt.Sprint(frozen), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := newCluster(2)
				var thaw time.Time
				c.before = func(r *http.Request, _ *sandbox) error {
					if thaw.IsZero() && calls(r, "files") {
						thaw = time.Now().Add(frozen)
					}
					if time.Now().Before(thaw) {
						return errHang
					}
					return nil
				}
				require.Equal(t, one, c.runOne(t, `"files":{"/a":"x"},"verify":"expect /a x"`).Reward)
			})
		})
	}
}

func TestSilenceInOneSandboxIsNotTheGuests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(1)
		first := true
		c.before = func(r *http.Request, s *sandbox) error {
			if first && calls(r, "files") {
				s.wedged = true
				first = false
			}
			return nil
		}
		got := c.runOne(t, `"files":{"/a":"right"},`+hidden)
		require.Equal(t, one, got.Reward)
		require.Equal(t, 2, got.Attempts)
	})
}

func TestAGuestThatDiesBehindALostReplyScoresZero(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(1)
		c.before = func(r *http.Request, s *sandbox) error {
			if !calls(r, "exec") {
				return nil
			}
			s.lose(api.StateFailed, api.ReasonGuestDied)
			return errors.New("connection reset")
		}
		got := c.runOne(t, `"steps":["die"],"verify":"true"`)
		require.Equal(t, zero, got.Reward)
		require.Equal(t, 1, got.Attempts)
	})
}

func TestAQuotaThatCannotBeMetIsNotWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, asked := newCluster(2), 0
		c.before = func(r *http.Request, _ *sandbox) error {
			if r.Method != http.MethodPost || !calls(r, "leases") || asked == 50 {
				return nil
			}
			asked++
			return &api.Error{Code: api.CodeQuota, Message: "the tenant may hold 0 leases", Fault: api.FaultPlatform}
		}
		_, err := rollout.Run(t.Context(), c.config(t, outPath(t), `{"id":"t","verify":"true"}`))
		require.ErrorContains(t, err, "may hold 0 leases")
		require.Equal(t, 1, asked)
	})
}
