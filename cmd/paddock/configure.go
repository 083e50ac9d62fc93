package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/provision"
)

func newConfigureCommand() *cobra.Command {
	var m provision.Machine
	var qemu driver.QEMUConfig
	node := pflag.NewFlagSet("node", pflag.ContinueOnError)
	cmd := &cobra.Command{
		Use:   "configure --role server|cpu|gpu --address IP (--store STORE | --join FILE)",
		Short: "Write this machine's configuration for its role",
		Long: "Write the configuration of Consul, Vault, Nomad, the driver and the allocator into /etc/paddock.\n" +
			"It starts nothing, and is safe to repeat; a service that runs must be restarted to see a change.\n\n" +
			"A server without --join begins a cluster, and keeps its secrets in /etc/paddock/cluster.\n" +
			"Every other machine needs the file that 'paddock bootstrap' writes for it on that server.",
		Args: cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) (err error) {
			node.VisitAll(func(flag *pflag.Flag) {
				if flag.Changed && m.Role == provision.Server {
					err = fmt.Errorf("--%s is for nodes; a server runs no sandbox", flag.Name)
				}
			})
			return err
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if qemu.Kernel != "" {
				m.Driver.QEMU = &qemu
			}
			if m.Name == "" && m.JoinFile == "" {
				host, _ := os.Hostname()
				m.Name, _, _ = strings.Cut(strings.ToLower(host), ".")
			}
			if m.HasGRPCTLS, err = agentconfig.ConsulHasGRPCTLS(cmd.Context(), "consul"); err != nil {
				return fmt.Errorf("install Consul first, since its configuration depends on its version: %w", err)
			}
			paths, err := provision.Configure(m)
			if err != nil {
				return err
			}
			return printWritten(cmd, paths)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&m.Role, "role", "", "server, or the class of a node: cpu or gpu")
	flags.StringVar(&m.Address, "address", "", "the IPv4 `address` at which the other machines reach this one")
	flags.StringVar(&m.JoinFile, "join", "", "this machine's join `file`")
	flags.StringVar(&m.Name, "name", "", "first server: its `name` (default: the host's)")
	flags.StringVar(&m.Store, "store", "", "first server: an s3:// `URL`, or a directory that every machine mounts at one path")
	flags.StringVar(&m.DNSName, "dns-name", "", "first server: a `name` that leads to every server, for Vault and the API")
	flags.StringVar(&m.Root, "root", "/", "write under this `directory`, and run from there")
	node.IntVar(&m.ReservedMB, "reserved-mb", 1024, "node: the memory that jobs may not reserve")
	node.IntVar(&m.Driver.Spares, "spares", 16, "node: sandboxes kept ready for resets")
	node.IntVar(&m.Driver.CacheMB, "cache-mb", 51200, "node: the bound on unpacked templates")
	node.StringVar(&m.Driver.VolumeDir, "volume-dir", "", "node: the `directory` of leases' volumes, which nodes may share")
	node.StringVar(&m.Driver.Runsc, "runsc", "", "node: run this `program` of a gVisor release instead of paddock-sentry")
	node.StringVar(&m.Driver.GVisorPlatform, "gvisor-platform", "", "node: gVisor's `platform`: systrap, the default, or kvm")
	node.StringVar(&qemu.Kernel, "qemu-kernel", "", "node: run microVMs, with the kernel in this `directory`")
	node.BoolVar(&m.Driver.Egress.AllowPrivate, "allow-private", false, "node: let jobs' egress reach the node's own network and files")
	node.StringVar(&m.Driver.Egress.Proxy, "egress-proxy", "", "node: the `URL` of a company proxy for sandboxes' connections")
	node.BoolVar(&m.Driver.Egress.ProxyResolves, "egress-proxy-resolves", false, "node: give that proxy names instead of addresses")
	node.StringArrayVar(&m.OtherDrivers, "allow-driver", nil, "node: let every job use this task `driver` too, such as docker; repeatable")
	node.StringArrayVar(&m.OtherPlugins, "plugin", nil, "node: load this `file` of "+provision.PluginDir+" too, such as nomad-device-nvidia; repeatable")
	flags.AddFlagSet(node)
	_ = cmd.MarkFlagRequired("role")
	_ = cmd.MarkFlagRequired("address")
	return cmd
}

func printWritten(cmd *cobra.Command, paths []string) error {
	rows := rowsOf(paths, func(path string) []string { return []string{"Wrote " + path} })
	return printValue(cmd, map[string][]string{"files": paths}, rows)
}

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
			req.Log = func(format string, args ...any) { cmd.PrintErrln(console.OneLine(fmt.Sprintf(format, args...))) }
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
