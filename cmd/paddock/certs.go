package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"time"

	"github.com/hashicorp/go-hclog"
	vault "github.com/hashicorp/vault/api"
	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/egress/authority"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/pki"
)

func newCertsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "certs DIR",
		Short: "Write the certificates with which allocators and nodes trust each other",
		Long: "Write a CA, a certificate for nodes and one for allocators into DIR. They last ten years.\n\n" +
			"Files that exist are kept; to renew a certificate, delete it and run this again.\n" +
			"Copy ca.pem and node*.pem to the nodes, ca.pem and allocator*.pem to the allocators,\n" +
			"and ca-key.pem to neither. 'paddock certs renew' gets short-lived ones from Vault instead.",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeDirs,
		RunE: func(cmd *cobra.Command, args []string) error {
			nodes, allocators, err := nodeapi.WriteCerts(args[0])
			if err != nil {
				return err
			}
			files := map[string]string{
				"ca": nodes.CAFile, "node_cert": nodes.CertFile, "node_key": nodes.KeyFile,
				"allocator_cert": allocators.CertFile, "allocator_key": allocators.KeyFile,
			}
			return printText(cmd, files, "CA:          %s\nNodes:       %s  %s\nAllocators:  %s  %s\n",
				nodes.CAFile, nodes.CertFile, nodes.KeyFile, allocators.CertFile, allocators.KeyFile)
		},
	}
	cmd.AddCommand(newCertsRenewCommand(), newCertsRotateCommand())
	return cmd
}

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

var nodeName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,252}$`)

func newEgressCACommand() *cobra.Command {
	return &cobra.Command{
		Use:   "egress-ca DIR NODE...",
		Short: "Write the certificates with which nodes put secrets into HTTPS requests",
		Long: "Write the root that sandboxes trust into DIR, and an intermediate for each node into DIR/nodes/NODE.\n" +
			"The root lasts 20 years, and an intermediate two.\n\n" +
			"Files that exist are kept; to renew an intermediate, delete it and run this again.\n" +
			"Copy each node its own two files, and root-key.pem to none.",
		Args: cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error { return writeEgressCA(cmd, args[0], args[1:]) },
	}
}

func writeEgressCA(cmd *cobra.Command, dir string, nodes []string) error {
	for _, name := range nodes {
		if !nodeName.MatchString(name) {
			return fmt.Errorf("the node %q must be named like a host: with letters, digits, '.', '_' and '-'", name)
		}
	}
	root := authority.Files{CertFile: filepath.Join(dir, "root.pem"), KeyFile: filepath.Join(dir, "root-key.pem")}
	if err := authority.CreateRoot(root); err != nil {
		return err
	}
	table := [][]string{{"NODE", "CERT_FILE", "KEY_FILE"}}
	var records []map[string]string
	for _, name := range nodes {
		own := filepath.Join(dir, "nodes", name)
		files := authority.Files{CertFile: filepath.Join(own, "egress.pem"), KeyFile: filepath.Join(own, "egress-key.pem")}
		if err := authority.CreateIntermediate(root, files, name); err != nil {
			return err
		}
		table = append(table, []string{name, files.CertFile, files.KeyFile})
		records = append(records, map[string]string{"node": name, "cert_file": files.CertFile, "key_file": files.KeyFile})
	}
	return printValue(cmd, records, table)
}
