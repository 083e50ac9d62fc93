package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
)

func newTenantCommand() *cobra.Command {
	return newParentCommand("tenant", "Keep teams apart, and set their quotas",
		newTenantCreateCommand(), newTenantUpdateCommand(), newTenantShareCommand(),
		newListCommand("List tenants and their quotas", listTenants), newTenantInspectCommand(),
		newDeleteCommand("NAME", "Delete tenants with their tokens, templates and snapshots; one with leases or volumes is refused",
			completeTenants, deleteTenants))
}

// limitFlag fills one limit of a quota with what parse makes of the value, or with nil for "none".
func limitFlag(into **int64, kind, advice string, parse func(string) (int64, error)) funcFlag {
	return funcFlag{kind + "|none", func(text string) error {
		*into = nil
		if text == "none" {
			return nil
		}
		limit, err := parse(text)
		if err != nil || limit < 0 {
			return errors.New(advice + ", or none")
		}
		*into = &limit
		return nil
	}}
}

func parseCount(text string) (int64, error) { return strconv.ParseInt(text, 10, 64) }

func parseSize(text string) (int64, error) {
	if n, err := parseCount(text); err == nil {
		return n, nil
	}
	// FromHumanSize would read GiB as GB.
	if len(text) > 2 && (text[len(text)-2] == 'i' || text[len(text)-2] == 'I') {
		return units.RAMInBytes(text)
	}
	return units.FromHumanSize(text)
}

func addQuotaFlags(cmd *cobra.Command, quota *api.Quota) {
	cmd.Flags().Var(limitFlag(&quota.Leases, "N", "write a whole number", parseCount), "max-leases", "how many leases it may hold at once")
	cmd.Flags().Var(limitFlag(&quota.StorageBytes, "SIZE", "write it like 500MB or 2TiB", parseSize), "max-storage",
		"how much its templates and snapshots may take")
	cmd.Flags().Var(limitFlag(&quota.Volumes, "N", "write a whole number", parseCount), "max-volumes", "how many volumes it may have")
}

func newTenantCreateCommand() *cobra.Command {
	var quota api.Quota
	var shared []string
	cmd := &cobra.Command{
		Use:               "create NAME",
		Short:             "Make a tenant, whose pools are the jobs in the Nomad namespace of that name",
		Example:           "  paddock tenant create vision --max-leases 500 --max-storage 2TB --template base",
		Args:              wantArgs(1, 1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			ctx, name := cmd.Context(), args[0]
			all, err := client.Tenants(ctx)
			if err != nil {
				return err
			}
			if slices.ContainsFunc(all, func(t api.Tenant) bool { return t.Name == name }) {
				return api.Errorf(api.CodeConflict, "the tenant %q exists; 'paddock tenant update' changes its quota", name)
			}
			for _, ref := range shared { // A typing mistake must leave no tenant behind.
				if _, err := client.Template(ctx, ref); err != nil {
					return err
				}
			}
			tenant, err := client.PutTenant(ctx, name, quota)
			if err != nil {
				return err
			}
			for _, ref := range shared {
				if _, err := client.ShareTemplate(ctx, name, ref); err != nil {
					return fmt.Errorf("the tenant was made, but 'paddock tenant share' is yet to give it %s: %w", ref, err)
				}
			}
			return printValue(cmd, tenant, [][]string{{tenant.Name}})
		}),
	}
	addQuotaFlags(cmd, &quota)
	cmd.Flags().StringArrayVar(&shared, "template", nil, "give it the default tenant's template of this `name`; repeatable")
	return cmd
}

func newTenantUpdateCommand() *cobra.Command {
	var given api.Quota
	cmd := &cobra.Command{
		Use:               "update NAME",
		Short:             "Change the limits that are given, and keep the others",
		Example:           "  paddock tenant update vision --max-leases 800 --max-storage none",
		Args:              wantArgs(1, 1),
		ValidArgsFunction: firstOnly(completeTenants),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			tenant, err := client.Tenant(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			quota := tenant.Quota
			if cmd.Flags().Changed("max-leases") {
				quota.Leases = given.Leases
			}
			if cmd.Flags().Changed("max-storage") {
				quota.StorageBytes = given.StorageBytes
			}
			if cmd.Flags().Changed("max-volumes") {
				quota.Volumes = given.Volumes
			}
			if tenant, err = client.PutTenant(cmd.Context(), tenant.Name, quota); err != nil {
				return err
			}
			return printValue(cmd, tenant, tenantRows(tenant))
		}),
	}
	addQuotaFlags(cmd, &given)
	cmd.MarkFlagsOneRequired("max-leases", "max-storage", "max-volumes")
	return cmd
}

func newTenantShareCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "share NAME TEMPLATE...",
		Short:             "Give a tenant the present builds of the default tenant's templates",
		Args:              wantArgs(2, -1),
		ValidArgsFunction: firstOnly(completeTenants),
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			var list api.TemplateList
			var rows [][]string
			for _, ref := range args[1:] {
				template, err := client.ShareTemplate(cmd.Context(), args[0], ref)
				if err != nil {
					return err
				}
				list.Templates, rows = append(list.Templates, template), append(rows, []string{template.Name + "@" + template.Digest})
			}
			return printValue(cmd, list, rows)
		}),
	}
}

func listTenants(ctx context.Context, client *api.Client, _ []string) (view, error) {
	all, err := client.Tenants(ctx)
	return view{api.TenantList{Tenants: all}, tenantRows(all...)}, err
}

func newTenantInspectCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "inspect [NAME]",
		Short:             "Show what a tenant uses of its quota; by default, the token's own",
		Args:              wantArgs(0, 1),
		ValidArgsFunction: firstOnly(completeTenants),
		RunE: showing(func(ctx context.Context, client *api.Client, args []string) (_ view, err error) {
			var tenant api.Tenant
			if len(args) == 0 {
				tenant, err = client.OwnTenant(ctx)
			} else {
				tenant, err = client.Tenant(ctx, args[0])
			}
			return view{tenant, tenantRows(tenant)}, err
		}),
	}
}

func deleteTenants(cmd *cobra.Command, client *api.Client, args []string) error {
	return deleteEach(args, func(name string) error { return client.DeleteTenant(cmd.Context(), name) })
}

func tenantRows(all ...api.Tenant) [][]string {
	count := func(n int64) string { return strconv.FormatInt(n, 10) }
	rows := [][]string{{"NAME", "LEASES", "STORAGE", "VOLUMES"}}
	for _, t := range all {
		cell := func(format func(int64) string, limit *int64, used func() int64) string {
			text := "unlimited"
			if limit != nil {
				text = format(*limit)
			}
			if t.Used != nil {
				text = format(used()) + " of " + text
			}
			return text
		}
		rows = append(rows, []string{
			t.Name,
			cell(count, t.Quota.Leases, func() int64 { return t.Used.Leases }),
			cell(console.Bytes, t.Quota.StorageBytes, func() int64 { return t.Used.StorageBytes }),
			cell(count, t.Quota.Volumes, func() int64 { return t.Used.Volumes }),
		})
	}
	return rows
}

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
