package grading

import (
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
)

// timeoutsAllowed is how much time the cases of one grade may lose to timeouts. The rest then count as timed out, so
// that a program which hangs does not hold the node's memory for hours.
const timeoutsAllowed = api.DefaultTimeout

// runCases gives the reward 1 if the program passes every case. It also returns how the first case ran.
func (v *verifier) runCases() (api.Grade, outcome, error) {
	var first outcome
	grade := graded(1)
	var lost time.Duration
	for i, c := range v.task.request.Cases {
		if lost >= timeoutsAllowed {
			grade.Cases = append(grade.Cases, api.CaseResult{TimedOut: true})
			continue
		}
		result, err := v.runCase(c)
		if err != nil {
			return api.Grade{}, first, err
		}
		if i == 0 {
			first.result = result
		}
		if result.TimedOut {
			lost += v.limitOf(c)
		}
		passed := outcome{result: result}.succeeded() && sameOutput(result.Stdout, *c.Stdout)
		if !passed {
			*grade.Reward = 0
		}
		grade.Cases = append(grade.Cases, api.CaseResult{
			Passed: passed, ExitCode: result.ExitCode, TimedOut: result.TimedOut, DurationMS: result.DurationMS,
			Stdout: shorten(result.Stdout), Stderr: shorten(result.Stderr),
		})
	}
	return grade, first, nil
}

// runCase keeps so much of the output that one which has lost its middle is far too long to pass.
func (v *verifier) runCase(c api.Case) (api.ExecResult, error) {
	return v.run(c.Stdin, 4*len(*c.Stdout)+api.DefaultOutputBytes, v.limitOf(c))
}

func (v *verifier) limitOf(c api.Case) time.Duration {
	return api.Duration(c.TimeoutSeconds, api.Duration(v.task.request.VerifyTimeoutSeconds, api.DefaultCaseTimeout))
}

// sameOutput ignores white space at the end of each line, and of the whole.
func sameOutput(got, want string) bool { return trimLines(got) == trimLines(want) }

func trimLines(text string) string {
	const space = " \t\r\n"
	var trimmed strings.Builder
	for line := range strings.Lines(strings.TrimRight(text, space)) {
		trimmed.WriteString(strings.TrimRight(line, space))
		trimmed.WriteByte('\n')
	}
	return trimmed.String()
}

func shorten(output string) string {
	return strings.Clone(strings.ToValidUTF8(output[:min(len(output), api.CaseOutputBytes)], ""))
}
