package main

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
)

// completionLimit bounds the wait after a Tab.
const completionLimit = 2 * time.Second

func newClient(cmd *cobra.Command) (*api.Client, error) {
	config := api.ConfigFromEnv()
	if addr, _ := cmd.Flags().GetString("addr"); addr != "" {
		config.Addr = addr
	}
	return api.NewClient(config)
}

// withClient makes the RunE of a command that calls the API.
func withClient(run func(cmd *cobra.Command, client *api.Client, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		client, err := newClient(cmd)
		if err != nil {
			return err
		}
		return run(cmd, client, args)
	}
}

// showing makes the RunE of a command that calls the API and prints the view that run returns. The view
// is ignored if run fails, so run may build it from the zero values of a failed call.
func showing(run func(ctx context.Context, client *api.Client, args []string) (view, error)) func(*cobra.Command, []string) error {
	return withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
		v, err := run(cmd.Context(), client, args)
		if err != nil {
			return err
		}
		return printValue(cmd, v.value, v.rows)
	})
}

// newListCommand returns a command "list" that takes no arguments.
func newListCommand(short string, list func(context.Context, *api.Client, []string) (view, error)) *cobra.Command {
	return &cobra.Command{
		Use:               "list",
		Aliases:           []string{"ls"},
		Short:             short,
		Args:              wantArgs(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              showing(list),
	}
}

// newDeleteCommand returns a command "delete" that takes one or more of what.
func newDeleteCommand(what, short string, complete cobra.CompletionFunc, run func(*cobra.Command, *api.Client, []string) error) *cobra.Command {
	return &cobra.Command{
		Use:               "delete " + what + "...",
		Aliases:           []string{"rm"},
		Short:             short,
		Args:              wantArgs(1, -1),
		ValidArgsFunction: complete,
		RunE:              withClient(run),
	}
}

// completeFrom completes with what list gets from the cluster, and with nothing if that fails.
func completeFrom(list func(context.Context, *api.Client) ([]cobra.Completion, error)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		client, err := newClient(cmd)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), completionLimit)
		defer cancel()
		all, _ := list(ctx, client)
		var matches []cobra.Completion
		for _, completion := range all {
			if strings.HasPrefix(completion, typed) {
				matches = append(matches, completion)
			}
		}
		return matches, cobra.ShellCompDirectiveNoFileComp
	}
}

// completeNames completes with the name of each thing that list returns.
func completeNames[T any](list func(*api.Client, context.Context) ([]T, error), name func(T) string) cobra.CompletionFunc {
	return completeFrom(func(ctx context.Context, client *api.Client) (names []cobra.Completion, err error) {
		all, err := list(client, ctx)
		for _, item := range all {
			names = append(names, console.Printable(name(item)))
		}
		return names, err
	})
}

var (
	completePools    = completeNames((*api.Client).Pools, func(p api.Pool) string { return p.Name })
	completeTenants  = completeNames((*api.Client).Tenants, func(t api.Tenant) string { return t.Name })
	completeVolumes  = completeNames((*api.Client).Volumes, func(v api.Volume) string { return v.Name })
	completeTemplate = firstOnly(completeTemplates)
	completeLease    = firstOnly(completeLeases)
	completeDirs     = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
)

var completeLeases = completeFrom(func(ctx context.Context, client *api.Client) (ids []cobra.Completion, err error) {
	leases, err := client.Leases(ctx, nil)
	for _, lease := range leases {
		ids = append(ids, cobra.CompletionWithDesc(console.Printable(lease.ID), console.Printable(lease.Pool+" "+lease.Template)))
	}
	return ids, err
})

// firstOnly completes a command's first argument, and no other.
func firstOnly(complete cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return complete(cmd, args, typed)
	}
}

// deleteEach goes on past a name that is unknown or in use, and reports them all at the end.
func deleteEach(names []string, remove func(name string) error) error {
	var refusals []string
	for _, name := range names {
		err := remove(name)
		if code := api.CodeOf(err); code == api.CodeNotFound || code == api.CodeConflict || code == api.CodeInvalid {
			refusals = append(refusals, err.Error())
		} else if err != nil {
			return err
		}
	}
	if len(refusals) > 0 {
		return errors.New(strings.Join(refusals, "; "))
	}
	return nil
}
