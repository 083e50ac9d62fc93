package e2e_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

// answerTask is solved by writing 42 to /answer.
var answerTask = api.GradeRequest{Verify: "cmp /answer /tests/expected", VerifyFiles: map[string]string{"/tests/expected": "42\n"}}

func scored(g api.Grade) string {
	reward, _ := json.Marshal(g.Reward)
	return fmt.Sprintf("%s %s", g.Status, reward)
}

// requireGrade grades the lease, and checks the status and the reward.
func (s sandbox) requireGrade(t *testing.T, want string, req api.GradeRequest) api.Grade {
	t.Helper()
	g, err := s.API.Grade(t.Context(), s.ID, req)
	require.NoError(t, err)
	text, _ := json.Marshal(g)
	require.Equal(t, want, scored(g), string(text))
	return g
}

func inPlace(req api.GradeRequest) api.GradeRequest {
	req.InPlace = true
	return req
}

func TestGradeOfALiveLease(t *testing.T) {
	c, ctx := shared(t), t.Context()

	t.Run("a group on all the slots", func(t *testing.T) {
		c.awaitIdle(t, "default", sharedSlots)
		var grades sync.WaitGroup
		var group []sandbox
		for i := range sharedSlots {
			group = append(group, c.lease(t, api.LeaseRequest{}))
			group[i].sh(t, fmt.Sprintf("echo %d >/answer", 42+i%2))
		}
		for i, s := range group {
			grades.Go(func() {
				g, err := c.API.Grade(ctx, s.ID, answerTask)
				assert.NoError(t, err)
				assert.Equal(t, fmt.Sprint("ok ", 1-i%2), scored(g))
			})
		}
		grades.Wait()
	})

	t.Run("the lease goes on, and never sees the tests", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{})
		s.sh(t, "echo 42 >/answer; cp /bin/false /usr/bin/cmp; setsid sleep 900 >/dev/null 2>&1 &")
		require.Equal(t, []string{"/usr/bin/cmp"}, s.requireGrade(t, "ok 1", answerTask).SetAside)
		s.requireGrade(t, "sandbox_broken 0", api.GradeRequest{Verify: "rm /answer && kill -9 1; exit 1"})
		s.sh(t, "test ! -e /tests -a ! -e /logs -a -e /answer && ! cmp /answer /answer && pgrep -x sleep")
		require.Equal(t, api.VerdictSound, s.view(t).Verdict())

		trusting := answerTask
		trusting.MayChange = []string{"/bin/cmp"}
		require.Empty(t, s.requireGrade(t, "ok 0", trusting).SetAside)
	})

	t.Run("a repeat gets the first grade, which the trajectory has once", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{})
		post := func(body string) (int, string) {
			return c.call(t, http.MethodPost, "/v1/leases/"+s.ID+"/grade", body, "Idempotency-Key", "once")
		}
		const body = `{"verify": "cat /said /tests/note | cut -c1-4", "verify_files": {"/tests/note": "the hidden answer"}}`
		s.sh(t, "echo said >/said")
		status, first := post(body)
		require.Equal(t, http.StatusOK, status, first)
		s.sh(t, "rm /said")
		_, err := c.API.Pause(ctx, s.ID, api.PauseRequest{})
		require.NoError(t, err)
		_, err = c.API.Resume(ctx, s.ID, api.ResumeRequest{})
		require.NoError(t, err)
		_, again := post(body)
		require.Equal(t, first, again)
		status, _ = post(`{"verify": "true"}`)
		require.Equal(t, http.StatusConflict, status)

		eventually(t, func(t *assert.CollectT) {
			records, err := c.API.Trajectory(ctx, s.ID)
			require.NoError(t, err)
			var outputs []string
			for _, record := range records {
				if record.Kind == api.KindGrade {
					outputs = append(outputs, scored(*record.Grade), record.Grade.Verify.Stdout)
				}
			}
			require.Equal(t, []string{"ok 1", "said\nthe \n"}, outputs)
			text, _ := json.Marshal(records)
			require.NotContains(t, string(text), "hidden answer")
		})
	})

	t.Run("cases", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{})
		s.sh(t, `echo 'read n; [ $n = 0 ] && sleep 900; echo "$((2 * n)) "; [ $n != 9 ]' >/double`)
		req := api.GradeRequest{Run: "sh /double", Cases: []api.Case{{Stdin: "1\n", Stdout: new("2")}, {Stdin: "21\n", Stdout: new("42\n")}}}
		s.requireGrade(t, "ok 1", req)
		refusal(t, second(c.API.Grade(ctx, s.ID, api.GradeRequest{Run: "true", Cases: []api.Case{{Stdin: "1"}}})), api.CodeInvalid)
		req.Cases = append(req.Cases,
			api.Case{Stdin: "0\n", Stdout: new("0"), TimeoutSeconds: new(0.2)}, api.Case{Stdin: "2\n", Stdout: new("5")}, api.Case{Stdin: "9\n", Stdout: new("18")})
		var got []string
		for _, result := range s.requireGrade(t, "ok 0", req).Cases {
			got = append(got, fmt.Sprint(result.Passed, result.TimedOut, strings.Fields(result.Stdout)))
		}
		require.Equal(t, []string{"true false [2]", "true false [42]", "false true []", "false false [4]", "false false [18]"}, got)
	})

	t.Run("only a task that is broken without steps has no reward", func(t *testing.T) {
		s := c.lease(t, api.LeaseRequest{})
		require.Contains(t, *s.requireGrade(t, "invalid_task null", api.GradeRequest{Verify: "pytset -q"}).Error, "pytset")
		require.Contains(t, *s.requireGrade(t, "invalid_task null", api.GradeRequest{Verify: "true", VerifyUser: "nobdoy"}).Error, "verify_user")

		sourced := api.GradeRequest{Verify: "echo 0 >/logs/verifier/reward.txt; [ ! -e /step ] || sh /step", VerifyTimeoutSeconds: new(1.0)}
		for step, want := range map[string]string{
			"echo nan >/logs/verifier/reward.txt":                            "invalid_reward 0",
			"echo 1e9 >/logs/verifier/reward.txt":                            "reward_out_of_range 0",
			"rm /logs/verifier/reward.txt; mkfifo /logs/verifier/reward.txt": "invalid_reward 0",
			"sleep 900": "verify_timeout 0",
		} {
			s.write(t, "/step", step)
			s.requireGrade(t, want, sourced)
		}
		_, err := c.API.Exec(ctx, s.ID, script("kill -9 1; sleep 900"))
		refusal(t, err, api.CodeSandboxFailed)
		s.requireGrade(t, "sandbox_broken 0", sourced)
	})

	t.Run("a sandbox that cannot be copied", func(t *testing.T) {
		t.Cleanup(func() { assert.NoError(t, c.API.DeleteVolume(ctx, "graded")) })
		s := c.lease(t, mounting("graded", false))
		s.sh(t, "echo 42 >/data/answer; ln -s /data/answer /answer")
		require.Contains(t, refusal(t, second(c.API.Grade(ctx, s.ID, answerTask)), api.CodeUnsatisfiable).Message, "in_place")
		s.requireGrade(t, "ok 1", inPlace(answerTask))
	})
}

