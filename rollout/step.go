package rollout

import (
	"encoding/json"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/api"
)

// decodeSteps reads a JSON list of commands. A policy wrote them, so no string is an error.
// One that is not Unicode stays so, which keeps it from running as some other command.
func decodeSteps(list json.RawMessage) ([]string, error) {
	var quoted []json.RawMessage
	if list != nil && json.Unmarshal(list, &quoted) != nil {
		return nil, fmt.Errorf("must be a list of strings, not %.60s", list)
	}
	var steps []string
	for _, text := range quoted {
		if text[0] != '"' {
			return nil, fmt.Errorf("must be a list of strings, and has %.60s", text)
		}
		unquoted, err := jsontext.AppendUnquote(nil, text)
		step := string(unquoted)
		if err != nil {
			step = strings.ReplaceAll(step, string(utf8.RuneError), "\xff")
		}
		steps = append(steps, step)
	}
	return steps, nil
}

// decodeNamedSteps reads a JSON object whose values are for decodeSteps.
func decodeNamedSteps(object json.RawMessage) (map[string][]string, error) {
	var lists map[string]json.RawMessage
	if object != nil && json.Unmarshal(object, &lists) != nil {
		return nil, errors.New(`must be like {"NAME": ["ls"]}`)
	}
	named := map[string][]string{}
	for name, list := range lists {
		steps, err := decodeSteps(list)
		if err != nil {
			return nil, fmt.Errorf("has %.100q, which %w", name, err)
		}
		named[name] = steps
	}
	return named, nil
}

// checkStep says why no shell can be given a step.
func checkStep(step string) error {
	switch {
	case strings.TrimSpace(step) == "":
		return errors.New("command is blank")
	case !utf8.ValidString(step):
		return errors.New("command is not UTF-8, or has half of a surrogate pair")
	default:
		return api.ExecRequest{Program: api.Program{Command: step}}.Validate()
	}
}

// notRun is the result of a step that checkStep refuses. The step is the policy's doing, so it fails like any other.
func notRun(why error) api.ExecResult {
	return api.ExecResult{ExitCode: new(cannotRun), Stderr: fmt.Sprintf("paddock: the step was not run: %v\n", why), Disturbed: []string{}}
}
