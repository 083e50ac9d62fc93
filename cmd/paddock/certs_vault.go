package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/go-hclog"
	vault "github.com/hashicorp/vault/api"
	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/pki"
)

func newCertsRenewCommand() *cobra.Command {
	var (
		keeper pki.Keeper
		watch  bool
	)
	cmd := &cobra.Command{
		Use:   "renew --role ROLE --dir DIR",
		Short: "Get a certificate from Vault, and keep it fresh",
		Long: `Write ca.pem, cert.pem and key.pem in DIR from the PKI engine that 'paddock bootstrap' set up
in Vault. A certificate is replaced after a third of its life, or when the CA or the names change.
Nodes and allocators use the new files from their next connection on.

With --watch it checks every minute, keeps its token alive, and tries again while Vault is down.
VAULT_ADDR, VAULT_TOKEN, VAULT_CACERT and the like say how to reach Vault.`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if keeper.Vault, err = certsVault(); err != nil {
				return err
			}
			if watch {
				keeper.Log = hclog.New(&hclog.LoggerOptions{Name: "certs", Output: cmd.ErrOrStderr(), JSONFormat: wantJSON(cmd)})
				return keeper.Watch(cmd.Context())
			}
			cert, err := keeper.Renew(cmd.Context())
			if err != nil {
				return err
			}
			files, expires := pki.Files(keeper.Dir), cert.NotAfter.Format(time.RFC3339)
			value := map[string]string{"ca": files.CAFile, "cert": files.CertFile, "key": files.KeyFile, "expires_at": expires}
			return printText(cmd, value, "%s is good until %s\n", files.CertFile, expires)
		},
	}
	cmd.Flags().StringVar((*string)(&keeper.Role), "role", "", "node, allocator, or api for the API's own TLS")
	cmd.Flags().StringVar(&keeper.Dir, "dir", "", "where the files go")
	cmd.Flags().StringSliceVar(&keeper.Names, "name", nil, "for the role api, a host name or IP address; may be repeated")
	cmd.Flags().DurationVar(&keeper.TTL, "ttl", pki.Lifetime, "how long a certificate lasts, up to the default")
	cmd.Flags().BoolVar(&watch, "watch", false, "keep running")
	_ = cmd.MarkFlagDirname("dir")
	_ = cmd.MarkFlagRequired("role")
	_ = cmd.MarkFlagRequired("dir")
	return cmd
}

func newCertsRotateCommand() *cobra.Command {
	const least = 2 * pki.CheckInterval
	var wait time.Duration
	cmd := &cobra.Command{
		Use:   "rotate-ca",
		Short: "Replace the CA in Vault without a break",
		Long: `Add a new CA, wait, let it sign, wait, and remove the old one. During each wait every
'paddock certs renew --watch' must reach Vault; a host that does not is cut off until it does.
If the API's certificate comes from Vault, give callers the new ca.pem during the first wait.

VAULT_TOKEN must be allowed to manage the engine. If this is interrupted, run it again.`,
		Args: cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) error {
			if wait < least {
				return fmt.Errorf("--wait must be at least %s, so that every host sees each step", least)
			}
			return nil
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			client, err := certsVault()
			if err != nil {
				return err
			}
			ctx := cmd.Context()
			err = pki.RotateCA(ctx, client, func(step pki.Step) error {
				cmd.PrintErrf("%s. Waiting %s\n", step, wait)
				return clock.Sleep(ctx, wait)
			})
			if err == nil {
				cmd.PrintErrln("Removed the old CA")
			}
			return err
		},
	}
	cmd.Flags().DurationVar(&wait, "wait", 10*time.Minute, "how long hosts get for each step")
	return cmd
}

func certsVault() (*vault.Client, error) {
	client, err := vault.NewClient(nil)
	if err != nil {
		return nil, fmt.Errorf("read the VAULT_* variables: %w", err)
	}
	if client.Token() == "" {
		return nil, errors.New("set VAULT_TOKEN, and VAULT_ADDR")
	}
	return client, nil
}
