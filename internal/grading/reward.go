package grading

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// The reward files in api.VerifierDir, in the order of their precedence.
const (
	namedFile = "reward.json"
	plainFile = "reward.txt"
)

var rewardFiles = []string{namedFile, plainFile}

// outcome is what a verifier that has ended left behind.
type outcome struct {
	result api.ExecResult
	logs   map[string]string
	// unreadable names the entries of api.VerifierDir that are too large, or no regular file.
	unreadable []string
}

func (o outcome) has(name string) bool {
	_, found := o.logs[name]
	return found || slices.Contains(o.unreadable, name)
}

// written returns the reward files that are there.
func (o outcome) written() []string {
	return slices.DeleteFunc(slices.Clone(rewardFiles), func(name string) bool { return !o.has(name) })
}

func (o outcome) succeeded() bool { return o.result.ExitCode != nil && *o.result.ExitCode == 0 }

// killed reports whether a signal ended the verifier, or the last command that its shell ran.
func (o outcome) killed() bool {
	const firstSignal, lastSignal = 128 + 1, 128 + 64
	return o.result.ExitCode != nil && *o.result.ExitCode >= firstSignal && *o.result.ExitCode <= lastSignal
}

// output returns all that the verifier said, wherever it sent that.
func (o outcome) output() string {
	texts := []string{o.result.Stderr, o.result.Stdout}
	for _, name := range slices.Sorted(maps.Keys(o.logs)) {
		texts = append(texts, o.logs[name])
	}
	return strings.Join(texts, "\n")
}

// rewardSource says where one run's reward may come from.
type rewardSource struct {
	// files are the reward files that count.
	files []string
	// required says that the exit code 0 earns nothing without one of them.
	required bool
	// aborted says that the verifier stopped at a failure, and so did not get as far as giving its greatest reward.
	aborted bool
}

// anySource is for a run in which nothing but the verifier could have written a reward file.
func (t *Task) anySource() rewardSource {
	return rewardSource{files: rewardFiles, required: t.request.RequireRewardFile}
}

// writesOne matches a command that gives the full reward, and can give no other.
var writesOne = regexp.MustCompile(`echo\s+["']?1(\.0*)?["']?\s*>\s*\S*reward\.txt`)

// stopsAtFailure matches a shell script that sets errexit.
var stopsAtFailure = regexp.MustCompile(`(?m)(^\s*set|^#!\S+sh) -[a-z]*e|^\s*set -o errexit`)

// sourceOf decides which reward files count in an episode, given those that the verifier wrote in the baseline.
// The episode's code can write such a file when the verifier runs it, so one that the verifier does not use is ignored.
func (t *Task) sourceOf(inBaseline []string, episode outcome) rewardSource {
	source, named := t.anySource(), t.namedRewardFiles()
	switch {
	case t.trustsEpisode():
		return source
	case episode.killed(): // before it could replace a file that the episode's code wrote
		return rewardSource{}
	case len(inBaseline) > 0:
		source.required = true
	case episode.succeeded() && len(named) == 0: // a file can only lower the reward, or else is the verifier's
		return source
	case !episode.succeeded() && strings.Count(t.guarded.Text, plainFile) == len(writesOne.FindAllString(t.guarded.Text, -1)):
		named = slices.DeleteFunc(named, func(name string) bool { return name == plainFile }) // it did not get that far
	}
	source.aborted = !episode.succeeded() && stopsAtFailure.MatchString(t.guarded.Text)
	source.files = slices.DeleteFunc(slices.Clone(rewardFiles), func(name string) bool {
		return !slices.Contains(named, name) && !slices.Contains(inBaseline, name)
	})
	return source
}

// namedRewardFiles returns the reward files that the verifier's text mentions.
func (t *Task) namedRewardFiles() []string {
	return slices.DeleteFunc(slices.Clone(rewardFiles), func(name string) bool { return !strings.Contains(t.guarded.Text, name) })
}

