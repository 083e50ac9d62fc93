package main

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/version"
)

func init() { commands = append(commands, newVersionCommand) }

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "version",
		Short:             "Print Paddock's version",
		Args:              wantArgs(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			if wantJSON(cmd) {
				return printJSON(cmd, map[string]string{"version": version.String(), "go": runtime.Version(), "platform": platform})
			}
			_, err := fmt.Fprintln(cmd.OutOrStdout(), "paddock", version.String(), runtime.Version(), platform)
			return err
		},
	}
}
