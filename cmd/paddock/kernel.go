package main

import (
	"errors"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/kernel"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

func init() { commands = append(commands, newKernelCommand) }

func newKernelCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "kernel DIR",
		Short: "Make a kernel directory for microVMs",
		Long: `Download Debian's current cloud kernel, check it against Debian's signature, and unpack it
as DIR/vmlinuz, DIR/config and DIR/modules. DIR must be absent or empty. Nothing is installed.

Make it once and copy it to every node: a snapshot restores only with the kernel that it was taken with.
On Debian this uses the host's apt mirrors. Elsewhere it needs root, and uses the apt of the base root
that 'paddock setup' makes.`,
		Example: "  paddock kernel /opt/paddock/kernel",
		Args:    cobra.ExactArgs(1),
		ValidArgsFunction: func(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
			return nil, cobra.ShellCompDirectiveFilterDirs
		},
		RunE: runKernel,
	}
}

func runKernel(cmd *cobra.Command, args []string) error {
	if args[0] == "" {
		return errors.New("the directory's name is empty")
	}
	dir, err := filepath.Abs(args[0])
	if err != nil {
		return err
	}
	release, err := toolchain.FromEnv().WriteKernel(cmd.Context(), dir)
	if err != nil {
		return err
	}
	if _, err := kernel.Open(dir); err != nil {
		return err
	}
	return printValue(cmd, map[string]string{"dir": dir, "release": release}, [][]string{{"dir", dir}, {"release", release}})
}
