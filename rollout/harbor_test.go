package rollout_test

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout"
)

type files map[string]string

// writeTask writes a Harbor task without a network, whose scripts are for sandbox.run.
func writeTask(t *testing.T, config string, given files) rollout.Source {
	all := files{"task.toml": "environment = {allow_internet = false, docker_image = 'base'}\n" + config, "tests/test.sh": "expect /a right"}
	maps.Copy(all, given)
	dir := t.TempDir()
	for name, text := range all {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return rollout.Source{Dir: dir}
}

// attempt plays a line with each of fields on a task, all at once, and returns the results in that order.
func (c *cluster) attempt(t *testing.T, task rollout.Source, fields ...string) []rollout.Result {
	var lines []string
	for i, own := range fields {
		lines = append(lines, fmt.Sprintf(`{"id":%d,"harbor":".",%s}`, i, own))
	}
	config := c.config(t, outPath(t), "{}")
	tasks, err := task.ReadTasks(strings.NewReader(strings.Join(lines, "\n")))
	require.NoError(t, err)
	config.Tasks, config.Parallel = tasks, len(tasks)
	_, err = rollout.Run(t.Context(), config)
	require.NoError(t, err)
	require.Zero(t, c.held())
	ordered := make([]rollout.Result, len(lines))
	for _, result := range readResults(t, config.Out) {
		ordered[result.Line-1] = result
	}
	return ordered
}

// outcomes describes each result by its status and reward, and by those of its Harbor steps.
func outcomes(results []rollout.Result) (described []string) {
	describe := func(status rollout.Status, reward *float64) string {
		if status == rollout.StatusOK {
			return fmt.Sprint(*reward)
		}
		return string(status)
	}
	for _, result := range results {
		text := describe(result.Status, result.Reward)
		for _, step := range result.HarborSteps {
			text += " " + step.Name + "=" + describe(step.Status, step.Reward)
		}
		described = append(described, text)
	}
	return described
}

func TestWhatAHarborTaskAsksOfAGrade(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(1)
		task := writeTask(t, "verifier.env = {A = 'task', B = 'task'}\nmetadata.paddock = {may_change = ['/etc/a'], reward_range = [0, 9], reward_key = 'k'}",
			files{"environment/given.txt": "text", "environment/blob": "\x00"})
		result := c.attempt(t, task, `"verify_env":{"B":"line"},"may_change":["/etc/b"],"files":{"/own":""}`)[0]
		got := c.leases[result.LeaseID].graded[0]
		require.Equal(t, "/tests", got.VerifyArchives[0].Path)
		got.VerifyArchives = nil
		require.Equal(t, api.GradeRequest{
			Verify: "/tests/test.sh", Files: map[string]string{"given.txt": "text", "/own": ""}, VerifyEnv: map[string]string{"A": "task", "B": "line"},
			VerifyEgress: &api.Egress{Allow: []string{}}, VerifyTimeoutSeconds: new(600.0), KeepProcesses: true, InPlace: true,
			RewardRange: []float64{0, 9}, RewardKey: "k", RequireRewardFile: true, MayChange: []string{"/etc/a", "/etc/b"},
		}, got)
	})
}

func TestWhatTheOracleChangesIsAllowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const installs, idles = `"steps":["write /tool x"]`, `"steps":["true"]`
		given := files{"tests/test.sh": "needs /tool"}
		require.Equal(t, []string{"invalid_task"}, outcomes(newCluster(1).attempt(t, writeTask(t, "", given), installs)))

		given["solution/solve.sh"] = "write /tool x"
		c, task := newCluster(1), writeTask(t, "", given)
		require.Equal(t, []string{"1", "0", "1"}, outcomes(c.attempt(t, task, installs, idles, installs)))
		require.Len(t, c.leases, 2+3, "the oracle is played without its changes and with them, for all three")

		c = newCluster(1)
		config := c.config(t, outPath(t), "{}")
		config.Tasks, _ = task.ReadDirs(rollout.AgentOracle)
		summary, err := rollout.Run(t.Context(), config)
		require.NoError(t, err)
		require.Equal(t, []any{one, 1, []string{"/"}}, []any{summary.MeanReward, len(c.leases), c.leases["l0"].graded[0].MayChange})
	})
}

func TestTheOracleAllowsOnlyExactPathsOutsideTheTests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(1)
		c.before = func(_ *http.Request, s *sandbox) error {
			if s != nil && s.lease.Labels["sample"] == "oracle" {
				s.setAside = []string{"/", "/h", "/h/test", "/logs/verifier/a", "/tests", "/tests/a", "/testsuite", "/usr/bin", "/usr/bin/a"}
			}
			return nil
		}
		result := c.attempt(t, writeTask(t, "", files{"solution/solve.sh": "write /a right"}), `"verify_files":{"/h/test":""}`)[0]
		require.Equal(t, []string{"/testsuite", "/usr/bin/a"}, c.leases[result.LeaseID].graded[0].MayChange)
		require.Len(t, c.leases, 2)
	})
}

