package main

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
)

func init() { commands = append(commands, newLeaseCommand) }

func newLeaseCommand() *cobra.Command {
	cmd := newParentCommand("lease", "Hold sandboxes, and work in them")
	cmd.AddCommand(
		newLeaseCreateCommand(), newLeaseListCommand(), newLeaseShowCommand(), newLeaseExecCommand(),
		newLeaseCopyCommand(), newLeaseRenewCommand(), newLeaseResetCommand(), newLeaseReleaseCommand(),
		newLeaseEgressCommand(), newLeaseConnectionsCommand(),
		newLeaseForkCommand(), newLeasePauseCommand(), newLeaseResumeCommand(),
		newLeaseTrajectoryCommand(), newLeaseAnnotateCommand(),
	)
	return cmd
}

func newLeaseCreateCommand() *cobra.Command {
	var req api.GroupRequest
	cmd := &cobra.Command{
		Use:     "create",
		Short:   "Lease a sandbox, and print the lease's id",
		Example: "  id=$(paddock lease create --ttl 1h --label owner=$USER)",
		Args: cobra.MatchAll(wantArgs(0, 0), func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("count") {
				return req.Validate()
			}
			return req.LeaseRequest.Validate()
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, _ []string) error {
			if !cmd.Flags().Changed("count") {
				lease, err := client.CreateLease(cmd.Context(), req.LeaseRequest)
				if err != nil {
					return err
				}
				return printValue(cmd, lease, [][]string{{lease.ID}})
			}
			group, err := client.CreateGroup(cmd.Context(), req)
			if err != nil {
				return err
			}
			return printGroup(cmd, group)
		}),
	}
	addLeaseFlags(cmd, &req.LeaseRequest)
	addEnvFlag(cmd, &req.Env)
	addLabelFlag(cmd, &req.Labels, "label the lease")
	addLifeFlags(cmd, &req.LeaseRequest)
	cmd.Flags().IntVarP(&req.Count, "count", "n", 0, "lease a group of this many, all or none")
	return cmd
}

func printGroup(cmd *cobra.Command, group api.Group) error {
	var rows [][]string
	for _, lease := range group.Leases {
		rows = append(rows, []string{lease.ID})
	}
	return printValue(cmd, group, rows)
}

func newLeaseListCommand() *cobra.Command {
	var labels map[string]string
	cmd := &cobra.Command{
		Use:               "list",
		Aliases:           []string{"ls"},
		Short:             "List leases",
		Args:              wantArgs(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, _ []string) error {
			leases, err := client.Leases(cmd.Context(), labels)
			if err != nil {
				return err
			}
			slices.SortStableFunc(leases, func(a, b api.Lease) int { return a.CreatedAt.Compare(b.CreatedAt) })
			rows := [][]string{{"ID", "POOL", "TEMPLATE", "NODE", "STEP", "STATE", "EXPIRES", "LABELS"}}
			for _, l := range leases {
				rows = append(rows, []string{l.ID, l.Pool, l.Template, l.Node, strconv.Itoa(l.Step), leaseState(l), leaseExpiry(l), joinLabels(l.Labels)})
			}
			return printValue(cmd, api.LeaseList{Leases: leases}, rows)
		}),
	}
	addLabelFlag(cmd, &labels, "list only leases with this label")
	return cmd
}

// newLeaseCallCommand returns a command that makes one call on a lease, and shows the lease.
func newLeaseCallCommand(name, short string, call func(*cobra.Command, *api.Client, string) (api.Lease, error)) *cobra.Command {
	return &cobra.Command{
		Use:               name + " LEASE",
		Short:             short,
		Args:              wantArgs(1, 1),
		ValidArgsFunction: completeLease,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			l, err := call(cmd, client, args[0])
			if err != nil {
				return err
			}
			rows := [][]string{
				{"ID", l.ID},
				{"State", leaseState(l)},
				{"Step", strconv.Itoa(l.Step)},
				{"Verdict", string(l.Verdict())},
				{"Fault", string(l.Fault)},
				{"Detail", l.Detail},
				{"Disturbed", strings.Join(l.Disturbed, ", ")},
				{"Pool", l.Pool},
				{"Template", l.Template},
				{"Digest", l.TemplateDigest},
				{"Snapshot", l.Snapshot},
				{"Volumes", joinMounts(l.Volumes)},
				{"Node", l.Node},
				{"Egress", strings.Join(l.Egress.Allow, ", ")},
				{"Created", l.CreatedAt.Local().Format(time.RFC3339)},
				{"Expires", leaseExpiry(l)},
				{"Labels", joinLabels(l.Labels)},
			}
			if l.RolledBack != nil {
				rows = append(rows, []string{"Next", "its node was lost; go on with: paddock lease resume " + l.ID})
			}
			return printFields(cmd, l, rows)
		}),
	}
}

