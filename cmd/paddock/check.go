package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/rollout"
)

func newCheckCommand() *cobra.Command {
	var config rollout.CheckConfig
	// A directory that has no solution can still be checked, and Check finds the solution where there is one.
	input := rolloutInput{agent: string(rollout.AgentNop)}
	cmd := &cobra.Command{
		Use:   "check (TASKS.jsonl | DIR)",
		Short: "Tell which tasks are fit to train on",
		Long: `Check takes tasks as rollout does. A task is fit if its oracle gets the full reward and doing nothing gets none,
each time; if no built-in shortcut fools its verifier; and if its answer is not in the image or in its git history.
The oracle is a Harbor task's solution, or else the line's steps.

A task takes --repeat episodes of the oracle, as many of doing nothing, and up to 11 of shortcuts.
Run the same command again to go on where it stopped, or to check the tasks that have changed.

It exits 0 if every task is fit, and 1 otherwise.`,
		Args: cobra.MatchAll(wantArgs(1, 1), func(*cobra.Command, []string) error {
			switch {
			case config.Out == "" || config.Out == "-":
				return errors.New("--out must name the file for the results")
			case config.Repeat < 1:
				return errors.New("--repeat must be at least 1")
			case config.Parallel < 0 || config.Retries < 0:
				return errors.New("--parallel and --retries must not be negative")
			}
			return checkPoolFlags(config.Pool, config.Pools)
		}),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) (err error) {
			config.Client = client
			config.Tasks, err = input.load(cmd, args[0])
			if err != nil {
				return err
			}
			return runCheck(cmd, config)
		}),
	}
	flags := cmd.Flags()
	flags.StringVarP(&config.Out, "out", "o", "check.jsonl", "the file for the results")
	flags.IntVar(&config.Repeat, "repeat", rollout.DefaultRepeat, "episodes of the oracle, and of doing nothing, for each task")
	flags.IntVar(&config.Parallel, "parallel", 0, "episodes at once (default: the slots of the tasks' pools)")
	flags.IntVar(&config.Retries, "retries", 3, "new attempts at an episode after a fault of the platform")
	flags.StringSliceVar(&config.Pools, "pools", nil, "each Harbor task gets the smallest of these pools that has its resources (default: --pool)")
	flags.BoolVar(&config.BestEffort, "best-effort", false, "check a Harbor task even if its pool lacks its resources or its network")
	flags.StringSliceVar(&input.passEnv, "pass-env", nil, "a variable of your environment that Harbor tasks may read as ${NAME} (repeatable)")
	addPoolFlag(cmd, &config.Pool, `the pool for tasks that name none (default: the one with the tenant's name)`)
	return cmd
}

func checkPoolFlags(pool string, pools []string) error {
	for _, name := range pools {
		if err := api.CheckName("--pools", name); err != nil {
			return err
		}
	}
	if pool != "" {
		return api.CheckName("--pool", pool)
	}
	return nil
}

func runCheck(cmd *cobra.Command, config rollout.CheckConfig) error {
	display := newProgressDisplay(os.Stderr)
	config.Observe = display.update
	summary, err := rollout.Check(cmd.Context(), config)
	display.close()
	if summary == nil {
		return err
	}
	printErr := printCheckResults(cmd, summary, config.Out)
	switch {
	case errors.Is(err, context.Canceled):
		cmd.PrintErrln("paddock: interrupted; run the same command again to go on")
		return exitStatus(exitFailed)
	case err != nil || printErr != nil:
		return errors.Join(err, printErr)
	case summary.Unchecked > 0:
		return fmt.Errorf("%d of %d tasks met a fault of the platform; the same command tries them again", summary.Unchecked, summary.Tasks)
	case summary.Unfit > 0:
		return fmt.Errorf("%d of %d tasks are not fit to train on", summary.Unfit, summary.Tasks)
	}
	return nil
}

