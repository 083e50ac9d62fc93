package driver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/egress/authority"
)

// revokeTimeout bounds the revocation of a task's dynamic secrets.
const revokeTimeout = 5 * time.Second

// networks opens the egress of tasks, within what the plugin's config allows.
type networks struct {
	options      egress.Options
	allowPrivate bool
}

func newNetworks(cfg Config, logger hclog.Logger) (w networks, err error) {
	c := cfg.Egress
	w.allowPrivate = c.AllowPrivate
	w.options = egress.Options{Proxy: c.Proxy, ProxyResolves: c.ProxyResolves, Vault: cfg.Vault, Logger: logger}
	if c.CertFile == "" && c.KeyFile == "" {
		return w, nil
	}
	if w.options.Authority, err = authority.Load(authority.Files{CertFile: c.CertFile, KeyFile: c.KeyFile}); err != nil {
		return w, fmt.Errorf("egress: %w", err)
	}
	return w, nil
}

// root returns the certificate that sandboxes with secrets trust, if the node has one.
func (w networks) root() []byte {
	if w.options.Authority == nil {
		return nil
	}
	return w.options.Authority.Root()
}

// permit refuses a task whose egress or secrets this node is not set up for.
func (w networks) permit(spec TaskSpec) error {
	if setting := spec.Config.Privileged(); setting != "" && !w.allowPrivate {
		return fmt.Errorf("%s reaches the node's own network or files, which needs egress.allow_private in the plugin's config", setting)
	}
	if len(spec.Config.Secrets) == 0 {
		return nil
	}
	if w.options.Authority == nil {
		return errors.New("secret needs egress.cert_file and egress.key_file in the plugin's config")
	}
	if _, err := os.Stat(spec.vaultTokenFile()); err != nil {
		return errors.New("secret needs a vault block in the task, which gives it a token")
	}
	return nil
}

// open returns a task's egress. A task that is resumed from an earlier driver reads its ca_file only when it needs it.
func (w networks) open(spec TaskSpec, resumed bool) (*egress.Pool, error) {
	options := w.options
	options.LazyRoots = resumed
	return egress.NewPool(spec.Config.Policy, options, spec.vaultTokenFile())
}

func (w networks) close(network *egress.Pool) {
	ctx, cancel := context.WithTimeout(context.Background(), revokeTimeout)
	defer cancel()
	if err := network.Close(ctx); err != nil {
		w.options.Logger.Warn("dynamic secrets were not revoked, and last until they expire", "error", err)
	}
}

// connect gives a sandbox that has no lease its task's whole list. Its connections go to the log.
func (w networks) connect(inst *instance.Instance, network *egress.Pool, spec TaskSpec) (closeGate func()) {
	gate := network.NewGate(network.Ceiling(), egress.Hooks{
		Record: func(r egress.Record) {
			w.options.Logger.Info("egress", "task", spec.ID, "host", r.Host, "port", r.Port, "verdict", r.Verdict, "reason", r.Reason,
				"sent", r.BytesSent, "received", r.BytesReceived, "secrets", r.Secrets)
		},
	})
	inst.ServeEgress(gate)
	return gate.Close
}
