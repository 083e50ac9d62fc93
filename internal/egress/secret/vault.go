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
