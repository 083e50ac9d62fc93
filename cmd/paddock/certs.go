package main

import (
	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/nodeapi"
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
