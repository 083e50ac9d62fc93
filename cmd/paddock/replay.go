package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/replay"
)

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
	for i, line := range lines {
		lines[i] = console.Printable(line)
	}
	return cmp.Or(printText(cmd, report, "%s\n", strings.Join(lines, "\n")), status)
}