// score turns an outcome into a status and a reward.
func score(request api.GradeRequest, source rewardSource, o outcome) api.Grade {
	if o.result.TimedOut {
		limit := api.Duration(request.VerifyTimeoutSeconds, api.DefaultTimeout)
		return api.Ungraded(api.GradeVerifyTimeout, fmt.Errorf("verify did not finish in %s", limit))
	}
	at := slices.IndexFunc(source.files, o.has)
	switch {
	case at >= 0:
		grade := scoreFile(request, source.files[at], o)
		if _, most := request.Rewards(); source.aborted && *grade.Reward >= most && most > 0 {
			why := fmt.Errorf("the verifier stopped at a failure under set -e, so the reward in %s is not its own", source.files[at])
			return api.Ungraded(api.GradeInvalidReward, why)
		}
		return grade
	case !o.succeeded():
		return graded(0)
	case source.required:
		return api.Ungraded(api.GradeInvalidReward, fmt.Errorf("the verifier exited with 0, and left no reward file in %s", api.VerifierDir))
	default:
		return graded(1)
	}
}

func graded(reward float64) api.Grade { return api.Grade{Status: api.GradeOK, Reward: &reward} }

func scoreFile(request api.GradeRequest, name string, o outcome) api.Grade {
	text, readable := o.logs[name]
	text = strings.TrimPrefix(text, "\ufeff")
	var (
		reward  float64
		rewards map[string]float64
		err     error
	)
	switch {
	case !readable:
		err = fmt.Errorf("is not a regular file of at most %d KiB", api.MaxLogBytes>>10)
	case name == namedFile:
		reward, rewards, err = parseNamed(text, request.RewardKey)
	default:
		reward, err = parseNumber(text)
	}
	grade := graded(reward)
	if least, most := request.Rewards(); err != nil {
		grade = api.Ungraded(api.GradeInvalidReward, fmt.Errorf("%s/%s %w", api.VerifierDir, name, err))
	} else if reward < least || reward > most {
		why := fmt.Errorf("the reward %g is not from %g to %g; if the task can give it, set reward_range", reward, least, most)
		grade = api.Ungraded(api.GradeRewardOutOfRange, why)
	}
	grade.Rewards = rewards
	return grade
}

// decimal leaves out the words and hexadecimal forms that ParseFloat also takes.
var decimal = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$`)

func parseNumber(text string) (float64, error) {
	number := strings.TrimSpace(text)
	reward, err := strconv.ParseFloat(number, 64)
	if err != nil || !decimal.MatchString(number) {
		return 0, fmt.Errorf("holds %.40q, not one finite number", text)
	}
	return reward, nil
}

// parseNamed returns the member key of an object, and all its members that are numbers. Without a key it takes
// the member "reward", or else the only one. As in Harbor, true is 1.
func parseNamed(text, key string) (float64, map[string]float64, error) {
	var members map[string]json.RawMessage
	if json.Unmarshal([]byte(text), &members) != nil || len(members) == 0 {
		return 0, nil, fmt.Errorf(`holds %.40q, not an object such as {"reward": 1}`, text)
	}
	rewards := map[string]float64{}
	for name, value := range members {
		number := strings.NewReplacer("true", "1", "false", "0").Replace(string(value))
		if reward, err := parseNumber(number); err == nil {
			rewards[name] = reward
		}
	}
	names := slices.Sorted(maps.Keys(members))
	if key == "" && len(names) == 1 {
		key = names[0]
	} else if key == "" {
		key = "reward"
	}
	reward, isNumber := rewards[key]
	switch {
	case members[key] == nil:
		return 0, rewards, fmt.Errorf("has no member %.100q; set reward_key to one of %.200q", key, strings.Join(names, ", "))
	case !isNumber:
		return 0, rewards, fmt.Errorf("has %.40q as its member %.100q, not a finite number", members[key], key)
	default:
		return reward, rewards, nil
	}
}
