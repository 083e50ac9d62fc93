package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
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