func newLeaseShowCommand() *cobra.Command {
	return newLeaseCallCommand("show", "Show a lease, and why it failed or ended",
		func(cmd *cobra.Command, client *api.Client, id string) (api.Lease, error) {
			return client.Lease(cmd.Context(), id)
		})
}

func newLeaseRenewCommand() *cobra.Command {
	var req api.RenewRequest
	cmd := newLeaseCallCommand("renew", "Start a lease's TTL again",
		func(cmd *cobra.Command, client *api.Client, id string) (api.Lease, error) {
			return client.Renew(cmd.Context(), id, req)
		})
	cmd.Flags().Var(secondsFlag{&req.TTLSeconds}, "ttl", "change the TTL as well")
	return cmd
}

func newLeaseResetCommand() *cobra.Command {
	var req api.ResetRequest
	cmd := newLeaseCallCommand("reset", "Swap a lease's sandbox for a new one, or roll it back to a snapshot",
		func(cmd *cobra.Command, client *api.Client, id string) (api.Lease, error) {
			return client.Reset(cmd.Context(), id, req)
		})
	addSnapshotFlag(cmd, &req.Snapshot, "roll back to this snapshot (default: what the lease started from)")
	return cmd
}

const sessionHelp = `
The same holds with --session, where the arguments are joined into one line for the session's shell.`

func newLeaseExecCommand() *cobra.Command {
	var req api.ExecRequest
	cmd := &cobra.Command{
		Use:               "exec [flags] LEASE -- COMMAND [ARG...]",
		Short:             "Run a command in a lease",
		Long:              "Exec runs a command in a lease's sandbox.\n\n" + commandHelp + sessionHelp,
		Args:              wantArgs(2, -1),
		ValidArgsFunction: completeLease,
		Annotations:       map[string]string{handsOnExitCode: ""},
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			if req.Session == "" {
				req.Argv = args[1:]
			} else {
				req.Command = strings.Join(args[1:], " ")
			}
			return runCommand(cmd, client, args[0], req)
		}),
	}
	addCommandFlags(cmd, &req)
	cmd.Flags().StringVar(&req.Session, "session", "", "run in this shell, which keeps its directory and variables")
	return cmd
}

func newLeaseReleaseCommand() *cobra.Command {
	var labels map[string]string
	cmd := &cobra.Command{
		Use:     "release (LEASE... | --label KEY=VALUE)",
		Aliases: []string{"rm"},
		Short:   "End leases, by id or by label",
		Args: func(_ *cobra.Command, args []string) error {
			if (len(args) > 0) == (len(labels) > 0) {
				return errors.New("give either the ids of leases or --label")
			}
			return nil
		},
		ValidArgsFunction: completeLeases,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			if len(labels) > 0 {
				return client.ReleaseByLabel(cmd.Context(), labels)
			}
			var unknown []string
			for _, id := range args {
				if err := client.Release(cmd.Context(), id); api.CodeOf(err) == api.CodeNotFound {
					unknown = append(unknown, id) // no reason to keep the others
				} else if err != nil {
					return err
				}
			}
			if len(unknown) > 0 {
				return fmt.Errorf("no such lease: %s", strings.Join(unknown, ", "))
			}
			return nil
		}),
	}
	addLabelFlag(cmd, &labels, "release every lease with this label")
	return cmd
}

func leaseState(l api.Lease) string {
	switch {
	case l.Reason != "" && l.RolledBack == nil:
		return fmt.Sprintf("%s (%s)", l.State, l.Reason)
	case l.RolledBack != nil:
		return fmt.Sprintf("%s (rolled back to step %d)", l.State, l.RolledBack.Step)
	case l.Standby:
		return fmt.Sprintf("%s (standby)", l.State)
	default:
		return string(l.State)
	}
}

func leaseExpiry(l api.Lease) string {
	if l.State == api.StateEnded {
		return ""
	}
	return formatExpiry(l.ExpiresAt)
}

func formatExpiry(at time.Time) string {
	if at.IsZero() {
		return "never"
	}
	return "in " + max(time.Until(at), 0).Round(time.Second).String()
}

func joinLabels(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return strings.Join(pairs, ",")
}
