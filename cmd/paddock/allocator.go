package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/allocator/dashboard"
	"github.com/paddock-rl/paddock/allocator/e2b"
	"github.com/paddock-rl/paddock/allocator/httpapi"
	"github.com/paddock-rl/paddock/allocator/runcode"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

func init() { commands = append(commands, newAllocatorCommand) }

// allocatorGrace is how long calls may go on after a signal. It is under Nomad's default kill_timeout,
// and a command that it cuts keeps running on its node.
const allocatorGrace = 4 * time.Second

// allocatorGCPercent spends memory, of which an allocator needs little, to spare the CPU that bounds its grants.
const allocatorGCPercent = 400

type allocatorFlags struct {
	listen, tokenFile, consul string
	nodeCerts                 nodeapi.Certs
	tlsCert, tlsKey, logLevel string
	nomad                     string
	retain                    time.Duration
	store                     storeFlags
	e2b                       e2bFlags
}

func newAllocatorCommand() *cobra.Command {
	var f allocatorFlags
	cmd := &cobra.Command{
		Use:   "allocator",
		Short: "Serve the lease API",
		Long: "Serve the lease API. An allocator keeps no state, so any number can run side by side.\n\n" +
			"The operator's token comes from --token-file or PADDOCK_TOKEN. Consul's token and TLS files\n" +
			"come from the usual CONSUL_* variables. Certificates are read again when their files change.",
		Args: cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) error { return f.check() }),
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.listen, "listen", "127.0.0.1:4680", "the `address` to serve on")
	flags.StringVar(&f.tokenFile, "token-file", "", "a `file` with the operator's token, which has every scope (default $PADDOCK_TOKEN)")
	flags.StringVar(&f.consul, "consul", "", "the Consul agent's `address` (default $CONSUL_HTTP_ADDR)")
	flags.StringVar(&f.nomad, "nomad", "", "size elastic pools through Nomad at this `URL`, with $NOMAD_TOKEN (default $NOMAD_ADDR)")
	flags.StringVar(&f.nodeCerts.CAFile, "node-ca", "", "the `file` of the CA that signed the nodes' certificates")
	flags.StringVar(&f.nodeCerts.CertFile, "node-cert", "", "the `file` of the certificate to show to nodes")
	flags.StringVar(&f.nodeCerts.KeyFile, "node-key", "", "the `file` of its key")
	flags.StringVar(&f.tlsCert, "tls-cert", "", "serve HTTPS with the certificate in this `file`")
	flags.StringVar(&f.tlsKey, "tls-key", "", "the `file` of its key")
	flags.StringVar(&f.logLevel, "log-level", "info", "trace, debug, info, warn or error")
	flags.DurationVar(&f.retain, "retain", 10*time.Minute, "how long an ended lease stays readable, and its idempotency key known")
	f.store.register(cmd)
	f.e2b.register(cmd)
	cmd.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	return cmd
}

func (f *allocatorFlags) check() error {
	if hclog.LevelFromString(f.logLevel) == hclog.NoLevel {
		return fmt.Errorf("--log-level must be trace, debug, info, warn or error, not %q", f.logLevel)
	}
	if f.retain < nodeapi.HoldTTL { // the record of a grant that failed must outlast its allocator's call
		return fmt.Errorf("--retain must be at least %s, not %s", nodeapi.HoldTTL, f.retain)
	}
	return cmp.Or(f.e2b.check(), f.store.check())
}

func (f *allocatorFlags) run(cmd *cobra.Command) error {
	level := hclog.LevelFromString(f.logLevel)
	logger := hclog.New(&hclog.LoggerOptions{Name: "allocator", Level: level, Output: cmd.ErrOrStderr(), JSONFormat: wantJSON(cmd)})
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(allocatorGCPercent)
	}
	tenants, secret, err := f.tenants()
	if err != nil {
		return err
	}
	nodeTLS, err := f.nodeCerts.Client()
	if err != nil {
		return fmt.Errorf("--node-ca, --node-cert and --node-key: %w", err)
	}
	records, err := ledger.Open(ledger.Config{Address: f.consul})
	if err != nil {
		return err
	}
	scheduler, err := openNomad(f.nomad)
	if err != nil {
		return err
	}
	templates, closeStore, err := f.store.open(cmd.Context(), logger)
	if err != nil {
		return err
	}
	defer closeStore()
	foreignStore, stopChecking := f.store.watch(cmd.Context(), records, templates.Store, logger)
	defer stopChecking()
	listener, err := f.listener(cmd.Context())
	if err != nil {
		return err
	}
	stopTracing := telemetry.Start("paddock-allocator", logger)
	defer stopTracing()
	a := allocator.New(allocator.Config{
		Ledger: records, NodeTLS: nodeTLS, Logger: logger, Templates: templates, Nomad: scheduler,
		Retain: f.retain, KeepTrajectories: f.store.keepTrajectories, KeepUsage: f.store.keepUsage,
	})
	defer a.Close()
	native := httpapi.New(a, tenants, logger)
	defer func() { _ = native.Close() }()
	config := f.e2b.Config
	config.Native, config.Ledger, config.Store, config.Logger = native, records, templates.Store, logger
	config.Secret, config.Tenants, config.Catalog = secret, a.Tenants(), a.Templates()
	front := e2b.New(config, dashboard.Front(runcode.Front(native)))
	defer front.Close()
	server := &http.Server{
		Handler: telemetry.Handler(front), ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute,
		ErrorLog: logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
	}
	defer func() { _ = server.Close() }()
	logger.Info("serving", "addr", listener.Addr().String(), "tls", f.tlsCert != "")
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	select {
	case err := <-served:
		return fmt.Errorf("serve on %s: %w", f.listen, err)
	case err := <-foreignStore:
		return fmt.Errorf("--store: %w", err)
	case <-cmd.Context().Done():
	}
	logger.Info("shutting down; leases are not affected")
	a.Drain()
	grace, cancel := context.WithTimeout(context.WithoutCancel(cmd.Context()), allocatorGrace)
	defer cancel()
	if err := server.Shutdown(grace); err != nil {
		logger.Warn("cutting the calls that are still open")
	}
	if err := <-served; !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve on %s: %w", f.listen, err)
	}
	return nil
}

// tenants also returns the token without its prefix, which is a secret that all allocators share.
func (f *allocatorFlags) tenants() (_ httpapi.Tenants, secret string, _ error) {
	token, source := os.Getenv("PADDOCK_TOKEN"), "PADDOCK_TOKEN"
	if f.tokenFile != "" {
		data, err := os.ReadFile(f.tokenFile)
		if err != nil {
			return nil, "", fmt.Errorf("--token-file: %w", err)
		}
		token, source = strings.TrimPrefix(string(data), "\ufeff"), f.tokenFile
	} else if token == "" {
		return nil, "", errors.New("the allocator needs a token: set PADDOCK_TOKEN or give --token-file")
	}
	tenants, err := httpapi.OneToken(strings.TrimSpace(token))
	if err != nil {
		return nil, "", fmt.Errorf("%s: %w", source, err)
	}
	_, secret, _ = strings.Cut(strings.TrimSpace(token), "_")
	return tenants, secret, nil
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
