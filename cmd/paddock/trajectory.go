package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/replay"
)

func newLeaseTrajectoryCommand() *cobra.Command {
	var lines uint
	cmd := &cobra.Command{
		Use:               "trajectory LEASE",
		Short:             "Show what a lease did, also after its end",
		Long:              "Trajectory shows a lease's commands, their output and its other calls. With --json it prints the records, one a line.",
		Args:              wantArgs(1, 1),
		ValidArgsFunction: completeLease,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			body, err := client.OpenTrajectory(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			defer body.Close()
			if wantJSON(cmd) {
				_, err = io.Copy(cmd.OutOrStdout(), body)
				return err
			}
			records, err := api.ReadTrajectory(body)
			if err != nil {
				return err
			}
			return printTimeline(cmd.OutOrStdout(), records, lines)
		}),
	}
	cmd.Flags().UintVar(&lines, "lines", 10, "show this many of the last lines of each stream")
	return cmd
}

// longestRow is in characters. --json has the rest.
const longestRow = 1000

func printTimeline(out io.Writer, records []api.Record, most uint) error {
	w := bufio.NewWriter(out) // Flush reports its errors
	row := func(at, step, kind, text string) {
		if short := fmt.Sprintf("%.*s", longestRow, text); len(short) < len(text) {
			text = fmt.Sprintf("%s... (%d more bytes)", short, len(text)-len(short))
		}
		fmt.Fprintln(w, strings.TrimRight(console.Printable(fmt.Sprintf("%9s  %4s  %-10s  %s", at, step, kind, text)), " "))
	}
	stream := func(name, text string) {
		if text == "" {
			return
		}
		lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
		if uint(len(lines)) > most {
			left := uint(len(lines)) - most
			row("", "", "", fmt.Sprintf("%s: lines left out: %d", name, left))
			lines = lines[left:]
		}
		for _, line := range lines {
			row("", "", "", name+"| "+strings.ReplaceAll(strings.TrimSuffix(line, "\r"), "\t", "    "))
		}
	}
	row("TIME", "STEP", "KIND", "WHAT")
	var steps int
	var latest string // the id of the last command or process to start
	titles := map[string]string{}
	for _, r := range records {
		if r.Dropped > 0 {
			row("", "", "dropped", fmt.Sprintf("%d records", r.Dropped))
		}
		step, text := "", replay.Title(r)
		switch {
		case r.Start != nil:
			steps = r.Start.Step
		case r.Grade != nil:
		case r.Command != nil || r.Process != nil:
			latest, titles[r.ID] = r.ID, text
		case r.Kind == api.KindReset:
			steps++
			step = strconv.Itoa(steps)
		case r.Kind == api.KindResult && r.Result != nil:
			steps, step = max(steps, r.Result.Step), strconv.Itoa(r.Result.Step)
			text += " after " + console.Millis(r.Result.DurationMS)
		}
		if r.Error != nil {
			text = strings.TrimPrefix(fmt.Sprintf("%s: %s: %s", text, r.Error.Code, r.Error.Message), ": ")
		}
		if title, known := titles[r.ID]; known && r.ID != latest {
			text += " (" + title + ")"
		}
		row(fmt.Sprintf("%.3fs", r.At.Sub(records[0].At).Seconds()), step, string(r.Kind), text)
		if r.Result != nil {
			stdout, stderr := replay.Streams(r.Result)
			stream("out", stdout)
			stream("err", stderr)
		}
		if g := r.Grade; g != nil {
			if g.Error != nil {
				stream("why", *g.Error)
			}
			stream("set aside", strings.Join(g.SetAside, "\n"))
			if len(g.Cases) > 0 {
				row("", "", "", "cases: "+casesPassed(g.Cases))
			}
			for _, output := range gradeOutputs(*g) {
				stream(strings.TrimPrefix(output.name, "std"), output.text)
			}
		}
	}
	return w.Flush()
}

func newLeaseAnnotateCommand() *cobra.Command {
	var annotation api.Annotation
	var reward float64
	cmd := &cobra.Command{
		Use:     "annotate LEASE",
		Short:   "Add a reward or labels to a lease's trajectory, also after its end",
		Example: `  paddock lease annotate "$id" --reward 0.5 --label grader=v2`,
		Args: cobra.MatchAll(wantArgs(1, 1), func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("reward") {
				annotation.Reward = &reward
			} else if len(annotation.Labels) == 0 {
				return errors.New("give --reward, --label or both")
			}
			return annotation.Validate()
		}),
		ValidArgsFunction: completeLease,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			return client.Annotate(cmd.Context(), args[0], annotation)
		}),
	}
	cmd.Flags().Float64Var(&reward, "reward", 0, "the episode's reward")
	addLabelFlag(cmd, &annotation.Labels, "a label of the annotation")
	return cmd
}

