package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/jsonl"
	"github.com/paddock-rl/paddock/internal/leaseio"
	"github.com/paddock-rl/paddock/internal/replay"
	"github.com/paddock-rl/paddock/internal/strictjson"
)

// gradeInput holds the flags that describe a verifier.
type gradeInput struct {
	// flags has the fields that a flag sets directly.
	flags       api.GradeRequest
	from, cases string
	// tests and files have local paths, by their paths in the sandbox.
	tests, files map[string]string
}

func newLeaseGradeCommand() *cobra.Command {
	var in gradeInput
	cmd := &cobra.Command{
		Use:   "grade LEASE (--verify COMMAND | --run COMMAND --cases FILE | --from FILE)",
		Short: "Run a verifier on a copy of a lease's sandbox, and print the reward",
		Long: `Grade runs a verifier on a private copy of the sandbox. The lease goes on, and never sees the tests.

--from reads the fields of the API from a JSON object, which may be a line of a task file. Other flags override it.

It exits 0 if there is a reward, whatever its value, and 1 if there is none: after an invalid_task,
a platform_fault or a failed call.`,
		Example: `  paddock lease grade "$id" --tests ./tests:/tests --cwd /work --verify 'python3 -m pytest -q /tests'
  paddock lease grade "$id" --run 'python3 /app/solve.py' --cases cases.jsonl
  head -1 tasks.jsonl | paddock lease grade "$id" --from -`,
		Args: cobra.MatchAll(wantArgs(1, 1), func(*cobra.Command, []string) error {
			switch {
			case in.from == "-" && in.cases == "-":
				return errors.New("only one of --from and --cases can read stdin")
			case in.from == "" && in.flags.Verify == "" && in.flags.Run == "":
				return errors.New("give --verify, --run with --cases, or --from")
			case in.from == "" && (in.flags.Run == "") != (in.cases == ""):
				return errors.New("--run and --cases go together")
			}
			return nil
		}),
		ValidArgsFunction: completeLease,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			req, err := in.request(cmd.Context(), cmd.Flags())
			if err != nil {
				return err
			}
			grade, err := client.Grade(cmd.Context(), args[0], req)
			if err != nil {
				return err
			}
			if err := printGrade(cmd, grade); err != nil {
				return err
			}
			if grade.Reward == nil {
				return fmt.Errorf("there is no reward: the status is %s", grade.Status)
			}
			return nil
		}),
	}
	flags, req := cmd.Flags(), &in.flags
	flags.StringVar(&in.from, "from", "", "a JSON file with the API's fields, or - for stdin")
	flags.StringVar(&req.Verify, "verify", "", "the shell command that grades")
	flags.StringVar(&req.Run, "run", "", "in place of --verify, a shell command that is run once for each case")
	flags.StringVar(&in.cases, "cases", "", `a file with one {"stdin": ..., "stdout": ...} a line, or - for stdin`)
	flags.Var(placesFlag(&in.tests), "tests", "a local file or directory of hidden tests, and its path in the sandbox (repeatable)")
	flags.Var(placesFlag(&in.files), "file", "a local file that the task wrote before the steps, for the run without steps (repeatable)")
	flags.StringVar(&req.Cwd, "cwd", "", "where the verifier runs, and where relative paths start (default: the template's)")
	flags.StringVarP(&req.VerifyUser, "user", "u", "", "run the verifier as this user (default: the template's)")
	addEnvFlag(cmd, &req.VerifyEnv)
	flags.Var(allowFlag(&req.VerifyEgress), "allow", "the verifier's network, within the pool's; '' is none (default: the lease's)")
	flags.Var(secondsFlag(&req.VerifyTimeoutSeconds), "timeout", "the time limit of the verifier (default 10m), or of each case (default 10s)")
	flags.BoolVar(&req.KeepProcesses, "keep-processes", false, "let the episode's processes run beside the verifier")
	flags.StringArrayVar(&req.MayChange, "may-change", nil, "a path among the verifier's tools that an honest solution changes (repeatable)")
	flags.Var(rangeFlag(&req.RewardRange), "reward-range", "the least and the greatest reward (default -1,1)")
	flags.StringVar(&req.RewardKey, "reward-key", "", "the member of reward.json that is the reward")
	flags.BoolVar(&req.RequireRewardFile, "require-reward-file", false, "the exit code 0 earns nothing by itself")
	flags.BoolVar(&req.InPlace, "in-place", false, "grade in the lease's own sandbox, which then has the tests until a reset")
	cmd.MarkFlagsMutuallyExclusive("verify", "run")
	cmd.MarkFlagsMutuallyExclusive("verify", "cases")
	return cmd
}