// testGradesMeetFaults needs a cluster whose sandboxes and driver it may kill, and a lease there.
func testGradesMeetFaults(t *testing.T, c *cluster, s sandbox) {
	during := func(req api.GradeRequest, fault func(*assert.CollectT)) string {
		outcome := make(chan api.Grade, 1)
		go func() {
			g, err := c.API.Grade(t.Context(), s.ID, req)
			assert.NoError(t, err)
			outcome <- g
		}()
		eventually(t, fault)
		return scored(<-outcome)
	}
	s.sh(t, "touch /solved")
	earlier := sentries(c)
	require.Equal(t, "ok 1", during(api.GradeRequest{Verify: "sleep 1; test -e /solved"}, func(collect *assert.CollectT) {
		log, err := os.ReadFile(c.Nodes[0].LogPath)
		require.NoError(collect, err)
		if strings.Contains(string(log), "a grade met a fault of the platform") {
			return
		}
		for id, pid := range sentries(c) {
			if earlier[id] == 0 {
				_ = syscall.Kill(pid, syscall.SIGKILL) // it may have ended
			}
		}
		collect.Errorf("no grade has lost its sandbox yet")
	}))
	require.Equal(t, api.VerdictSound, s.view(t).Verdict())

	hanging := inPlace(api.GradeRequest{Verify: "test -e /solved && touch /grading && sleep 900"})
	require.Equal(t, "platform_fault null", during(hanging, func(collect *assert.CollectT) {
		require.NoError(collect, second(c.API.Stat(t.Context(), s.ID, "/grading")))
		require.NoError(collect, syscall.Kill(pluginPID(t, c), syscall.SIGKILL))
	}), "a grade in place cannot be repeated")
}