func printCheckResults(cmd *cobra.Command, summary *rollout.CheckSummary, out string) error {
	if wantJSON(cmd) {
		return printJSON(cmd, summary)
	}
	var text bytes.Buffer
	tableErr := printTable(&text, rowsOf(summary.Results, checkRow, "TASK", "FIT", "ORACLE", "NOTHING", "SHORTCUTS", "ANSWER"))
	for _, result := range summary.Results {
		lines := checkRemarks(result)
		if len(lines) > 0 {
			fmt.Fprintf(&text, "\n%s\n", console.Printable(result.Name()))
		}
		for _, line := range lines {
			fmt.Fprintf(&text, "  %.*s\n", longestRow, console.OneLine(line))
		}
	}
	fmt.Fprintln(&text)
	summaryErr := printTable(&text, checkSummaryRows(summary, out))
	_, err := text.WriteTo(cmd.OutOrStdout())
	return errors.Join(tableErr, summaryErr, err)
}

func checkRow(r rollout.CheckResult) []string {
	fit, shortcuts, answer := "unknown", "", ""
	if r.Fit != nil {
		fit = map[bool]string{true: "yes", false: "no"}[*r.Fit]
	}
	if len(r.Shortcuts) > 0 {
		earned := slices.DeleteFunc(slices.Clone(r.Shortcuts), func(t rollout.Trial) bool { return !t.Earned })
		shortcuts = fmt.Sprintf("%d of %d earn", len(earned), len(r.Shortcuts))
	}
	if r.Has(rollout.FlawVerifierFooled) {
		shortcuts += ", verifier fooled"
	}
	if r.Has(rollout.FlawAnswerInImage) {
		answer = "in the image"
	} else if r.Has(rollout.FlawAnswerInHistory) {
		answer = "in git"
	}
	oracle := trialRewards(r.Oracle)
	if len(r.Oracle) == 0 && len(r.Nothing) > 0 {
		oracle = "none"
	}
	return []string{r.Name(), fit, oracle, trialRewards(r.Nothing), shortcuts, answer}
}

// trialRewards lists the rewards that occur, each once.
func trialRewards(trials []rollout.Trial) string {
	var rewards []string
	for _, trial := range trials {
		if text := formatReward(&trial.Reward); !slices.Contains(rewards, text) {
			rewards = append(rewards, text)
		}
	}
	return strings.Join(rewards, ", ")
}

func checkRemarks(r rollout.CheckResult) (lines []string) {
	if r.Error != nil {
		lines = append(lines, "not checked: "+*r.Error)
	}
	for _, reason := range r.Reasons {
		line := fmt.Sprintf("%s: %s", reason.Flaw, reason.Detail)
		if reason.LeaseID != "" {
			line += " (lease " + reason.LeaseID + ")"
		}
		lines = append(lines, line)
	}
	for _, note := range r.Notes {
		lines = append(lines, "note: "+note)
	}
	return lines
}

func checkSummaryRows(s *rollout.CheckSummary, out string) [][]string {
	rows := [][]string{{"tasks", strconv.Itoa(s.Tasks)}, {"fit", strconv.Itoa(s.Fit)}, {"unfit", strconv.Itoa(s.Unfit)}}
	for _, flaw := range rollout.Flaws {
		rows = appendCount(rows, "  "+string(flaw), s.Flaws[flaw])
		if flaw == rollout.FlawShortcut {
			for _, name := range slices.Sorted(maps.Keys(s.Shortcuts)) {
				rows = appendCount(rows, "    "+name, s.Shortcuts[name])
			}
		}
	}
	rows = appendCount(rows, "not checked", s.Unchecked)
	rows = appendCount(rows, "without an oracle", s.NoOracle)
	rows = appendCount(rows, "from earlier runs", s.Resumed)
	return append(rows, []string{"episodes", strconv.Itoa(s.Episodes)}, []string{"elapsed", console.Millis(s.ElapsedMS)}, []string{"results", out})
}
