package allocator

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/allocator/internal/core"
	"github.com/paddock-rl/paddock/allocator/internal/e2b"
	"github.com/paddock-rl/paddock/allocator/internal/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// Config is what a Server needs. Start from DefaultConfig, and set at least Ledger, NodeTLS and Token.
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
	Retain           time.Duration
	KeepTrajectories time.Duration
	KeepUsage        time.Duration

	// LostAfter is how long a node's Consul check and direct probes must both fail.
	LostAfter time.Duration
	// SweepEvery is the period of the leader's sweep. Zero means a tenth of Retain, and at most a minute.
	SweepEvery time.Duration
	// MoveWait is how long a call waits for a slot when Nomad has stopped its lease's.
	MoveWait time.Duration
}

// DefaultConfig returns the settings that an allocator has without flags.
func DefaultConfig() Config {
	return Config{
		Logger: hclog.NewNullLogger(),
		Templates: templates.Config{
			Parallel:     templates.DefaultParallel,
			BuildTimeout: templates.DefaultBuildTimeout,
			KeepUnused:   templates.DefaultKeepUnused,
			MinAge:       templates.DefaultMinAge,
			CollectEvery: templates.DefaultCollectEvery,
		},
		E2B:              e2b.Config{Pool: api.DefaultPool, ImageKey: e2b.DefaultImageKey},
		Retain:           10 * time.Minute,
		KeepTrajectories: core.DefaultKeepTrajectories,
		KeepUsage:        core.DefaultKeepUsage,
		LostAfter:        20 * time.Second,
		MoveWait:         api.DefaultWait,
	}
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
