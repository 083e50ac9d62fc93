package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/provision"
)

func init() { commands = append(commands, newBootstrapCommand) }

func newBootstrapCommand() *cobra.Command {
	var req provision.Request
	cmd := &cobra.Command{
		Use:   "bootstrap",
		Short: "Prepare Vault and the ACLs, and write join files",
		Long: "On the first server, once its Consul, Vault and Nomad run: initialize and unseal Vault, install the\n" +
			"policies, give each machine its tokens, and write a join file for each that is named.\n\n" +
			"It is safe to repeat. Run it again to add machines or tenants, after an upgrade, and after a\n" +
			"server's restart, which seals its Vault. /etc/paddock/cluster/admin.env points a shell at the cluster.",
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			req.Log = func(format string, args ...any) { cmd.PrintErrln(oneLine(fmt.Sprintf(format, args...))) }
			paths, err := provision.Bootstrap(cmd.Context(), req)
			if err != nil {
				return err
			}
			return printWritten(cmd, paths)
		},
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&req.Nodes, "node", nil, "write a join file for the node of this `name`; repeatable")
	flags.StringSliceVar(&req.Servers, "server", nil, "write one for another server, given as `NAME=ADDRESS`; repeatable")
	flags.StringVar(&req.Out, "out", "", "the `directory` for join files (default "+provision.JoinDir+")")
	flags.StringSliceVar(&req.Tenants, "tenant", nil, "make a Nomad namespace of this `name`, and a token for its jobs' authors; repeatable")
	flags.StringSliceVar(&req.Revoke, "revoke", nil, "end the tokens of the machine of this `name`; repeatable")
	flags.DurationVar(&req.Wait, "wait", 5*time.Minute, "how long to wait for each of Vault, Consul and Nomad")
	flags.StringVar(&req.Root, "root", "/", "the `directory` that 'paddock configure' was given")
	return cmd
}
