package harbor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"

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

// table is a table of task.toml. Like Harbor, it ignores the keys that nobody asks for, and takes a
// number or a flag that stands in quotes. A value of the wrong kind reads as missing, and sets *err.
type table struct {
	prefix string
	values map[string]any
	// err is the first mistake in the whole file.
	err *error
}

func parseTOML(text string) (table, error) {
	root := table{err: new(error)}
	err := toml.Unmarshal([]byte(text), &root.values)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := syntax.Position()
		err = fmt.Errorf("line %d: %w", line, err)
	}
	return root, err
}

func (t table) fail(key, format string, args ...any) {
	*t.err = cmp.Or(*t.err, fmt.Errorf("%s%s %s", t.prefix, key, fmt.Sprintf(format, args...)))
}

func (t table) has(key string) bool { return t.values[key] != nil }

func (t table) mistype(key, want string) {
	t.fail(key, "must be %s, not %.60q", want, fmt.Sprint(t.values[key]))
}

func get[T any](t table, key, want string) T {
	value, ok := t.values[key].(T)
	if !ok && t.has(key) {
		t.mistype(key, want)
	}
	return value
}

func (t table) table(key string) table {
	return table{prefix: t.prefix + key + ".", values: get[map[string]any](t, key, "a table"), err: t.err}
}

func (t table) text(key string) string { return get[string](t, key, "a string") }

func (t table) texts(key string) (texts []string) {
	for _, value := range get[[]any](t, key, "a list of strings") {
		text, ok := value.(string)
		if !ok {
			t.mistype(key, "a list of strings")
		}
		texts = append(texts, text)
	}
	return texts
}

func (t table) keys() []string { return slices.Sorted(maps.Keys(t.values)) }

func (t table) number(key string, fallback float64) float64 {
	if !t.has(key) {
		return fallback
	}
	n, err := strconv.ParseFloat(strings.TrimSpace(fmt.Sprint(t.values[key])), 64)
	if err != nil || !(n >= 0 && n <= math.MaxInt32) {
		t.mistype(key, "a number from 0 to 2147483647")
		return fallback
	}
	return n
}

func (t table) count(key string, fallback int) int {
	n := t.number(key, float64(fallback))
	if n != math.Trunc(n) {
		t.mistype(key, "a whole number")
	}
	return int(n)
}

func (t table) flag(key string, fallback bool) bool {
	if !t.has(key) {
		return fallback
	}
	switch strings.ToLower(fmt.Sprint(t.values[key])) {
	case "true", "t", "yes", "y", "on", "1":
		return true
	case "false", "f", "no", "n", "off", "0":
	default:
		t.mistype(key, "true or false")
	}
	return false
}

// user reads a name or a uid.
func (t table) user(key string) string {
	if uid, ok := t.values[key].(int64); ok {
		return strconv.FormatInt(uid, 10)
	}
	return t.text(key)
}

// megabytes reads key+"_mb", or the older key with a value such as "2G".
func (t table) megabytes(key string) int {
	mb := t.count(key+"_mb", 0)
	text := strings.ToUpper(strings.TrimSpace(get[string](t, key, `a size such as "2G" or "512M"`)))
	if text == "" {
		return mb
	}
	scale := map[byte]float64{'G': 1024, 'M': 1, 'K': 1.0 / 1024}[text[len(text)-1]]
	n, err := strconv.ParseFloat(strings.TrimSpace(text[:len(text)-1]), 64)
	switch n *= scale; {
	case err != nil || scale == 0 || !(n >= 0 && n <= math.MaxInt32):
		t.mistype(key, `a size such as "2G" or "512M"`)
	case t.has(key+"_mb") && int(n) != mb:
		t.fail(key, "is %d MB, but %s_mb is %d", int(n), key, mb)
	}
	return int(n)
}
