package main

import (
	"fmt"
	"path/filepath"
	"regexp"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/egress/authority"
)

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
