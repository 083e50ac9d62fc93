package main

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
)

func init() { commands = append(commands, newTokenCommand) }

func newTokenCommand() *cobra.Command {
	cmd := newParentCommand("token", "Make and revoke tenants' tokens")
	cmd.AddCommand(newTokenCreateCommand(), newTokenListCommand(), newTokenRevokeCommand())
	return cmd
}

func newTokenCreateCommand() *cobra.Command {
	var request api.TokenRequest
	var scopes []string
	cmd := &cobra.Command{
		Use:               "create TENANT",
		Short:             "Make a token and print it, which nothing can do again",
		Example:           "  paddock token create vision --name trainer --scope leases --ttl 720h > token",
		Args:              wantArgs(1, 1),
		ValidArgsFunction: firstOnly(completeTenants),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			request.Tenant = args[0]
			for _, scope := range scopes {
				request.Scopes = append(request.Scopes, api.Scope(scope))
			}
			if len(scopes) == 0 { // The API would take that for the default.
				return api.Errorf(api.CodeInvalid, "--scope is empty; give some of %v", api.Scopes())
			}
			token, err := client.CreateToken(cmd.Context(), request)
			if err != nil {
				return err
			}
			return printValue(cmd, token, [][]string{{token.Secret}})
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&request.Name, "name", "", "a `name` that says what it is for")
	flags.StringSliceVar(&scopes, "scope", []string{string(api.ScopeLeases), string(api.ScopeTemplates)}, "its `scopes`: read, leases, templates or admin")
	flags.Var(secondsFlag{&request.TTLSeconds}, "ttl", "how long it is valid (default until it is revoked)")
	return cmd
}

func newTokenListCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "list [TENANT]",
		Aliases:           []string{"ls"},
		Short:             "List tokens, without their secrets",
		Args:              wantArgs(0, 1),
		ValidArgsFunction: firstOnly(completeTenants),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			tokens, err := client.Tokens(cmd.Context(), strings.Join(args, ""))
			if err != nil {
				return err
			}
			rows := [][]string{{"ID", "TENANT", "NAME", "SCOPES", "CREATED", "EXPIRES"}}
			for _, t := range tokens {
				var scopes []string
				for _, scope := range t.Scopes {
					scopes = append(scopes, string(scope))
				}
				expires := "never"
				if t.Expired() {
					expires = "expired"
				} else if t.ExpiresAt != nil {
					expires = t.ExpiresAt.Local().Format(time.DateTime)
				}
				rows = append(rows, []string{t.ID, t.Tenant, t.Name, strings.Join(scopes, ","), t.CreatedAt.Local().Format(time.DateTime), expires})
			}
			return printValue(cmd, api.TokenList{Tokens: tokens}, rows)
		}),
	}
}

func newTokenRevokeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "revoke ID...",
		Short: "Revoke tokens and cut their calls; their leases last until their TTL",
		Args:  wantArgs(1, -1),
		ValidArgsFunction: completeFrom(func(ctx context.Context, client *api.Client) (ids []cobra.Completion, err error) {
			tokens, err := client.Tokens(ctx, "")
			for _, t := range tokens {
				ids = append(ids, cobra.CompletionWithDesc(printable(t.ID), printable(t.Tenant+" "+t.Name)))
			}
			return ids, err
		}),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			return deleteEach(args, func(id string) error { return client.RevokeToken(cmd.Context(), id) })
		}),
	}
}
