// Package allocator is the server behind `paddock allocator`. It places leases on the slots that nodes
// offer, forwards each lease's calls to its node, and serves the native API, E2B's and the dashboard.
//
// An allocator has no state of its own: Consul has the records and the nodes have the slots, so any
// number can run. This package only connects the parts, which are under internal/.
package allocator

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-rl/paddock/allocator/internal/dashboard"
	"github.com/paddock-rl/paddock/allocator/internal/e2b"
	"github.com/paddock-rl/paddock/allocator/internal/httpapi"
	"github.com/paddock-rl/paddock/allocator/internal/runcode"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// DashboardPath is where a Server has its web dashboard.
const DashboardPath = dashboard.Path

// shutdownGrace is how long calls may go on after a signal. It is under Nomad's default kill_timeout,
// and a command that it cuts keeps running on its node.
const shutdownGrace = 4 * time.Second

// Server is one allocator.
type Server struct {
	http.Handler
	log   hclog.Logger
	drain func()
	// wrongStore receives an error if the store turns out not to be the cluster's.
	wrongStore chan error
	// closers are called by Close, the last one first.
	closers []func()
}

// CheckToken says whether token can be Config.Token.
func CheckToken(token string) error {
	_, err := httpapi.OneToken(token)
	return err
}

// New starts an allocator. It needs neither Consul, the store, Vault nor any node to be up yet.
func New(ctx context.Context, config Config) (*Server, error) {
	config = config.withDefaults()
	operator, err := httpapi.OneToken(config.Token)
	if err != nil {
		return nil, err
	}
	scheduler, err := openNomad(config.Nomad)
	if err != nil {
		return nil, err
	}
	s := &Server{log: config.Logger, wrongStore: make(chan error, 1)}
	if err := s.openStore(ctx, &config); err != nil {
		return nil, err
	}
	p := startParts(config, scheduler)
	native := httpapi.New(p.Parts, operator)
	c := config.E2B
	c.Native, c.Ledger, c.Store, c.Logger = native, config.Ledger, config.Templates.Store, s.log
	c.Tenants, c.Catalog = p.Tenants, p.Catalog
	_, c.Secret, _ = strings.Cut(config.Token, "_") // All allocators of a cluster share it.
	front := e2b.New(c, dashboard.Front(runcode.Front(native)))
	s.Handler, s.drain = telemetry.Handler(front), p.drain
	s.closers = append(s.closers, p.close, func() { _ = native.Close() }, front.Close)
	return s, nil
}

// Serve answers calls on listener until ctx is done, and then gives the open ones a few seconds to end.
func (s *Server) Serve(ctx context.Context, listener net.Listener) error {
	server := &http.Server{
		Handler: s, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute,
		ErrorLog: s.log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
	}
	defer func() { _ = server.Close() }()
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	select {
	case err := <-served:
		return fmt.Errorf("serve on %s: %w", listener.Addr(), err)
	case err := <-s.wrongStore:
		return fmt.Errorf("--store: %w", err)
	case <-ctx.Done():
	}
	s.log.Info("shutting down; leases are not affected")
	s.drain()
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
	defer cancel()
	if err := server.Shutdown(grace); err != nil {
		s.log.Warn("cutting the calls that are still open")
	}
	if err := <-served; !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve on %s: %w", listener.Addr(), err)
	}
	return nil
}

// Close stops the allocator and cuts the calls that it carries. Only the leases of its builds are affected.
func (s *Server) Close() {
	for _, closer := range slices.Backward(s.closers) {
		closer()
	}
}

// openNomad returns nil without an address. The token and the TLS files come from the usual NOMAD_* variables.
func openNomad(addr string) (*nomad.Client, error) {
	if addr == "" {
		return nil, nil
	}
	if u, err := url.Parse(addr); err != nil || u.Scheme != "unix" && (u.Scheme != "http" && u.Scheme != "https" || u.Host == "") {
		return nil, fmt.Errorf("--nomad must be a URL such as http://127.0.0.1:4646, not %q", addr)
	}
	config := nomad.DefaultConfig()
	config.Address = addr
	client, err := nomad.NewClient(config)
	if err != nil {
		return nil, fmt.Errorf("--nomad: %w", err)
	}
	return client, nil
}
