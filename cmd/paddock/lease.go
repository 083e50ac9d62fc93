package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/leaseio"
)

func newLeaseCommand() *cobra.Command {
	return newParentCommand("lease", "Hold sandboxes, and work in them",
		newLeaseCreateCommand(), newLeaseListCommand(), newLeaseShowCommand(), newLeaseExecCommand(),
		newLeaseCopyCommand(), newLeaseRenewCommand(), newLeaseResetCommand(), newLeaseReleaseCommand(),
		newLeaseEgressCommand(), newLeaseConnectionsCommand(),
		newLeaseForkCommand(), newLeasePauseCommand(), newLeaseResumeCommand(),
		newLeaseGradeCommand(), newLeaseTrajectoryCommand(), newLeaseAnnotateCommand(),
	)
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
		RunE: showing(func(ctx context.Context, client *api.Client, _ []string) (view, error) {
			if req.Count == 0 { // Validate has refused --count 0.
				lease, err := client.CreateLease(ctx, req.LeaseRequest)
				return lineView(lease, lease.ID), err
			}
			group, err := client.CreateGroup(ctx, req)
			return groupView(group), err
		}),
	}
	addLeaseFlags(cmd, &req.LeaseRequest)
	addEnvFlag(cmd, &req.Env)
	addLabelFlag(cmd, &req.Labels, "label the lease")
	addLifeFlags(cmd, &req.LeaseRequest)
	cmd.Flags().IntVarP(&req.Count, "count", "n", 0, "lease a group of this many, all or none")
	return cmd
}

func groupView(group api.Group) view {
	return view{group, rowsOf(group.Leases, func(l api.Lease) []string { return []string{l.ID} })}
}

func newLeaseListCommand() *cobra.Command {
	var labels map[string]string
	cmd := newListCommand("List leases", func(ctx context.Context, client *api.Client, _ []string) (view, error) {
		leases, err := client.Leases(ctx, labels)
		slices.SortStableFunc(leases, func(a, b api.Lease) int { return a.CreatedAt.Compare(b.CreatedAt) })
		rows := [][]string{{"ID", "POOL", "TEMPLATE", "NODE", "STEP", "STATE", "EXPIRES", "LABELS"}}
		for _, l := range leases {
			rows = append(rows, []string{l.ID, l.Pool, l.Template, l.Node, strconv.Itoa(l.Step), leaseState(l), leaseExpiry(l), joinLabels(l.Labels)})
		}
		return view{api.LeaseList{Leases: leases}, rows}, err
	})
	addLabelFlag(cmd, &labels, "list only leases with this label")
	return cmd
}

// newLeaseCallCommand returns a command that makes one call on a lease, and shows the lease.
func newLeaseCallCommand(name, short string, call func(context.Context, *api.Client, string) (api.Lease, error)) *cobra.Command {
	return &cobra.Command{
		Use:               name + " LEASE",
		Short:             short,
		Args:              wantArgs(1, 1),
		ValidArgsFunction: completeLease,
		RunE: showing(func(ctx context.Context, client *api.Client, args []string) (view, error) {
			l, err := call(ctx, client, args[0])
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
			return fieldsView(l, rows), err
		}),
	}
}

func newLeaseShowCommand() *cobra.Command {
	return newLeaseCallCommand("show", "Show a lease, and why it failed or ended",
		func(ctx context.Context, client *api.Client, id string) (api.Lease, error) {
			return client.Lease(ctx, id)
		})
}

func newLeaseRenewCommand() *cobra.Command {
	var req api.RenewRequest
	cmd := newLeaseCallCommand("renew", "Start a lease's TTL again",
		func(ctx context.Context, client *api.Client, id string) (api.Lease, error) {
			return client.Renew(ctx, id, req)
		})
	cmd.Flags().Var(secondsFlag(&req.TTLSeconds), "ttl", "change the TTL as well")
	return cmd
}