func TestAnEntrypointThatFailsByItselfIsTheTasksFault(t *testing.T) {
	for entrypoint, want := range map[string][]string{
		"fails": {"invalid_task", "invalid_task"}, "fades": {"invalid_task", "invalid_task"}, "lives": {"1", "0"},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := newCluster(1)
			c.entrypoint, c.commandTime = []string{entrypoint}, 10*time.Second
			got := c.attempt(t, writeTask(t, "", nil), `"steps":["write /a right"]`, `"steps":["kill"]`)
			require.Equal(t, want, outcomes(got), entrypoint)
		})
	}
}

const twoSteps = "steps = [{name = 'a', min_reward = 1}, {name = 'b'}]\n"

var (
	twoStepFiles = files{
		"steps/a/instruction.md": "", "steps/b/tests/test.sh": "expect /b right; expect /ready yes", "steps/b/workdir/setup.sh": "write /ready yes; expect /spoilt",
	}
	twoStepLines = []string{
		`"harbor_steps":{"a":["write /a right"],"b":["expect /tests/test.sh","write /b right"]}`,
		`"steps":["write /a right"]`,
		`"steps":["write /b right"]`,
		`"steps":["write /a right; write /spoilt yes"]`,
		`"steps":["write /a right"],"harbor_steps":{"b":["die"]}`,
	}
	twoStepOutcomes = []string{"1 a=1 b=1", "0.5 a=1 b=0", "0 a=0", "sandbox_broken a=1 b=sandbox_broken", "sandbox_broken a=1 b=sandbox_broken"}
)

func TestMultiStepTask(t *testing.T) {
	for name, obstacle := range obstacles {
		for _, config := range []string{twoSteps, twoSteps + "metadata.paddock.keep_verifier_effects = true"} {
			synctest.Test(t, func(t *testing.T) {
				c := newCluster(1)
				c.before, c.keepFailed = obstacle, true
				got := c.attempt(t, writeTask(t, config, twoStepFiles), twoStepLines...)
				require.Equal(t, twoStepOutcomes, outcomes(got), name)
				require.Equal(t, []int{1, 2, 0}, []int{got[0].HarborSteps[0].Steps, got[0].HarborSteps[1].Steps, *got[0].Steps[1].ExitCode})
				if name == "none" {
					require.Equal(t, config != twoSteps, c.leases[got[0].LeaseID].graded[0].InPlace)
					require.NotEmpty(t, got[2].Snapshot)
				}
			})
		}
	}
}

func TestWhoIsBlamedForALaterStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		task := writeTask(t, twoSteps, twoStepFiles)
		got := newCluster(1).attempt(t, task, `"steps":["write /a right; wedge"]`, `"harbor_steps":{"c":[]}`)
		require.Equal(t, []string{"sandbox_broken a=1 b=sandbox_broken", "invalid_task"}, outcomes(got))
		require.Equal(t, 1, got[0].Attempts)

		broken := maps.Clone(twoStepFiles)
		broken["steps/b/workdir/setup.sh"], broken["solution/solve.sh"] = "false", "write /a right"
		got = newCluster(1).attempt(t, writeTask(t, twoSteps, broken), twoStepLines[0])
		require.Equal(t, []string{"invalid_task"}, outcomes(got))
		require.Contains(t, *got[0].Error, `step "b": setup.sh failed`)
	})
}

const separate = "artifacts = ['/a']\nverifier = {environment_mode = 'separate', collect = [{command = 'write /b right'}]}\n"

func TestASeparateVerifierGetsOnlyTheArtifacts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		task := writeTask(t, separate, files{"tests/test.sh": "expect /a right; expect /other"})
		got := newCluster(1).attempt(t, task, `"steps":["write /a right; write /other x"]`, `"steps":["true"]`, `"steps":["write /a shrinks"]`, `"steps":["die"]`)
		require.Equal(t, []string{"1", "0", "sandbox_broken", "sandbox_broken"}, outcomes(got))
	})
}

func TestAFaultChangesNoHarborResult(t *testing.T) {
	const config = separate + "steps = [{name = 'a', min_reward = 1}, {name = 'b', artifacts = ['/b']}, {name = 'c', verifier.environment_mode = 'shared'}]"
	task := writeTask(t, config, files{
		"steps/a/instruction.md": "", "steps/b/tests/test.sh": "expect /b right", "steps/c/tests/test.sh": "expect /tool x",
		"solution/solve.sh": "write /a right; write /tool x",
	})
	for line, want := range map[string]string{
		`"steps":["write /a right; write /tool x"]`:        "1 a=1 b=1 c=1",
		`"harbor_steps":{"a":["true"],"b":["true","die"]}`: "0 a=0",
	} {
		synctest.Test(t, func(t *testing.T) {
			clean := newCluster(1)
			calls := inject(clean, nil)
			got := clean.attempt(t, task, line)
			require.Equal(t, []string{want}, outcomes(got))
			require.Len(t, got[0].Steps, len(got[0].HarborSteps))
			for n := 1; n <= *calls; n += 5 {
				name := []string{"crash", "node out of disk", "expired"}[n%3]
				c := newCluster(1)
				inject(c, map[int]string{n: name})
				require.Equal(t, []string{want}, outcomes(c.attempt(t, task, line)), "%s at call %d", name, n)
			}
		})
	}
}
