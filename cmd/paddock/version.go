package main

import (
	"runtime"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/version"
)

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "version",
		Short:             "Print Paddock's version",
		Args:              wantArgs(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			value := map[string]string{"version": version.String(), "go": runtime.Version(), "platform": platform}
			return printText(cmd, value, "paddock %s %s %s\n", version.String(), runtime.Version(), platform)
		},
	}
}
