package main

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
)

func newSnapshotCommand() *cobra.Command {
	return newParentCommand("snapshot", "Save a sandbox's memory, processes and files",
		newSnapshotCreateCommand(), newSnapshotListCommand(), newSnapshotShowCommand(),
		newDeleteCommand("SNAPSHOT", "Delete snapshots; leases that started from them go on", completeSnapshots, deleteSnapshots))
}

func newSnapshotCreateCommand() *cobra.Command {
	var req api.SnapshotRequest
	cmd := &cobra.Command{
		Use:               "create LEASE",
		Short:             "Take a snapshot of a lease, which goes on, and print the snapshot's id",
		Example:           "  paddock snapshot create $id --name installed\n  paddock shell --snapshot installed",
		Args:              cobra.MatchAll(wantArgs(1, 1), func(*cobra.Command, []string) error { return req.Validate() }),
		ValidArgsFunction: completeLease,
		RunE: showing(func(ctx context.Context, client *api.Client, args []string) (view, error) {
			snapshot, err := client.CreateSnapshot(ctx, args[0], req)
			return lineView(snapshot, snapshot.ID), err
		}),
	}
	cmd.Flags().StringVar(&req.Name, "name", "", "a name that stands for its id")
	cmd.Flags().Var(secondsFlag(&req.TTLSeconds), "ttl", "delete it after this long (default: never with --name, and 24h without)")
	cmd.Flags().BoolVar(&req.Async, "async", false, "do not wait until the store has it")
	return cmd
}

func newSnapshotListCommand() *cobra.Command {
	var lease string
	cmd := newListCommand("List snapshots", func(ctx context.Context, client *api.Client, _ []string) (view, error) {
		snapshots, err := client.Snapshots(ctx, lease)
		slices.SortStableFunc(snapshots, func(a, b api.Snapshot) int { return a.CreatedAt.Compare(b.CreatedAt) })
		rows := [][]string{{"ID", "NAME", "LEASE", "TEMPLATE", "SIZE", "CREATED", "EXPIRES"}}
		for _, s := range snapshots {
			created := formatTime(s.CreatedAt)
			rows = append(rows, []string{s.ID, s.Name, s.Lease, s.Template, snapshotSize(s), created, snapshotExpiry(s)})
		}
		return view{api.SnapshotList{Snapshots: snapshots}, rows}, err
	})
	cmd.Flags().StringVar(&lease, "lease", "", "list only the snapshots of this lease")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("lease", completeLeases))
	return cmd
}

func newSnapshotShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "show SNAPSHOT",
		Short:             "Show a snapshot, by id or name, and what a slot needs to restore it",
		Args:              wantArgs(1, 1),
		ValidArgsFunction: firstOnly(completeSnapshots),
		RunE: showing(func(ctx context.Context, client *api.Client, args []string) (view, error) {
			s, err := client.Snapshot(ctx, args[0])
			return fieldsView(s, [][]string{
				{"ID", s.ID},
				{"Name", s.Name},
				{"Lease", s.Lease},
				{"Parent", s.Parent},
				{"Pool", s.Pool},
				{"Template", s.Template},
				{"Digest", s.TemplateDigest},
				{"Size", snapshotSize(s)},
				{"Egress", strings.Join(s.Egress.Allow, ", ")},
				{"Volumes", joinMounts(s.Volumes)},
				{"Needs", s.Needs.Shape.String()},
				{"Build", s.Needs.Build},
				{"Created", s.CreatedAt.Local().Format(time.RFC3339)},
				{"Expires", snapshotExpiry(s)},
			}), err
		}),
	}
}

func deleteSnapshots(cmd *cobra.Command, client *api.Client, args []string) error {
	return deleteEach(args, func(ref string) error {
		// The API reports no error for an unknown snapshot, which would hide a misspelled name.
		snapshot, err := client.Snapshot(cmd.Context(), ref)
		if err != nil {
			return err
		}
		return client.DeleteSnapshot(cmd.Context(), snapshot.ID)
	})
}

var completeSnapshots = completeFrom(func(ctx context.Context, client *api.Client) (refs []cobra.Completion, err error) {
	snapshots, err := client.Snapshots(ctx, "")
	for _, s := range snapshots {
		about := console.Printable(s.Template + " " + formatTime(s.CreatedAt))
		if s.Name != "" {
			refs = append(refs, cobra.CompletionWithDesc(console.Printable(s.Name), about))
		}
		refs = append(refs, cobra.CompletionWithDesc(console.Printable(s.ID), about))
	}
	return refs, err
})

func snapshotSize(s api.Snapshot) string {
	if !s.Durable {
		return "not yet stored"
	}
	return console.Bytes(s.Bytes)
}

func snapshotExpiry(s api.Snapshot) string {
	if s.ExpiresAt == nil {
		return "never"
	}
	return formatExpiry(*s.ExpiresAt)
}
