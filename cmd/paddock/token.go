package main

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
)

func newTokenCommand() *cobra.Command {
	return newParentCommand("token", "Make and revoke tenants' tokens",
		newTokenCreateCommand(), newTokenListCommand(), newTokenRevokeCommand())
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
		RunE: showing(func(ctx context.Context, client *api.Client, args []string) (view, error) {
			request.Tenant = args[0]
			for _, scope := range scopes {
				request.Scopes = append(request.Scopes, api.Scope(scope))
			}
			if len(scopes) == 0 { // The API would take that for the default.
				return view{}, api.Errorf(api.CodeInvalid, "--scope is empty; give some of %v", api.Scopes())
			}
			token, err := client.CreateToken(ctx, request)
			return lineView(token, token.Secret), err
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&request.Name, "name", "", "a `name` that says what it is for")
	flags.StringSliceVar(&scopes, "scope", []string{string(api.ScopeLeases), string(api.ScopeTemplates)}, "its `scopes`: read, leases, templates or admin")
	flags.Var(secondsFlag(&request.TTLSeconds), "ttl", "how long it is valid (default until it is revoked)")
	return cmd
}

func newTokenListCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "list [TENANT]",
		Aliases:           []string{"ls"},
		Short:             "List tokens, without their secrets",
		Args:              wantArgs(0, 1),
		ValidArgsFunction: firstOnly(completeTenants),
		RunE: showing(func(ctx context.Context, client *api.Client, args []string) (view, error) {
			tokens, err := client.Tokens(ctx, strings.Join(args, ""))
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
					expires = formatTime(*t.ExpiresAt)
				}
				rows = append(rows, []string{t.ID, t.Tenant, t.Name, strings.Join(scopes, ","), formatTime(t.CreatedAt), expires})
			}
			return view{api.TokenList{Tokens: tokens}, rows}, err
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
				ids = append(ids, cobra.CompletionWithDesc(console.Printable(t.ID), console.Printable(t.Tenant+" "+t.Name)))
			}
			return ids, err
		}),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			return deleteEach(args, func(id string) error { return client.RevokeToken(cmd.Context(), id) })
		}),
	}
}
