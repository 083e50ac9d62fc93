package secret

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"time"

	"github.com/hashicorp/vault/api"
)

// keeper owns one path, so that all its fields come from one read and share one lease. Its calls
// to Vault do not end with the request that caused them: a guest cannot strand leases by hanging up.
type keeper struct {
	vault *Vault
	path  string
	asks  chan ask

	// The rest belongs to run, and to revoke after run has ended.

	values    map[string]any
	token     string    // that read values; a lease dies with its token
	goodUntil time.Time // when Vault must be asked again before values is used
	lease     lease
	expiries  map[string]time.Time // of every lease that may still live
	failure   error
	failedAt  time.Time
}

type lease struct {
	id        string
	ttl       time.Duration
	renewable bool
	renewAt   time.Time
}

type ask struct {
	at    time.Time
	reply chan answer
}

type answer struct {
	values map[string]any
	err    error
}

func (k *keeper) get(ctx context.Context) (Fields, error) {
	a := ask{at: time.Now(), reply: make(chan answer, 1)}
	for asks := k.asks; ; asks = nil {
		select {
		case asks <- a:
		case reply := <-a.reply:
			return Fields{k.path, reply.values}, reply.err
		case <-k.vault.ctx.Done():
			return Fields{}, errClosed
		case <-ctx.Done():
			return Fields{}, ctx.Err()
		}
	}
}

func (k *keeper) run() {
	k.expiries = map[string]time.Time{}
	for {
		var due <-chan time.Time
		if k.lease.renewable {
			due = time.After(time.Until(k.lease.renewAt))
		}
		select {
		case a := <-k.asks:
			// Those who queued behind a failed call share its failure instead of repeating it in turn.
			if a.at.After(k.failedAt) {
				k.failure = k.update()
				if k.failure != nil {
					k.failedAt = time.Now()
				}
			}
			if k.failure != nil {
				a.reply <- answer{err: k.failure}
			} else {
				a.reply <- answer{values: k.values}
			}
		case <-due:
			k.lease.renewAt = time.Now().Add(max(k.lease.ttl/10, time.Second))
			client, err := k.vault.login()
			if err == nil {
				err = k.renew(client)
			}
			if err != nil && k.vault.ctx.Err() == nil {
				k.vault.log.Warn("cannot renew a secret's lease", "error", err)
			}
		case <-k.vault.ctx.Done():
			return
		}
	}
}

// update makes values fit to use.
func (k *keeper) update() error {
	client, err := k.vault.login()
	if err != nil {
		return err
	}
	if client.Token() == k.token {
		if k.lease.renewable && !time.Now().Before(k.goodUntil) {
			if err := k.renew(client); err != nil || k.lease.renewable {
				return err
			}
		}
		if time.Now().Before(k.goodUntil) {
			return nil
		}
	}
	return k.read(client)
}

func (k *keeper) read(client *api.Client) error {
	began := time.Now()
	reply, err := client.Logical().ReadWithContext(k.vault.ctx, k.path)
	if err != nil {
		return k.vault.explain("reading "+k.path, err)
	}
	if reply == nil || reply.Data == nil {
		return fmt.Errorf("there is nothing at %s in Vault (a KV v2 path has data/ after its mount)", k.path)
	}
	values := reply.Data
	if _, versioned := values["metadata"].(map[string]any); versioned && len(values) == 2 {
		values, _ = values["data"].(map[string]any)
		if values == nil {
			return fmt.Errorf("the latest version of %s in Vault is deleted", k.path)
		}
	}
	k.values, k.token = values, client.Token()
	k.lease = lease{id: reply.LeaseID, ttl: time.Duration(reply.LeaseDuration) * time.Second}
	k.goodUntil = began.Add(k.vault.refresh)
	if k.lease.id != "" {
		k.granted(began, reply)
	}
	return nil
}

// renew extends the lease. If Vault will not, the next use reads a new secret.
func (k *keeper) renew(client *api.Client) error {
	began := time.Now()
	reply, err := client.Sys().RenewWithContext(k.vault.ctx, k.lease.id, int(k.lease.ttl.Seconds()))
	refusal, answered := errors.AsType[*api.ResponseError](err)
	switch {
	case err == nil && reply != nil:
		k.granted(began, reply)
	case err == nil, answered && refusal.StatusCode < http.StatusInternalServerError && refusal.StatusCode != http.StatusTooManyRequests:
		k.lease.renewable, k.goodUntil = false, time.Time{}
	default:
		return k.vault.explain("renewing the lease of "+k.path, err)
	}
	return nil
}

// granted notes a lease's new term. A value is not handed out in the last third of a term, so that requests under way can finish.
func (k *keeper) granted(began time.Time, reply *api.Secret) {
	term := time.Duration(reply.LeaseDuration) * time.Second
	maps.DeleteFunc(k.expiries, func(_ string, expiry time.Time) bool { return expiry.Before(began) })
	k.expiries[k.lease.id] = time.Now().Add(term + time.Second)
	// A term that was cut short has met the role's max_ttl.
	k.lease.renewable = reply.Renewable && term > k.lease.ttl*2/3
	k.lease.renewAt = began.Add(term / 2)
	k.goodUntil = began.Add(term * 2 / 3)
	if k.lease.renewable || term < k.lease.ttl {
		k.goodUntil = began.Add(min(term*2/3, k.vault.refresh))
	}
}

func (k *keeper) revoke(ctx context.Context) error {
	for id := range k.expiries {
		client, err := k.vault.login()
		if err != nil {
			return err
		}
		// With the id in the path, a policy can confine a job to its own leases.
		if _, err := client.Logical().WriteWithContext(ctx, "sys/leases/revoke/"+id, nil); err != nil {
			return k.vault.explain("revoking a lease of "+k.path, err)
		}
		delete(k.expiries, id)
	}
	return nil
}
