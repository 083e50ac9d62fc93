// Package secret reads a pool's secrets from Vault with the job's own token, and keeps the leases
// of dynamic secrets alive. No error or log line of it holds a value, and no error
// of a read holds an address or a path of the node's.
package secret

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/vault/api"
)

// DefaultRefresh is the longest that a value is used without asking Vault again.
const DefaultRefresh = 10 * time.Second

// callTimeout bounds one call to Vault.
const callTimeout = 10 * time.Second

// Config says how a node reaches Vault. Empty fields follow the VAULT_* variables.
type Config struct {
	Address   string `msgpack:"address"`
	Namespace string `msgpack:"namespace"`
	CAFile    string `msgpack:"ca_file"`
	CertFile  string `msgpack:"cert_file"`
	KeyFile   string `msgpack:"key_file"`
	// RefreshSeconds replaces DefaultRefresh.
	RefreshSeconds float64 `msgpack:"refresh_seconds"`
}

// Vault reads secrets for one task. It is safe for concurrent use.
type Vault struct {
	client    *api.Client
	tokenFile string
	refresh   time.Duration
	log       hclog.Logger

	// ctx ends at Close, and with it the keepers.
	ctx     context.Context
	cancel  context.CancelFunc
	keepers sync.WaitGroup

	mu    sync.Mutex
	paths map[string]*keeper
}

// Client returns a client that has the node's own VAULT_TOKEN, if there is one.
func (config Config) Client() (*api.Client, error) {
	c := api.DefaultConfig()
	if c.Error != nil {
		return nil, fmt.Errorf("reading the VAULT_* variables: %w", c.Error)
	}
	if config.Address != "" {
		c.Address, c.AgentAddress = config.Address, ""
	}
	c.Timeout, c.MaxRetries = callTimeout, 1
	c.MinRetryWait, c.MaxRetryWait = 100*time.Millisecond, 300*time.Millisecond
	if err := c.ConfigureTLS(&api.TLSConfig{CACert: config.CAFile, ClientCert: config.CertFile, ClientKey: config.KeyFile}); err != nil {
		return nil, fmt.Errorf("reading Vault's TLS files: %w", err)
	}
	client, err := api.NewClient(c)
	if err != nil {
		return nil, fmt.Errorf("vault.address: %w", err)
	}
	if config.Namespace != "" {
		client.SetNamespace(config.Namespace)
	}
	return client, nil
}

// Open makes no call. The token is read from tokenFile at each use, since Nomad replaces it.
func Open(config Config, tokenFile string, log hclog.Logger) (*Vault, error) {
	if config.RefreshSeconds < 0 {
		return nil, errors.New("vault.refresh_seconds must not be negative")
	}
	client, err := config.Client()
	if err != nil {
		return nil, err
	}
	// The node's own VAULT_TOKEN must never stand in for a job's.
	client.ClearToken()
	v := &Vault{
		client: client, tokenFile: tokenFile, log: log, paths: map[string]*keeper{},
		refresh: cmp.Or(time.Duration(config.RefreshSeconds*float64(time.Second)), DefaultRefresh),
	}
	v.ctx, v.cancel = context.WithCancel(context.Background())
	return v, nil
}

// Fields is what Vault holds at a path.
type Fields struct {
	path   string
	values map[string]any
}

// Get returns one field as text.
func (f Fields) Get(field string) (string, error) {
	switch value := f.values[field].(type) {
	case nil:
		return "", fmt.Errorf("%s in Vault has no field %q", f.path, field)
	case json.Number:
		return value.String(), nil
	case string:
		if value != "" {
			return value, nil
		}
	}
	return "", fmt.Errorf("field %q of %s in Vault is empty or not text", field, f.path)
}

// Read returns the fields at an API path: KV v1, KV v2 (with its data/) or a dynamic secret.
func (v *Vault) Read(ctx context.Context, path string) (Fields, error) {
	v.mu.Lock()
	k, ok := v.paths[path]
	if !ok && v.ctx.Err() == nil {
		k = &keeper{vault: v, path: path, asks: make(chan ask)}
		v.paths[path] = k
		v.keepers.Go(k.run)
	}
	v.mu.Unlock()
	if k == nil {
		return Fields{}, errClosed
	}
	return k.get(ctx)
}

var errClosed = errors.New("the pool has stopped")

// Close revokes the leases of dynamic secrets. Those that it cannot revoke end with their TTL.
func (v *Vault) Close(ctx context.Context) error {
	defer v.client.CloneConfig().HttpClient.CloseIdleConnections()
	v.mu.Lock()
	defer v.mu.Unlock()
	v.cancel()
	v.keepers.Wait()
	var errs []error
	for _, k := range v.paths {
		errs = append(errs, k.revoke(ctx))
	}
	return errors.Join(errs...)
}

// login returns a client with the task's present token.
func (v *Vault) login() (*api.Client, error) {
	text, err := os.ReadFile(v.tokenFile)
	if unread, ok := errors.AsType[*os.PathError](err); ok {
		err = unread.Err // a guest reads this, and the path names its node and slot
	}
	if err != nil {
		return nil, fmt.Errorf("the task has no Vault token; give it a vault block: %w", err)
	}
	token := strings.TrimSpace(string(text))
	if token == "" {
		return nil, errors.New("the task's Vault token is empty")
	}
	client := v.client.WithNamespace(v.client.Namespace()) // a copy that shares the connections
	client.SetToken(token)
	return client, nil
}

// explain logs what went wrong, and returns an error that a guest may read. Vault's own errors name
// its address, and those of the systems behind it.
func (v *Vault) explain(doing string, err error) error {
	reply, answered := errors.AsType[*api.ResponseError](err)
	switch {
	case answered && reply.StatusCode == http.StatusForbidden:
		return fmt.Errorf("%s: Vault denied it; check the policy of the job's role", doing)
	case answered && slices.Contains(reply.Errors, "Vault is sealed"):
		return fmt.Errorf("%s: Vault is sealed", doing)
	case v.ctx.Err() == nil || !errors.Is(err, context.Canceled):
		v.log.Warn("a call to Vault failed", "doing", doing, "error", strings.Join(strings.Fields(err.Error()), " "))
	}
	if answered {
		return fmt.Errorf("%s: Vault answered %d; the node's log has the rest", doing, reply.StatusCode)
	}
	return fmt.Errorf("%s: cannot reach Vault; the node's log says why", doing)
}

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
