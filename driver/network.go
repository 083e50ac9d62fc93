package driver

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/egress/authority"
)

func (n *Node) openNetwork() (err error) {
	c := n.cfg.Egress
	n.network = egress.Options{Proxy: c.Proxy, ProxyResolves: c.ProxyResolves, Vault: n.cfg.Vault, Logger: n.log}
	if c.CertFile == "" && c.KeyFile == "" {
		return nil
	}
	if n.network.Authority, err = authority.Load(authority.Files{CertFile: c.CertFile, KeyFile: c.KeyFile}); err != nil {
		return fmt.Errorf("egress: %w", err)
	}
	return nil
}

// root returns the certificate that sandboxes with secrets trust, if the node has one.
func (n *Node) root() []byte {
	if n.network.Authority == nil {
		return nil
	}
	return n.network.Authority.Root()
}

// permit refuses a task whose egress or secrets this node is not set up for.
func (n *Node) permit(spec TaskSpec) error {
	if setting := spec.Config.Privileged(); setting != "" && !n.cfg.Egress.AllowPrivate {
		return fmt.Errorf("%s reaches the node's own network or files, which needs egress.allow_private in the plugin's config", setting)
	}
	if len(spec.Config.Secrets) == 0 {
		return nil
	}
	if n.network.Authority == nil {
		return errors.New("secret needs egress.cert_file and egress.key_file in the plugin's config")
	}
	if _, err := os.Stat(spec.vaultTokenFile()); err != nil {
		return errors.New("secret needs a vault block in the task, which gives it a token")
	}
	return nil
}

func (n *Node) newNetwork(spec TaskSpec) (*egress.Pool, error) {
	return egress.NewPool(spec.Config.Policy, n.network, spec.vaultTokenFile())
}

// resumeNetwork is newNetwork for a task of an earlier driver.
func (n *Node) resumeNetwork(spec TaskSpec) (*egress.Pool, error) {
	options := n.network
	options.LazyRoots = true
	return egress.NewPool(spec.Config.Policy, options, spec.vaultTokenFile())
}

func (n *Node) closeNetwork(network *egress.Pool) {
	ctx, cancel := context.WithTimeout(context.Background(), consulTimeout)
	defer cancel()
	if err := network.Close(ctx); err != nil {
		n.log.Warn("dynamic secrets were not revoked, and last until they expire", "error", err)
	}
}

// networkOf returns the egress of a running slot, or nil.
func (n *Node) networkOf(id string) *egress.Pool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if s := n.slots[id]; s != nil && s.running() {
		return s.network
	}
	return nil
}

// connect gives a sandbox that has no lease its task's whole list. Its connections go to the log.
func (n *Node) connect(b *instance.Instance, network *egress.Pool, spec TaskSpec) (closeGate func()) {
	gate := network.NewGate(network.Ceiling(), egress.Hooks{
		Record: func(r egress.Record) {
			n.log.Info("egress", "task", spec.ID, "host", r.Host, "port", r.Port, "verdict", r.Verdict, "reason", r.Reason,
				"sent", r.BytesSent, "received", r.BytesReceived, "secrets", r.Secrets)
		},
	})
	b.ServeEgress(gate)
	return gate.Close
}
