package allocator

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	vault "github.com/hashicorp/vault/api"

	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/image/source"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/store"
)

// openStore puts the registries and the store into config.Templates. It needs neither the bucket nor Vault to be up.
func (s *Server) openStore(ctx context.Context, config *Config) (err error) {
	t := &config.Templates
	if t.Registries, err = source.NewRegistries(config.Registries); err != nil || config.Store == "" {
		return err
	}
	if t.MinAge <= t.BuildTimeout {
		s.log.Warn("--collect-min-age is not above --build-timeout, so a collection can take layers from under a slow build")
	}
	options := []store.Option{store.Lazy()}
	var client *vault.Client
	if config.StoreKey != "" {
		if client, err = vaultFromEnv(); err != nil {
			return fmt.Errorf("--store-key: %w", err)
		}
		options = append(options, store.Encrypted(client, config.StoreKey))
	}
	if t.Store, err = store.Open(ctx, config.Store, options...); err != nil {
		return fmt.Errorf("--store: %w", err)
	}
	ctx, stop := context.WithCancel(ctx)
	var background sync.WaitGroup
	if client != nil {
		background.Go(func() { renewVaultToken(ctx, client, s.log) })
	}
	background.Go(func() { s.checkStore(ctx, config.Ledger, t.Store, config.Store) })
	s.closers = append(s.closers, func() {
		stop()
		background.Wait()
		_ = t.Store.Close() // Nothing uses it any more.
	})
	return nil
}

// checkStore stops Serve if the store is not the cluster's, as soon as Consul and the store can tell.
func (s *Server) checkStore(ctx context.Context, records *ledger.Ledger, blobs *store.Store, location string) {
	for first := true; ctx.Err() == nil; first = false {
		switch err := records.Store.Check(ctx, blobs, location); {
		case err == nil:
			return
		case errors.Is(err, ledger.ErrOtherStore):
			s.wrongStore <- err
			return
		case first && ctx.Err() == nil:
			s.log.Warn("cannot tell whether the store is the cluster's; trying again", "error", err)
		}
		_ = clock.Sleep(ctx, time.Second)
	}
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
