package egress

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/internal/egress/allow"
	"github.com/paddock-rl/paddock/internal/egress/authority"
	"github.com/paddock-rl/paddock/internal/egress/mask"
	"github.com/paddock-rl/paddock/internal/egress/secret"
)

// rememberedValues is how many values of each secret stay masked, the present one among them.
const rememberedValues = 4

// Options is what a node's operator decides. The zero Options serves pools without secrets.
type Options struct {
	// Proxy is the http:// or https:// URL, with user and password if need be, of a proxy that
	// carries every connection by CONNECT. It is asked for the address that was checked.
	Proxy string
	// ProxyResolves asks Proxy for names instead, and so leaves it to refuse private addresses.
	ProxyResolves bool
	// ProxyRoots replaces the node's roots for an https:// Proxy.
	ProxyRoots *x509.CertPool
	// LazyRoots puts off reading a policy's CAFile until a secret's host is reached. While it cannot be
	// read, such connections fail and are reported as DisturbedSecretUnavailable.
	LazyRoots bool
	// Authority and Vault are needed by pools with secrets.
	Authority *authority.Authority
	Vault     secret.Config
	// Resolve and Dial replace the node's resolver and dialer.
	Resolve func(ctx context.Context, name string) ([]netip.Addr, error)
	Dial    func(ctx context.Context, network, address string) (net.Conn, error)
	Logger  hclog.Logger
}

// Validate checks Proxy. Its error never holds the proxy's password.
func (o Options) Validate() error {
	_, err := o.proxyURL()
	return err
}

func (o Options) proxyURL() (*url.URL, error) {
	if o.Proxy == "" {
		if o.ProxyResolves {
			return nil, errors.New("proxy_resolves needs a proxy")
		}
		return nil, nil
	}
	u, err := url.Parse(o.Proxy)
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("proxy must be a URL such as http://user:password@proxy.example.com:3128")
	}
	return u, nil
}

// Pool is one task's Policy at work. It is safe for concurrent use.
type Pool struct {
	rules
	config  Config
	options Options
	proxy   *url.URL
	roots   atomic.Pointer[x509.CertPool] // nil for the system's
	vault   *secret.Vault                 // nil without secrets

	mu     sync.Mutex
	values map[string][]string // by Env, oldest first
	masks  mask.Set            // of values
}

// NewPool makes no call to Vault. tokenFile is where Nomad keeps the task's Vault token.
func NewPool(policy Policy, options Options, tokenFile string) (*Pool, error) {
	r, err := policy.compile()
	if err != nil {
		return nil, err
	}
	if options.Logger == nil {
		options.Logger = hclog.NewNullLogger()
	}
	if options.Resolve == nil {
		options.Resolve = systemResolve
	}
	if options.Dial == nil {
		options.Dial = new(net.Dialer).DialContext
	}
	p := &Pool{rules: r, config: policy.Egress, options: options, values: map[string][]string{}}
	p.config.MaxConnections = cmp.Or(p.config.MaxConnections, DefaultMaxConnections)
	if p.proxy, err = options.proxyURL(); err != nil {
		return nil, err
	}
	if !options.LazyRoots {
		if err := p.ensureRoots(); err != nil {
			return nil, err
		}
	}
	if len(r.secrets) == 0 {
		return p, nil
	}
	if options.Authority == nil {
		return nil, errors.New("secret: this node has no egress intermediate; its operator must configure one")
	}
	if p.vault, err = secret.Open(options.Vault, tokenFile, options.Logger); err != nil {
		return nil, err
	}
	return p, nil
}

// ensureRoots reads the policy's CAFile, if it has one that was not read yet.
func (p *Pool) ensureRoots() error {
	if p.config.CAFile == "" || p.roots.Load() != nil {
		return nil
	}
	roots, err := loadRoots(p.config.CAFile)
	if err != nil {
		return fmt.Errorf("egress.ca_file: %w", err)
	}
	p.roots.Store(roots)
	return nil
}

func loadRoots(file string) (*x509.CertPool, error) {
	if info, err := os.Stat(file); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", file)
	}
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, err
	}
	if !roots.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s holds no certificate in PEM", file)
	}
	return roots, nil
}

// Ceiling returns the pool's list.
func (p *Pool) Ceiling() allow.List { return p.ceiling }

// Close revokes the pool's dynamic secrets. Close its gates first.
func (p *Pool) Close(ctx context.Context) error {
	if p.vault == nil {
		return nil
	}
	return p.vault.Close(ctx)
}

// remember makes sure that a value is masked, and must come before the value is sent.
func (p *Pool) remember(env, value string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	known := p.values[env]
	if slices.Contains(known, value) {
		return
	}
	p.values[env] = append(known[max(0, len(known)+1-rememberedValues):], value)
	var all []string
	for _, values := range p.values {
		all = append(all, values...)
	}
	p.masks = mask.New(all...)
}

func (p *Pool) mask() mask.Set {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.masks
}
