package harbor

import (
	"maps"
	"math"
	"regexp"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// Healthcheck is a command that must succeed before the agent starts. Its fields are Docker's.
type Healthcheck struct {
	Command                                       string
	Interval, Timeout, StartPeriod, StartInterval time.Duration
	Retries                                       int
}

// configure fills in what task.toml says.
func (t *Task) configure(text string, lookup LookupEnv) error {
	root, err := parseTOML(text)
	if err != nil {
		return err
	}
	environment, agent, verifier := root.table("environment"), root.table("agent"), root.table("verifier")
	refuseUnsupported(root, environment, verifier)

	t.image, t.WorkDir = environment.text("docker_image"), environment.text("workdir")
	t.Needs = Resources{
		CPUs:     int(math.Ceil(environment.number("cpus", 0))),
		MemoryMB: environment.megabytes("memory"), DiskMB: environment.megabytes("storage"),
	}
	t.Env = variables(environment.table("env"), lookup)
	t.Network = baselineNetwork(environment)
	t.Agent = Phase{
		User: agent.user("user"), Timeout: limit(agent, "timeout_sec", 0), Network: phaseNetwork(agent, t.Network),
	}
	t.Verifier = Phase{
		User: verifier.user("user"), Timeout: limit(verifier, "timeout_sec", 600), Network: phaseNetwork(verifier, t.Network),
		Env: variables(verifier.table("env"), lookup),
	}
	if environment.has("healthcheck") {
		t.Healthcheck = healthcheck(environment.table("healthcheck"))
	}
	// Only the oracle needs these, so a mistake in them stops nobody else.
	solution := root.table("solution")
	solution.err = &t.solutionErr
	t.SolutionEnv = map[string]string{"DEBIAN_FRONTEND": "noninteractive"}
	maps.Copy(t.SolutionEnv, variables(solution.table("env"), lookup))
	return *root.err
}

func refuseUnsupported(root, environment, verifier table) {
	const useHarbor = "which `paddock rollout` does not support: use `harbor run`"
	if len(get[[]any](root, "steps", "a list of tables")) > 0 {
		root.fail("steps", "makes this a multi-step task, %s", useHarbor)
	}
	switch mode := verifier.text("environment_mode"); {
	case mode == "separate":
		verifier.fail("environment_mode", "asks for a separate verifier, %s", useHarbor)
	case verifier.has("environment"):
		verifier.fail("environment", "asks for a separate verifier, %s", useHarbor)
	case mode != "" && mode != "shared":
		verifier.mistype("environment_mode", `"shared" or "separate"`)
	}
	if len(get[[]any](verifier, "collect", "a list of tables")) > 0 {
		verifier.fail("collect", "has commands to run before the tests, %s", useHarbor)
	}
	if system := environment.text("os"); system != "" && !strings.EqualFold(system, "linux") {
		environment.fail("os", "is %.40q, and sandboxes run only Linux", system)
	}
	if environment.count("gpus", 0) > 0 {
		environment.fail("gpus", "asks for a GPU, and rollouts choose no pool by its GPUs")
	}
	if environment.has("tpu") {
		environment.fail("tpu", "asks for a TPU, and sandboxes have none")
	}
}

func seconds(t table, key string, fallback float64) time.Duration {
	return time.Duration(t.number(key, fallback) * float64(time.Second))
}

// limit reads a time limit, and cuts it to the longest that a command can have.
func limit(t table, key string, fallback float64) time.Duration {
	d := seconds(t, key, fallback)
	if t.has(key) && d < time.Millisecond {
		t.mistype(key, "above 0")
	}
	return min(d, api.MaxTimeout)
}

func healthcheck(t table) *Healthcheck {
	check := &Healthcheck{
		Command: t.text("command"), Retries: t.count("retries", 3), Timeout: limit(t, "timeout_sec", 30),
		Interval: seconds(t, "interval_sec", 5), StartPeriod: seconds(t, "start_period_sec", 0), StartInterval: seconds(t, "start_interval_sec", 5),
	}
	if strings.TrimSpace(check.Command) == "" {
		t.fail("command", "is missing or empty")
	}
	return check
}

// reference matches a whole value that is ${NAME} or ${NAME:-default}.
var reference = regexp.MustCompile(`^\$\{([^}:]+)(:-(.*))?\}$`)

func variables(t table, lookup LookupEnv) map[string]string {
	env := map[string]string{}
	for _, key := range t.keys() {
		env[key] = t.text(key)
		match := reference.FindStringSubmatch(env[key])
		if match == nil {
			continue
		}
		value, found := lookup(match[1])
		switch {
		case found:
			env[key] = value
		case match[2] != "":
			env[key] = match[3]
		default:
			t.fail(key, "needs the variable %.100s: set it, and let tasks read it with --pass-env", match[1])
		}
	}
	return env
}
