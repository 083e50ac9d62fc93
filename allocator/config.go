package allocator

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/allocator/internal/e2b"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Config is what a Server needs. Ledger, NodeTLS and Token are required, and the rest has defaults.
type Config struct {
	Ledger *ledger.Ledger
	// NodeTLS is what nodeapi.Certs.Client returns.
	NodeTLS *tls.Config
	// Token is the operator's token, which has every scope.
	Token  string
	Logger hclog.Logger
	// Nomad is the URL through which elastic pools are sized. Without it, every pool keeps the count of its job.
	Nomad string

	// Store is a directory or an s3:// URL. Without it, templates can be leased but nothing is built.
	Store string
	// StoreKey is the Vault path of the key that encrypts the store.
	StoreKey   string
	Registries source.RegistryConfig
	// Templates and E2B have the settings of those parts. New fills in their dependencies.
	Templates templates.Config
	E2B       e2b.Config

	// Retain is how long an ended lease stays readable, at least.
	Retain time.Duration
	// KeepTrajectories and KeepUsage are how long those outlast their day.
	KeepTrajectories, KeepUsage time.Duration

	// LostAfter is how long a node's Consul check and direct probes must both fail, and ProbeEvery the period of the probes.
	LostAfter, ProbeEvery time.Duration
	// RetryEvery is the pause before Consul or a node is tried again.
	RetryEvery time.Duration
	// LoadTimeout is how long a request waits for its sandboxes once it has slots.
	LoadTimeout time.Duration
	// SweepEvery is the period of the leader's sweep. Zero means a tenth of Retain, and at most a minute.
	SweepEvery time.Duration
	// MoveWait is how long a call waits for a slot when Nomad has stopped its lease's.
	MoveWait time.Duration
}

// DefaultConfig returns the settings that an allocator has without flags.
func DefaultConfig() Config { return Config{}.withDefaults() }

func (c Config) withDefaults() Config {
	const day = 24 * time.Hour
	if c.Logger == nil {
		c.Logger = hclog.NewNullLogger()
	}
	c.Templates = c.Templates.WithDefaults()
	c.E2B.Pool = cmp.Or(c.E2B.Pool, api.DefaultPool)
	c.E2B.ImageKey = cmp.Or(c.E2B.ImageKey, e2b.DefaultImageKey)
	c.Retain = cmp.Or(c.Retain, 10*time.Minute)
	c.KeepTrajectories = cmp.Or(c.KeepTrajectories, 14*day)
	c.KeepUsage = cmp.Or(c.KeepUsage, 400*day) // That is enough to compare a month with the same one a year before.
	c.LostAfter = cmp.Or(c.LostAfter, 20*time.Second)
	c.ProbeEvery = cmp.Or(c.ProbeEvery, time.Second)
	c.RetryEvery = cmp.Or(c.RetryEvery, 250*time.Millisecond)
	c.LoadTimeout = cmp.Or(c.LoadTimeout, 10*time.Minute)
	c.MoveWait = cmp.Or(c.MoveWait, api.DefaultWait)
	return c
}

// Check refuses settings that an operator got wrong. Its errors name the flags of `paddock allocator`.
func (c Config) Check() error {
	if c.Retain < nodeapi.HoldTTL { // The record of a grant that failed must outlast its allocator's call.
		return fmt.Errorf("--retain must be at least %s, not %s", nodeapi.HoldTTL, c.Retain)
	}
	return cmp.Or(c.checkE2B(), c.checkStore())
}

func (c Config) checkE2B() error {
	if c.E2B.Domain != "" {
		if err := e2b.CheckDomain(c.E2B.Domain); err != nil {
			return fmt.Errorf("--e2b-domain: %w", err)
		}
	}
	if err := api.CheckLabels("--e2b-image-key", map[string]string{c.E2B.ImageKey: ""}); err != nil {
		return err
	}
	return api.CheckName("--e2b-pool", c.E2B.Pool)
}

func (c Config) checkStore() error {
	t := c.Templates
	if t.Parallel < 1 {
		return fmt.Errorf("--builds must be at least 1, not %d", t.Parallel)
	}
	if min(t.BuildTimeout, t.KeepUnused, c.KeepTrajectories, c.KeepUsage, t.MinAge, t.CollectEvery) <= 0 {
		return errors.New("--build-timeout, --keep-unused, --keep-trajectories, --keep-usage, --collect-min-age and --collect-every must be more than 0")
	}
	if c.Store == "" && (c.StoreKey != "" || t.BuildPool != "") {
		return errors.New("--store-key and --build-pool need --store")
	}
	if t.BuildPool != "" {
		return api.CheckName("--build-pool", t.BuildPool)
	}
	return nil
}
