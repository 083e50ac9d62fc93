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

// verifierSeconds is Harbor's default time limit for a verifier.
const verifierSeconds = 600

// configure fills in what task.toml says of the whole task. Mistakes are left in root.
func (t *Task) configure(root table, lookup LookupEnv) {
	agent, verifier := root.table("agent"), root.table("verifier")
	t.Environment = configureEnvironment(root.table("environment"), lookup)
	t.Agent = Phase{
		User: agent.user(), Timeout: limit(agent, 0), Network: phaseNetwork(agent, t.Network),
	}
	t.Verifier = Phase{
		User: verifier.user(), Timeout: limit(verifier, verifierSeconds), Network: phaseNetwork(verifier, t.Network),
		Env: variables(verifier.table("env"), lookup),
	}
	t.Grading = grading(root)
	strategy := root.text("multi_step_reward_strategy")
	if strategy != "" && strategy != "mean" && strategy != "final" {
		root.mistype("multi_step_reward_strategy", `"mean" or "final"`)
	}
	t.finalOnly = strategy == "final"
	// Only the oracle needs these, so a mistake in them stops nobody else.
	solution := root.table("solution")
	solution.err = &t.solutionErr
	t.SolutionEnv = map[string]string{"DEBIAN_FRONTEND": "noninteractive"}
	maps.Copy(t.SolutionEnv, variables(solution.table("env"), lookup))
}

// grading reads [metadata.paddock]. Harbor ignores that table, so a misspelt key would otherwise go unnoticed.
func grading(root table) Grading {
	t := root.table("metadata").table("paddock")
	known := []string{"may_change", "reward_range", "reward_key", "keep_verifier_effects"}
	for _, key := range t.keys() {
		if !slices.Contains(known, key) {
			t.fail(key, "is unknown: the keys are %s", strings.Join(known, ", "))
		}
	}
	g := Grading{MayChange: t.texts("may_change"), RewardKey: t.text("reward_key"), KeepVerifierEffects: t.flag("keep_verifier_effects", false)}
	if t.has("reward_range") {
		g.RewardRange = []float64{}
	}
	for _, bound := range get[[]any](t, "reward_range", "a list of two numbers") {
		n, ok := finite(bound)
		if !ok {
			t.mistype("reward_range", "a list of two numbers")
		}
		g.RewardRange = append(g.RewardRange, n)
	}
	if err := (api.GradeRequest{Verify: TestScript, RewardRange: g.RewardRange, MayChange: g.MayChange}).Validate(); err != nil {
		root.fail("metadata.paddock", "is wrong: %v", err)
	}
	return g
}

func configureEnvironment(t table, lookup LookupEnv) Environment {
	refuseUnsupported(t)
	return Environment{
		source: source{image: t.text("docker_image")}, WorkDir: t.text("workdir"), Env: variables(t.table("env"), lookup),
		Network: baselineNetwork(t), Healthcheck: healthcheck(t),
		needs: Resources{CPUs: int(math.Ceil(t.number("cpus", 0))), MemoryMB: t.megabytes("memory"), DiskMB: t.megabytes("storage")},
	}
}

func refuseUnsupported(environment table) {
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
func limit(t table, fallback float64) time.Duration {
	const key = "timeout_sec"
	d := seconds(t, key, fallback)
	if t.has(key) && d < time.Millisecond {
		t.mistype(key, "above 0")
	}
	return min(d, api.MaxTimeout)
}

func healthcheck(parent table) *Healthcheck {
	if !parent.has("healthcheck") {
		return nil
	}
	t := parent.table("healthcheck")
	return &Healthcheck{
		Command: command(t), Retries: t.count("retries", 3), Timeout: limit(t, 30),
		Interval: seconds(t, "interval_sec", 5), StartPeriod: seconds(t, "start_period_sec", 0), StartInterval: seconds(t, "start_interval_sec", 5),
	}
}

func command(t table) string {
	text := t.text("command")
	if strings.TrimSpace(text) == "" {
		t.fail("command", "is missing or empty")
	} else if err := (api.ExecRequest{Program: api.Program{Command: text}}).Validate(); err != nil {
		t.fail("command", "cannot run: %v", err)
	}
	return text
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

func (t table) tables(key string) (tables []table) {
	for i, value := range get[[]any](t, key, "a list of tables") {
		tables = append(tables, t.element(key, i, value))
	}
	return tables
}

// element returns the table that is value, the element i of the list at key.
func (t table) element(key string, i int, value any) table {
	name := fmt.Sprintf("%s[%d]", key, i)
	return table{prefix: t.prefix, values: map[string]any{name: value}, err: t.err}.table(name)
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
	n, ok := finite(t.values[key])
	if !ok || n < 0 || n > math.MaxInt32 {
		t.mistype(key, "a number from 0 to 2147483647")
		return fallback
	}
	return n
}

// signed reads any finite number.
func (t table) signed(key string) float64 {
	n, ok := finite(t.values[key])
	if !ok {
		t.mistype(key, "a number")
	}
	return n
}

func finite(value any) (float64, bool) {
	n, err := strconv.ParseFloat(strings.TrimSpace(fmt.Sprint(value)), 64)
	return n, err == nil && !math.IsNaN(n) && !math.IsInf(n, 0)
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
func (t table) user() string {
	const key = "user"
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
