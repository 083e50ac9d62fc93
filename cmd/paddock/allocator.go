package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// allocatorGCPercent spends memory, of which an allocator needs little, to spare the CPU that bounds its grants.
const allocatorGCPercent = 400

type allocatorFlags struct {
	listen, tokenFile, consul string
	nodeCerts                 nodeapi.Certs
	tlsCert, tlsKey, logLevel string
	config                    allocator.Config
}

func newAllocatorCommand() *cobra.Command {
	f := allocatorFlags{config: allocator.DefaultConfig()}
	cmd := &cobra.Command{
		Use:   "allocator",
		Short: "Serve the lease API",
		Long: "Serve the lease API. An allocator keeps no state, so any number can run side by side.\n\n" +
			"The operator's token comes from --token-file or PADDOCK_TOKEN. Consul's token and TLS files\n" +
			"come from the usual CONSUL_* variables. Certificates are read again when their files change.",
		Args: cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) error { return f.check() }),
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags, c, t := cmd.Flags(), &f.config, &f.config.Templates
	flags.StringVar(&f.listen, "listen", "127.0.0.1:4680", "the `address` to serve on")
	flags.StringVar(&f.tokenFile, "token-file", "", "a `file` with the operator's token, which has every scope (default $PADDOCK_TOKEN)")
	flags.StringVar(&f.consul, "consul", "", "the Consul agent's `address` (default $CONSUL_HTTP_ADDR)")
	flags.StringVar(&c.Nomad, "nomad", "", "size elastic pools through Nomad at this `URL`, with $NOMAD_TOKEN (default $NOMAD_ADDR)")
	flags.StringVar(&f.nodeCerts.CAFile, "node-ca", "", "the `file` of the CA that signed the nodes' certificates")
	flags.StringVar(&f.nodeCerts.CertFile, "node-cert", "", "the `file` of the certificate to show to nodes")
	flags.StringVar(&f.nodeCerts.KeyFile, "node-key", "", "the `file` of its key")
	flags.StringVar(&f.tlsCert, "tls-cert", "", "serve HTTPS with the certificate in this `file`")
	flags.StringVar(&f.tlsKey, "tls-key", "", "the `file` of its key")
	flags.StringVar(&f.logLevel, "log-level", "info", "trace, debug, info, warn or error")
	flags.DurationVar(&c.Retain, "retain", c.Retain, "how long an ended lease stays readable, and its idempotency key known")
	flags.StringVar(&c.Store, "store", "", "the nodes' store, a directory or an s3:// `URL`; without it nothing is built")
	flags.StringVar(&c.StoreKey, "store-key", "", "encrypt blobs with the key at this Vault `path`; Vault comes from the VAULT_* variables")
	flags.StringArrayVar(&c.Registries.Allow, "registry", nil, "pull only from this `HOST[:PORT][/PATH]`; repeatable (default: any)")
	flags.StringArrayVar(&c.Registries.Insecure, "insecure-registry", nil, "allow plain HTTP to this `HOST[:PORT]`, as to loopback; repeatable")
	flags.StringVar(&c.Registries.Arch, "arch", "", "the nodes' `architecture`, like amd64 (default: this program's)")
	flags.StringVar(&t.BuildPool, "build-pool", "", "the `pool` in which build steps run; it must have no secrets")
	flags.IntVar(&t.Parallel, "builds", t.Parallel, "how many builds run at once, and besides them how many pulls")
	flags.DurationVar(&t.BuildTimeout, "build-timeout", t.BuildTimeout, "the longest that a build may run")
	flags.DurationVar(&t.KeepUnused, "keep-unused", t.KeepUnused, "how long cached steps and replaced digests outlast their last use")
	flags.DurationVar(&c.KeepTrajectories, "keep-trajectories", c.KeepTrajectories, "how long trajectories outlast the day on which their leases began")
	flags.DurationVar(&c.KeepUsage, "keep-usage", c.KeepUsage, "how long the figures of 'paddock usage' outlast their day")
	flags.DurationVar(&t.MinAge, "collect-min-age", t.MinAge, "how long a blob that nothing refers to is spared")
	flags.DurationVar(&t.CollectEvery, "collect-every", t.CollectEvery, "how often the store is collected")
	flags.StringVar(&c.E2B.Pool, "e2b-pool", c.E2B.Pool, "the `pool` of E2B sandboxes whose metadata names none")
	flags.StringVar(&c.E2B.ImageKey, "e2b-image-key", c.E2B.ImageKey, "the `key` of an E2B sandbox's metadata that names its image")
	flags.StringVar(&c.E2B.Domain, "e2b-domain", "", "serve E2B sandboxes' ports at PORT-ID.`HOST[:PORT]`, to anyone who knows the id")
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	return cmd
}

func (f *allocatorFlags) check() error {
	if hclog.LevelFromString(f.logLevel) == hclog.NoLevel {
		return fmt.Errorf("--log-level must be trace, debug, info, warn or error, not %q", f.logLevel)
	}
	return f.config.Check()
}

func (f *allocatorFlags) run(cmd *cobra.Command) error {
	level := hclog.LevelFromString(f.logLevel)
	logger := hclog.New(&hclog.LoggerOptions{Name: "allocator", Level: level, Output: cmd.ErrOrStderr(), JSONFormat: wantJSON(cmd)})
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(allocatorGCPercent)
	}
	config := f.config
	config.Logger, config.Nomad = logger, cmp.Or(config.Nomad, os.Getenv("NOMAD_ADDR"))
	var err error
	if config.Token, err = f.token(); err != nil {
		return err
	}
	if config.NodeTLS, err = f.nodeCerts.Client(); err != nil {
		return fmt.Errorf("--node-ca, --node-cert and --node-key: %w", err)
	}
	if config.Ledger, err = ledger.Open(ledger.Config{Address: f.consul}); err != nil {
		return err
	}
	listener, err := f.listener(cmd.Context())
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	stopTracing := telemetry.Start("paddock-allocator", logger)
	defer stopTracing()
	server, err := allocator.New(cmd.Context(), config)
	if err != nil {
		return err
	}
	defer server.Close()
	logger.Info("serving", "addr", listener.Addr().String(), "tls", f.tlsCert != "")
	return server.Serve(cmd.Context(), listener)
}

func (f *allocatorFlags) token() (string, error) {
	token, source := os.Getenv("PADDOCK_TOKEN"), "PADDOCK_TOKEN"
	if f.tokenFile != "" {
		data, err := os.ReadFile(f.tokenFile)
		if err != nil {
			return "", fmt.Errorf("--token-file: %w", err)
		}
		token, source = strings.TrimPrefix(string(data), "\ufeff"), f.tokenFile
	} else if token == "" {
		return "", errors.New("the allocator needs a token: set PADDOCK_TOKEN or give --token-file")
	}
	token = strings.TrimSpace(token)
	if err := allocator.CheckToken(token); err != nil {
		return "", fmt.Errorf("%s: %w", source, err)
	}
	return token, nil
}

func (f *allocatorFlags) listener(ctx context.Context) (net.Listener, error) {
	var config *tls.Config
	if f.tlsCert != "" {
		pair, err := nodeapi.KeyPair(f.tlsCert, f.tlsKey)
		if err != nil {
			return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
		config = &tls.Config{
			MinVersion:     tls.VersionTLS12,
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return pair(), nil },
		}
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", f.listen)
	if err != nil {
		return nil, fmt.Errorf("--listen: %w", err)
	}
	if config != nil {
		listener = tls.NewListener(listener, config)
	}
	return listener, nil
}