// placesFlag gathers local paths by their paths in a sandbox. The second may hold colons.
func placesFlag(into *map[string]string) funcFlag {
	*into = map[string]string{}
	return funcFlag{"LOCAL:PATH", func(text string) error {
		local, place, _ := strings.Cut(text, ":")
		if local == "" || place == "" {
			return errors.New("write it as LOCAL:PATH, such as ./tests:/tests")
		}
		if other, taken := (*into)[place]; taken {
			return fmt.Errorf("%s already comes from %s", place, other)
		}
		(*into)[place] = local
		return nil
	}}
}

func rangeFlag(into *[]float64) funcFlag {
	return funcFlag{"LEAST,MOST", func(text string) error {
		if err := json.Unmarshal([]byte("["+text+"]"), into); err != nil || len(*into) != 2 || (*into)[0] >= (*into)[1] {
			return errors.New("write it as the least reward and a greater one, such as 0,100")
		}
		return nil
	}}
}

// request reads the files that the flags name.
func (in gradeInput) request(ctx context.Context, flags *pflag.FlagSet) (req api.GradeRequest, err error) {
	if in.from != "" {
		req, err = console.ReadInput(ctx, in.from, readGradeRequest)
		if err != nil {
			return req, err
		}
	}
	in.override(&req, flags)
	if in.cases != "" {
		req.Cases, err = console.ReadInput(ctx, in.cases, readCases)
		if err != nil {
			return req, err
		}
	}
	for _, place := range slices.Sorted(maps.Keys(in.tests)) {
		if err := leaseio.AddTests(&req, in.tests[place], place); err != nil {
			return req, fmt.Errorf("--tests: %w", err)
		}
	}
	for place, local := range in.files {
		text, err := leaseio.ReadText(local)
		if err != nil {
			return req, fmt.Errorf("--file: %w", err)
		}
		req.Files = merged(req.Files, map[string]string{place: text})
	}
	return req, req.Validate()
}

// override puts the flags that were given into req. Variables and paths that may change add to those it has.
func (in gradeInput) override(req *api.GradeRequest, flags *pflag.FlagSet) {
	given := in.flags
	flags.Visit(func(flag *pflag.Flag) {
		switch flag.Name {
		case "verify":
			req.Verify, req.Run, req.Cases = given.Verify, "", nil
		case "run":
			req.Verify, req.Run = "", given.Run
		case "cwd":
			req.Cwd = given.Cwd
		case "user":
			req.VerifyUser = given.VerifyUser
		case "env":
			req.VerifyEnv = merged(req.VerifyEnv, given.VerifyEnv)
		case "allow":
			req.VerifyEgress = given.VerifyEgress
		case "timeout":
			req.VerifyTimeoutSeconds = given.VerifyTimeoutSeconds
		case "keep-processes":
			req.KeepProcesses = given.KeepProcesses
		case "may-change":
			req.MayChange = append(req.MayChange, given.MayChange...)
		case "reward-range":
			req.RewardRange = given.RewardRange
		case "reward-key":
			req.RewardKey = given.RewardKey
		case "require-reward-file":
			req.RequireRewardFile = given.RequireRewardFile
		case "in-place":
			req.InPlace = given.InPlace
		}
	})
}

func merged(base, over map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, base)
	maps.Copy(all, over)
	return all
}

// episodeFields are the fields of a task line that say how to play it, and have no bearing on a grade.
var episodeFields = []string{
	"id", "pool", "template", "image", "env", "egress", "user", "steps", "timeout_seconds", "verify_in_fork", "verify_each_step",
}