// exitNoReplay is for an episode that cannot be run again to its end.
const exitNoReplay = 3

func newReplayCommand() *cobra.Command {
	var config replay.Config
	var ignore []string
	cmd := &cobra.Command{
		Use:   "replay (LEASE | FILE)",
		Short: "Run a recorded episode again, and show the first step that differs",
		Long: `Replay repeats a lease's trajectory in a new sandbox that has the same start. FILE holds the records
as JSON Lines, as 'paddock lease trajectory --json' prints them, and may be - for stdin.

It exits 0 if the episode runs the same, 1 if it differs, 3 if it cannot be replayed to its end,
and 125 if Paddock fails.`,
		Example:     `  paddock replay "$id" --ignore 'in [0-9.]+s'`,
		Annotations: map[string]string{handsOnExitCode: ""},
		Args: cobra.MatchAll(wantArgs(1, 1), func(*cobra.Command, []string) error {
			for _, text := range ignore {
				pattern, err := regexp.Compile(text)
				if err != nil {
					return fmt.Errorf("--ignore: %w", err)
				}
				config.Ignore = append(config.Ignore, pattern)
			}
			if config.Pool != "" {
				return api.CheckName("--pool", config.Pool)
			}
			return nil
		}),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			config.Client, config.Lease = client, args[0]
			if api.IDTime(args[0]).IsZero() {
				if err := readTrajectoryFile(cmd.Context(), args[0], &config); err != nil {
					return err
				}
			}
			report, err := replay.Run(cmd.Context(), config)
			if err != nil {
				return err
			}
			return printReplay(cmd, report)
		}),
	}
	flags := cmd.Flags()
	flags.BoolVar(&config.ExitCodesOnly, "exit-codes", false, "compare how commands and calls end, and neither output nor downloads")
	flags.StringArrayVar(&ignore, "ignore", nil, "a regular expression for output that may differ (repeatable)")
	flags.BoolVar(&config.RealTime, "real-time", false, "keep the time between calls, up to 5m each")
	addPoolFlag(cmd, &config.Pool, "replay in this pool (default: the recorded one)")
	return cmd
}

// readTrajectoryFile gives config a file's records, and the one lease among them that is no other's parent.
func readTrajectoryFile(ctx context.Context, path string, config *replay.Config) error {
	records, err := console.ReadInput(ctx, path, api.ReadTrajectory)
	if errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("%q is neither the id of a lease nor a file", path)
	} else if err != nil {
		return err
	}
	leases := map[string]bool{}
	for _, record := range records {
		leases[record.Lease] = true
	}
	for _, record := range records {
		if record.Start != nil && record.Start.Parent != record.Lease {
			delete(leases, record.Start.Parent)
		}
	}
	if len(leases) != 1 {
		return fmt.Errorf("%s has the records of %d episodes; give one lease's, with or without those of its ancestors", path, len(leases))
	}
	config.Lease, config.Records = slices.Collect(maps.Keys(leases))[0], records
	return nil
}

func printReplay(cmd *cobra.Command, report replay.Report) error {
	var status error
	same := fmt.Sprintf("steps: %d, other calls: %d", report.Steps, report.Calls)
	lines := []string{fmt.Sprintf("lease %s ran the same (%s)", report.Lease, same)}
	switch d := report.Difference; {
	case d != nil:
		status, lines = exitStatus(exitFailed), []string{d.Error()}
		for _, m := range d.Mismatches {
			lines = append(lines, "  "+m.In, "    recorded: "+m.Recorded, "    replayed: "+m.Replayed)
		}
		lines = append(lines, "see all of the replay with: paddock lease trajectory "+report.Replay)
	case report.Obstacle != nil:
		status, lines = exitStatus(exitNoReplay), []string{fmt.Sprintf("lease %s cannot be replayed: %v", report.Lease, report.Obstacle)}
		if report.Steps+report.Calls > 0 {
			lines = append(lines, fmt.Sprintf("until then it ran the same (%s)", same))
		}
	case report.Open:
		lines = append(lines, "its trajectory has no end: the lease goes on, or its last records were lost with its node")
	}
	if status == nil && report.SkippedGrades > 0 {
		lines = append(lines, fmt.Sprintf("grades are not repeated, since a trajectory lacks the hidden tests (skipped: %d)", report.SkippedGrades))
	}
	for i, line := range lines {
		lines[i] = console.Printable(line)
	}
	return cmp.Or(printText(cmd, report, "%s\n", strings.Join(lines, "\n")), status)
}
