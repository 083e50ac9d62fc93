package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

const (
	// cleanUpLimit bounds the calls that are made on the way out, also after Ctrl-C.
	cleanUpLimit = 15 * time.Second
	// completionLimit bounds the wait after a Tab.
	completionLimit = 2 * time.Second
)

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

// cleanUp makes a call that must be tried even if the command was interrupted, and warns if it fails.
func cleanUp(cmd *cobra.Command, what string, call func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(cmd.Context()), cleanUpLimit)
	defer cancel()
	if err := call(ctx); err != nil {
		cmd.PrintErrln("paddock:", oneLine(fmt.Sprintf("could not %s: %v", what, err)))
	}
}

// keepLease renews a lease until ctx is done or the lease is gone. Background processes and tunnels may be silent for longer than its TTL.
func keepLease(ctx context.Context, client *api.Client, id string) error {
	const shortest, longest = 250 * time.Millisecond, 30 * time.Second // our clock may disagree with the node's
	for period := shortest; ; {
		if err := clock.Sleep(ctx, period); err != nil {
			return err
		}
		lease, err := client.Renew(ctx, id, api.RenewRequest{})
		if code := api.CodeOf(err); code == api.CodeLeaseEnded || code == api.CodeNotFound || code == api.CodeUnauthorized {
			return err
		}
		if err == nil {
			period = min(max(time.Until(lease.ExpiresAt)/3, shortest), longest)
		}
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

var completePools = completeFrom(func(ctx context.Context, client *api.Client) (names []cobra.Completion, err error) {
	pools, err := client.Pools(ctx)
	for _, pool := range pools {
		names = append(names, printable(pool.Name))
	}
	return names, err
})

var completeLeases = completeFrom(func(ctx context.Context, client *api.Client) (ids []cobra.Completion, err error) {
	leases, err := client.Leases(ctx, nil)
	for _, lease := range leases {
		ids = append(ids, cobra.CompletionWithDesc(printable(lease.ID), printable(lease.Pool+" "+lease.Template)))
	}
	return ids, err
})

var completeLease = firstOnly(completeLeases)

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
