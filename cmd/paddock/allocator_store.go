package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	vault "github.com/hashicorp/vault/api"
	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/allocator"
	"github.com/paddock-rl/paddock/allocator/templates"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// storeFlags are the allocator's flags for templates and their store.
type storeFlags struct {
	location, key    string
	registries       source.RegistryConfig
	templates        templates.Config
	keepTrajectories time.Duration
	keepUsage        time.Duration
}

func (f *storeFlags) register(cmd *cobra.Command) {
	flags, t := cmd.Flags(), &f.templates
	flags.StringVar(&f.location, "store", "", "the nodes' store, a directory or an s3:// `URL`; without it nothing is built")
	flags.StringVar(&f.key, "store-key", "", "encrypt blobs with the key at this Vault `path`; Vault comes from the VAULT_* variables")
	flags.StringArrayVar(&f.registries.Allow, "registry", nil, "pull only from this `HOST[:PORT][/PATH]`; repeatable (default: any)")
	flags.StringArrayVar(&f.registries.Insecure, "insecure-registry", nil, "allow plain HTTP to this `HOST[:PORT]`, as to loopback; repeatable")
	flags.StringVar(&f.registries.Arch, "arch", "", "the nodes' `architecture`, like amd64 (default: this program's)")
	flags.StringVar(&t.BuildPool, "build-pool", "", "the `pool` in which build steps run; it must have no secrets")
	flags.IntVar(&t.Parallel, "builds", templates.DefaultParallel, "how many builds run at once, and besides them how many pulls")
	flags.DurationVar(&t.BuildTimeout, "build-timeout", templates.DefaultBuildTimeout, "the longest that a build may run")
	flags.DurationVar(&t.KeepUnused, "keep-unused", templates.DefaultKeepUnused, "how long cached steps and replaced digests outlast their last use")
	flags.DurationVar(&f.keepTrajectories, "keep-trajectories", allocator.DefaultKeepTrajectories, "how long trajectories outlast the day on which their leases began")
	flags.DurationVar(&f.keepUsage, "keep-usage", allocator.DefaultKeepUsage, "how long the figures of 'paddock usage' outlast their day")
	flags.DurationVar(&t.MinAge, "collect-min-age", templates.DefaultMinAge, "how long a blob that nothing refers to is spared")
	flags.DurationVar(&t.CollectEvery, "collect-every", templates.DefaultCollectEvery, "how often the store is collected")
}

func (f *storeFlags) check() error {
	t := f.templates
	if t.Parallel < 1 {
		return fmt.Errorf("--builds must be at least 1, not %d", t.Parallel)
	}
	if min(t.BuildTimeout, t.KeepUnused, f.keepTrajectories, f.keepUsage, t.MinAge, t.CollectEvery) <= 0 {
		return errors.New("--build-timeout, --keep-unused, --keep-trajectories, --keep-usage, --collect-min-age and --collect-every must be more than 0")
	}
	if f.location == "" && (f.key != "" || t.BuildPool != "") {
		return errors.New("--store-key and --build-pool need --store")
	}
	if t.BuildPool != "" {
		return api.CheckName("--build-pool", t.BuildPool)
	}
	return nil
}

// open needs neither the bucket nor Vault to be up. The caller must call done after the allocator has closed.
func (f *storeFlags) open(ctx context.Context, log hclog.Logger) (config templates.Config, done func(), err error) {
	config = f.templates
	if config.Registries, err = source.NewRegistries(f.registries); err != nil || f.location == "" {
		return config, func() {}, err
	}
	if config.MinAge <= config.BuildTimeout {
		log.Warn("--collect-min-age is not above --build-timeout, so a collection can take layers from under a slow build")
	}
	options := []store.Option{store.Lazy()}
	var client *vault.Client
	if f.key != "" {
		if client, err = vaultFromEnv(); err != nil {
			return config, nil, fmt.Errorf("--store-key: %w", err)
		}
		options = append(options, store.Encrypted(client, f.key))
	}
	if config.Store, err = store.Open(ctx, f.location, options...); err != nil {
		return config, nil, fmt.Errorf("--store: %w", err)
	}
	ctx, stop := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	if client != nil {
		renewing.Go(func() { renewVaultToken(ctx, client, log) })
	}
	return config, func() {
		stop()
		renewing.Wait()
		_ = config.Store.Close() // The process is ending.
	}, nil
}

// watch sends an error if the store is not the cluster's, as soon as Consul and the store can tell.
func (f *storeFlags) watch(ctx context.Context, records *ledger.Ledger, blobs *store.Store, log hclog.Logger) (foreign <-chan error, stop func()) {
	if blobs == nil {
		return nil, func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	verdict := make(chan error, 1)
	var checking sync.WaitGroup
	checking.Go(func() {
		for first := true; ctx.Err() == nil; first = false {
			switch err := records.CheckStore(ctx, blobs, f.location); {
			case err == nil:
				return
			case errors.Is(err, ledger.ErrOtherStore):
				verdict <- err
				return
			case first && ctx.Err() == nil:
				log.Warn("cannot tell whether the store is the cluster's; trying again", "error", err)
			}
			_ = clock.Sleep(ctx, time.Second)
		}
	})
	return verdict, func() { cancel(); checking.Wait() }
}

func vaultFromEnv() (*vault.Client, error) {
	if os.Getenv(vault.EnvVaultAddress) == "" && os.Getenv(vault.EnvVaultAgentAddr) == "" {
		return nil, errors.New("set VAULT_ADDR and VAULT_TOKEN")
	}
	return vault.NewClient(nil)
}

// renewVaultToken keeps the token alive until ctx is done, if it is one that expires and can be renewed.
func renewVaultToken(ctx context.Context, client *vault.Client, log hclog.Logger) {
	const retryAfter = 10 * time.Second
	for failing := false; ; {
		wait := retryAfter
		secret, err := client.Auth().Token().LookupSelfWithContext(ctx)
		if err == nil {
			if renewable, _ := secret.TokenIsRenewable(); !renewable {
				return
			}
			secret, err = client.Auth().Token().RenewSelfWithContext(ctx, 0)
		}
		if err == nil {
			ttl, _ := secret.TokenTTL()
			wait = max(ttl/2, time.Second)
		} else if !failing && ctx.Err() == nil {
			log.Warn("cannot renew the Vault token; trying again", "error", err)
		}
		failing = err != nil
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}
