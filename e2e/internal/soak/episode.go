package soak

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/rollout"
)

const (
	// Pauses have a Pareto distribution: half are under 0.7 s, one in ten is over 7 s, and one in fifty reaches a minute.
	shortestPause = 250 * time.Millisecond
	pauseShape    = 0.7
	// One episode in copyEvery is graded in a copy, whatever its kind.
	copyEvery = 4
	// A run's tasks repeat after taskCount episodes, as they do in training. Its grades then also use cached baselines,
	// and the nodes' caches of those stop growing, which would look like a leak.
	taskCount = 1000
)

// episode is what a policy will do, and the rewards that it must get for it.
//
// Each step appends a word of its own to /log, and the verifier knows the reward for each content that the
// file should have. For any other it gives -1. So a step that is lost or runs twice, or a sandbox
// that has had another episode in it, shows even where the right reward is 0.
type episode struct {
	id, kind string
	steps    []step
	// fields are those of its task, but for the id, the steps and the verifier.
	fields object
	// check is what the verifier runs before it looks at /log. If it fails, the reward is 0.
	check string
	// detour, if set, comes after the first step. A rollout has none, so the episode is played through the client.
	detour detour

	status rollout.Status
	reward float64
}

type step struct {
	command string
	// pause follows the command. In it a model would think, and no call is made.
	pause time.Duration
	// output is what the command prints, if it ends by itself. Otherwise it times out, or breaks the sandbox.
	output string
	// log is the content of /log after the step, and reward is what a grade then gives.
	log    string
	reward float64
}

// author writes one episode.
type author struct {
	*episode
	materials
	random *rand.Rand
}

// materials are what all episodes of a run are made from.
type materials struct {
	seed         uint64
	longestPause time.Duration
	// upstream is the address of the server that wants the secret.
	upstream string
	// work is a command that takes workTime of CPU.
	work string
}

// episode returns the nth of the run, which depends on no other. The first ones are one of each kind.
func (m materials) episode(n int) *episode {
	random := rand.New(rand.NewPCG(m.seed, episodeStreams+uint64(n%taskCount)))
	k := pickKind(random)
	if n%taskCount < len(kinds) {
		k = kinds[n%taskCount]
	}
	e := &episode{id: fmt.Sprintf("%d-%s", n, k.name), kind: k.name, fields: object{}, check: ":", status: rollout.StatusOK}
	k.write(author{e, m, random})
	if random.IntN(copyEvery) == 0 {
		e.fields["verify_in_fork"] = true
	}
	return e
}

// inCopy reports whether the episode is to be graded in a copy, and not in place.
func (e *episode) inCopy() bool {
	return e.detour != nil || e.fields["verify_in_fork"] == true || e.fields["verify_each_step"] == true
}

func (a author) word() string { return fmt.Sprintf("%08x", a.random.Uint32()) }

func (a author) pause() time.Duration {
	seconds := shortestPause.Seconds() * math.Pow(1-a.random.Float64(), -1/pauseShape)
	return time.Duration(min(seconds, a.longestPause.Seconds()) * float64(time.Second))
}

func (e *episode) last() step {
	if len(e.steps) == 0 {
		return step{}
	}
	return e.steps[len(e.steps)-1]
}

// add appends a step that leaves its word if command succeeds. The answer is then wrong, partly right or right.
func (a author) add(command string) {
	word := a.word()
	a.reward = []float64{0, float64(1+a.random.IntN(99)) / 100, 1, 1}[a.random.IntN(4)]
	a.steps = append(a.steps, step{
		command: fmt.Sprintf("%s && printf %s >>/log && echo %[2]s", command, word),
		pause:   a.pause(), output: word + "\n", log: a.last().log + word, reward: a.reward,
	})
}

// addQuick appends from one to most steps that start no program.
func (a author) addQuick(most int) {
	for range 1 + a.random.IntN(most) {
		a.add(":")
	}
}

// addEndless appends a step that never gets as far as its word.
func (a author) addEndless(command string) {
	a.steps = append(a.steps, step{
		command: fmt.Sprintf("%s; printf %s >>/log", command, a.word()),
		pause:   a.pause(), log: a.last().log, reward: a.last().reward,
	})
}

// score decides what the latest step is worth.
func (a author) score(reward float64) {
	a.steps[len(a.steps)-1].reward = reward
	a.reward = reward
}

// verifier gives 0 and 1 by its exit code, and any other reward in the file. It ends at once where no step has run,
// since a check that hangs or fails in the baseline too would make the task invalid.
func (e *episode) verifier() string {
	var text strings.Builder
	fmt.Fprintf(&text, "[ -e /log ] || exit 1\n%s || exit 1\nread -r log </log\ncase $log in\n", e.check)
	for _, s := range e.steps {
		switch {
		case s.output == "":
		case s.reward == 0 || s.reward == 1:
			fmt.Fprintf(&text, "%s) exit %v;;\n", s.log, 1-s.reward)
		default:
			fmt.Fprintf(&text, "%s) reward=%v;;\n", s.log, s.reward)
		}
	}
	text.WriteString("*) reward=-1; echo \"the log is $log\";;\nesac\necho $reward >" + rewardFile)
	return text.String()
}

// line is the episode as a task file has it.
func (e *episode) line() []byte {
	var commands []string
	for _, s := range e.steps {
		commands = append(commands, s.command)
	}
	task := object{"id": e.id, "steps": commands, "verify": e.verifier()}
	maps.Copy(task, e.fields)
	return jsonLine(task)
}

func (e *episode) task() (rollout.Task, error) {
	tasks, err := rollout.ReadTasks(bytes.NewReader(e.line()))
	if err != nil {
		return rollout.Task{}, err
	}
	return tasks[0], tasks[0].Err
}

// jsonLine leaves a shell's <, > and & readable.
func jsonLine(value any) []byte {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // into memory
	return text.Bytes()
}