func newLeaseResetCommand() *cobra.Command {
	var req api.ResetRequest
	cmd := newLeaseCallCommand("reset", "Swap a lease's sandbox for a new one, or for a copy of a snapshot",
		func(ctx context.Context, client *api.Client, id string) (api.Lease, error) {
			return client.Reset(ctx, id, req)
		})
	addSnapshotFlag(cmd, &req.Snapshot, "reset to this snapshot (default: what the lease started from)")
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

func newLeaseForkCommand() *cobra.Command {
	var req api.ForkRequest
	cmd := &cobra.Command{
		Use:               "fork LEASE",
		Short:             "Copy a lease's sandbox into new leases, and print their ids",
		Long:              "Fork copies a sandbox's memory, processes and files into new leases, all or none. Each needs a free slot.",
		Example:           "  for child in $(paddock lease fork $id --count 3); do paddock lease exec $child -- ./try; done",
		Args:              cobra.MatchAll(wantArgs(1, 1), func(*cobra.Command, []string) error { return req.Validate() }),
		ValidArgsFunction: completeLease,
		RunE: showing(func(ctx context.Context, client *api.Client, args []string) (view, error) {
			group, err := client.Fork(ctx, args[0], req)
			return groupView(group), err
		}),
	}
	cmd.Flags().IntVarP(&req.Count, "count", "n", 1, "how many copies")
	cmd.Flags().Var(secondsFlag(&req.WaitSeconds), "wait", "how long to wait for free slots (default 1m)")
	cmd.Flags().Var(secondsFlag(&req.TTLSeconds), "ttl", "the copies' TTL (default: the lease's)")
	addLabelFlag(cmd, &req.Labels, "label the copies, in place of the lease's labels")
	return cmd
}

func newLeasePauseCommand() *cobra.Command {
	var req api.PauseRequest
	cmd := newLeaseCallCommand("pause", "Write a lease's sandbox to the store, and give up its slot",
		func(ctx context.Context, client *api.Client, id string) (api.Lease, error) {
			return client.Pause(ctx, id, req)
		})
	cmd.Flags().Var(secondsFlag(&req.TTLSeconds), "ttl", "end the lease if it stays paused this long (default: no limit)")
	return cmd
}

func newLeaseResumeCommand() *cobra.Command {
	var req api.ResumeRequest
	cmd := newLeaseCallCommand("resume", "Give a paused lease a slot again, or go on after a rollback",
		func(ctx context.Context, client *api.Client, id string) (api.Lease, error) {
			return client.Resume(ctx, id, req)
		})
	addPoolFlag(cmd, &req.Pool, "another pool of the same shape (default: the lease's)")
	cmd.Flags().Var(secondsFlag(&req.WaitSeconds), "wait", "how long to wait for a free slot (default 1m)")
	return cmd
}

func newLeaseEgressCommand() *cobra.Command {
	var egress *api.Egress
	cmd := &cobra.Command{
		Use:               "egress LEASE",
		Short:             "Show or change what a lease may reach",
		Example:           "  paddock lease egress $id --allow pypi.org --allow '*.pythonhosted.org'\n  paddock lease egress $id --allow ''",
		Args:              wantArgs(1, 1),
		ValidArgsFunction: completeLease,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) (err error) {
			var lease api.Lease
			if egress == nil {
				lease, err = client.Lease(cmd.Context(), args[0])
			} else {
				lease, err = client.SetEgress(cmd.Context(), args[0], *egress)
			}
			if err != nil {
				return err
			}
			rows := rowsOf(lease.Egress.Allow, func(entry string) []string { return []string{entry} })
			if len(rows) == 0 && !wantJSON(cmd) {
				cmd.PrintErrln("no network")
			}
			return printValue(cmd, api.Egress{Allow: append([]string{}, lease.Egress.Allow...)}, rows)
		}),
	}
	cmd.Flags().Var(allowFlag(&egress), "allow", "replace the list, and cut connections outside it; '' is no network (repeatable)")
	return cmd
}

func newLeaseConnectionsCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "connections LEASE",
		Short:             "List the connections that a lease made or was refused",
		Args:              wantArgs(1, 1),
		ValidArgsFunction: completeLease,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			list, err := client.Connections(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			rows := [][]string{{"STARTED", "TO", "VERDICT", "SENT", "RECEIVED", "REASON"}}
			incomplete := list.Truncated
			for _, c := range list.Connections {
				to := c.Host
				if c.Port != 0 {
					to = net.JoinHostPort(c.Host, strconv.Itoa(int(c.Port)))
				}
				rows = append(rows, []string{
					c.StartedAt.Local().Format(time.TimeOnly), to, c.Verdict,
					strconv.FormatInt(c.BytesSent, 10), strconv.FormatInt(c.BytesReceived, 10), c.Reason,
				})
				incomplete = incomplete || c.Omitted > 0
			}
			if incomplete && !wantJSON(cmd) {
				cmd.PrintErrln("paddock: there were more connections than the node keeps records of")
			}
			return printValue(cmd, list, rows)
		}),
	}
}

var leasePathPattern = regexp.MustCompile(`(?s)^([a-z0-9]+):(.*)$`)

func newLeaseCopyCommand() *cobra.Command {
	var user string
	cmd := &cobra.Command{
		Use:   "cp SOURCE TARGET",
		Short: "Copy a file or a directory into or out of a lease",
		Long: `Cp copies like cp -r. One side is written LEASE:PATH; the other is a local path, or - for stdin or stdout.

If TARGET is a directory or ends in /, SOURCE is copied into it. DIR/. stands for what DIR holds.
Nothing that a sandbox sends is written outside TARGET.`,
		Example: "  paddock lease cp ./repo $id:/work/\n  paddock lease cp $id:/logs/verifier/reward.txt -",
		Args: cobra.MatchAll(wantArgs(2, 2), func(_ *cobra.Command, args []string) error {
			if leasePathPattern.MatchString(args[0]) == leasePathPattern.MatchString(args[1]) {
				return errors.New("write exactly one of SOURCE and TARGET as LEASE:PATH; put ./ before a local name with a colon")
			}
			return nil
		}),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
			ids, _ := completeLeases(cmd, args, typed)
			if len(ids) == 0 || typed == "" {
				return nil, cobra.ShellCompDirectiveDefault
			}
			for i, id := range ids {
				ids[i] = strings.Replace(id, "\t", ":\t", 1)
			}
			return ids, cobra.ShellCompDirectiveNoSpace
		},
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			from, to := leasePathPattern.FindStringSubmatch(args[0]), leasePathPattern.FindStringSubmatch(args[1])
			_, err := console.Interruptible(cmd.Context(), func() (any, error) {
				if from != nil {
					return nil, leaseio.Lease{Client: client, ID: from[1]}.Download(cmd.Context(), from[2], args[1])
				}
				return nil, leaseio.Lease{Client: client, ID: to[1]}.Upload(cmd.Context(), args[0], to[2], user)
			})
			return err
		}),
	}
	cmd.Flags().StringVarP(&user, "user", "u", "", "who owns what is copied into the sandbox (default: the template's user)")
	return cmd
}
