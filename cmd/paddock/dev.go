package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

func newDevCommand() *cobra.Command {
	var config devcluster.Config
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a whole cluster on this machine",
		Long: `Run Consul, Vault, Nomad, the driver and an allocator on free loopback ports, with the
template "base" and the pool "default". It needs root.

Once the pool is warm, DIR/env holds the variables that point a shell at the cluster. Ctrl-C
stops the cluster and all its jobs. Started again on DIR, it has the same templates and token.

Nomad and Consul run without ACLs, so any user of this machine can become root through them.
Pools with runtime = "qemu" run under emulation where KVM does not work. That is no security boundary.`,
		Args: cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) error { return checkDevSize(config) }),
		RunE: func(cmd *cobra.Command, _ []string) error { return runDev(cmd, config) },
	}
	cmd.Flags().StringVar(&config.Dir, "dir", "", "the cluster's directory (default ~/.local/state/paddock/dev)")
	cmd.Flags().IntVar(&config.Slots, "slots", devcluster.DefaultSlots, "slots in the pool, over all nodes")
	cmd.Flags().IntVar(&config.Nodes, "nodes", 1, "Nomad clients")
	cmd.Flags().StringSliceVar(&config.Classes, "classes", nil, "the first nodes' classes, such as cpu,cpu,gpu (default cpu, which the pool uses)")
	_ = cmd.MarkFlagDirname("dir")
	return cmd
}

func checkDevSize(config devcluster.Config) error {
	switch {
	case config.Slots < 1 || config.Slots > devcluster.MaxSlots:
		return fmt.Errorf("--slots must be from 1 to %d, not %d", devcluster.MaxSlots, config.Slots)
	case config.Nodes < 1 || config.Nodes > devcluster.MaxNodes:
		return fmt.Errorf("--nodes must be from 1 to %d, not %d", devcluster.MaxNodes, config.Nodes)
	default:
		return nil
	}
}

func runDev(cmd *cobra.Command, config devcluster.Config) error {
	if !cmd.Flags().Changed("dir") {
		home, err := os.UserHomeDir()
		if err != nil {
			return fmt.Errorf("give --dir: %w", err)
		}
		config.Dir = filepath.Join(home, ".local", "state", "paddock", "dev")
	}
	devcluster.UnsetForeignEnv()

	ctx := cmd.Context()
	config.Log = cmd.ErrOrStderr()
	cluster, err := devcluster.Start(ctx, config)
	if err != nil {
		return withDetails(cmd, err)
	}
	err = announceCluster(cmd, cluster, config)
	if err == nil {
		err = cluster.Supervise(ctx)
	}
	cmd.PrintErrln("Stopping")
	return withDetails(cmd, errors.Join(err, cluster.Stop()))
}

func announceCluster(cmd *cobra.Command, cluster *devcluster.Cluster, config devcluster.Config) error {
	if cluster.NoMicroVMs != nil {
		cmd.PrintErrln("This cluster runs no microVMs:", console.OneLine(cluster.NoMicroVMs.Error()))
	} else {
		cmd.PrintErrln("MicroVM pools use emulation if KVM does not work here. That is slow, and no security boundary.")
	}
	value := map[string]any{
		"env_file":    cluster.EnvFile(),
		"addr":        cluster.Addr,
		"dashboard":   cluster.Addr + allocator.DashboardPath,
		"nomad_addr":  cluster.NomadAddr,
		"consul_addr": cluster.ConsulAddr,
		"vault_addr":  cluster.VaultAddr,
		"slots":       config.Slots,
		"nodes":       config.Nodes,
	}
	return printText(cmd, value, `Paddock is ready at %s, and Nomad at %s. In another root shell:

    . %s
    paddock run -- echo hello

The dashboard is at %s, and takes that file's PADDOCK_TOKEN.
Press Ctrl-C to stop.
`, cluster.Addr, cluster.NomadAddr, devcluster.ShellQuote(cluster.EnvFile()), cluster.Addr+allocator.DashboardPath)
}

// withDetails prints the lines of err after the first, such as the end of a log, and returns the first.
func withDetails(cmd *cobra.Command, err error) error {
	if err == nil {
		return nil
	}
	summary, details, found := strings.Cut(err.Error(), "\n")
	if !found {
		return err
	}
	for line := range strings.SplitSeq(details, "\n") {
		cmd.PrintErrln(console.Printable(line))
	}
	return errors.New(summary)
}