// readGradeRequest refuses any other unknown field, since a misspelt one would change rewards unnoticed.
func readGradeRequest(r io.Reader) (req api.GradeRequest, err error) {
	text, err := io.ReadAll(r)
	if err != nil {
		return req, err
	}
	var fields map[string]json.RawMessage
	if err := strictjson.DecodeObject("the file", text, &fields); err != nil {
		return req, err
	}
	if _, ok := fields["harbor"]; ok {
		return req, errors.New(`a line with "harbor" is for 'paddock rollout': ` +
			"give --tests DIR/tests:/tests --verify 'bash /tests/test.sh' --require-reward-file --keep-processes")
	}
	for _, name := range episodeFields {
		delete(fields, name)
	}
	text, err = json.Marshal(fields)
	if err != nil {
		return req, err
	}
	err = strictjson.Decode(text, &req)
	return req, err
}

func readCases(r io.Reader) ([]api.Case, error) {
	lines, err := jsonl.Read(r)
	if err != nil {
		return nil, err
	}
	cases := make([]api.Case, len(lines))
	for i, line := range lines {
		if err := line.Decode(&cases[i]); err != nil {
			return nil, fmt.Errorf("line %d: %w", line.Number, err)
		}
	}
	return cases, nil
}

func printGrade(cmd *cobra.Command, grade api.Grade) error {
	if wantJSON(cmd) {
		return printJSON(cmd, grade)
	}
	rows := [][]string{{"Reward", exactReward(grade.Reward)}, {"Status", string(grade.Status)}}
	if grade.Error != nil {
		rows = append(rows, []string{"Error", console.OneLine(*grade.Error)})
	}
	for _, name := range slices.Sorted(maps.Keys(grade.Rewards)) {
		rows = append(rows, []string{"Member", name + "=" + exactReward(new(grade.Rewards[name]))})
	}
	for _, path := range grade.SetAside {
		rows = append(rows, []string{"Set aside", path})
	}
	if v := grade.Verify; v != nil {
		rows = append(rows, []string{"Verifier", replay.Title(api.Record{Result: v}) + " after " + console.Millis(v.DurationMS)})
	}
	if len(grade.Cases) > 0 {
		rows = append(rows, []string{"Cases", casesPassed(grade.Cases)})
	}
	var text bytes.Buffer
	if err := printTable(&text, rows); err != nil {
		return err
	}
	for _, output := range gradeOutputs(grade) {
		fmt.Fprintf(&text, "\n%s:\n", output.name)
		lines := console.LineWriter{Each: func(line string) { fmt.Fprintln(&text, "  "+line) }}
		_, _ = io.WriteString(&lines, output.text) // it never fails
		lines.Flush()
	}
	_, err := text.WriteTo(cmd.OutOrStdout())
	return err
}

func exactReward(reward *float64) string {
	if reward == nil {
		return "null"
	}
	return strconv.FormatFloat(*reward, 'g', -1, 64)
}

func casesPassed(cases []api.CaseResult) string {
	passed := len(slices.DeleteFunc(slices.Clone(cases), func(c api.CaseResult) bool { return !c.Passed }))
	summary := fmt.Sprintf("%d of %d passed", passed, len(cases))
	first := slices.IndexFunc(cases, func(c api.CaseResult) bool { return !c.Passed })
	switch {
	case first < 0:
		return summary
	case cases[first].ExitCode == nil:
		return fmt.Sprintf("%s; case %d timed out", summary, first+1)
	case *cases[first].ExitCode != 0:
		return fmt.Sprintf("%s; case %d had the exit code %d", summary, first+1, *cases[first].ExitCode)
	default:
		return fmt.Sprintf("%s; case %d wrote something else", summary, first+1)
	}
}

type namedOutput struct{ name, text string }

// gradeOutputs returns what the verifier wrote, or the first case that failed. The text is the sandbox's.
func gradeOutputs(grade api.Grade) []namedOutput {
	var stdout, stderr string
	if first := slices.IndexFunc(grade.Cases, func(c api.CaseResult) bool { return !c.Passed }); first >= 0 {
		stdout, stderr = grade.Cases[first].Stdout, grade.Cases[first].Stderr
	} else if grade.Verify != nil {
		stdout, stderr = replay.Streams(grade.Verify)
	}
	return slices.DeleteFunc([]namedOutput{{"stdout", stdout}, {"stderr", stderr}}, func(o namedOutput) bool { return o.text == "" })
}
