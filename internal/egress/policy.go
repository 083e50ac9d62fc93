// Package egress is the host's side of a sandbox's network: it decides where the guest may connect,
// makes and records the connections, and puts secrets into requests for their own hosts.
//
// A Pool holds one task's Policy and its access to Vault. Each sandbox gets a Gate from it.
package egress

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/paddock-rl/paddock/internal/egress/allow"
)

// DefaultMaxConnections is how many connections a sandbox may hold unless its pool says otherwise.
const DefaultMaxConnections = 256

// MaxConnections is the most that a pool may ask for.
const MaxConnections = 1024

// Policy is the egress and secret blocks of a task's config. The zero Policy allows nothing.
type Policy struct {
	Egress  Config   `msgpack:"egress" json:"egress,omitzero"`
	Secrets []Secret `msgpack:"secret" json:"secret,omitempty"`
}

// Config is the egress block.
type Config struct {
	// Allow is the ceiling of every lease's list; see package allow.
	Allow []string `msgpack:"allow" json:"allow,omitempty"`
	// Resolve holds name=address entries, which take the place of DNS.
	Resolve []string `msgpack:"resolve" json:"resolve,omitempty"`
	// CAFile holds more roots for the hosts of secrets.
	CAFile         string `msgpack:"ca_file" json:"ca_file,omitempty"`
	MaxConnections int    `msgpack:"max_connections" json:"max_connections,omitempty"`
	// BandwidthMbits caps a sandbox's megabits a second, both ways together. 0 is no cap.
	BandwidthMbits int `msgpack:"bandwidth_mbits" json:"bandwidth_mbits,omitempty"`
}

// Secret is a secret block.
type Secret struct {
	// Env is the variable that holds the placeholder, and the secret's name in records.
	Env   string `msgpack:"env" json:"env"`
	Path  string `msgpack:"path" json:"path"`
	Field string `msgpack:"field" json:"field"`
	// Hosts get the real value: on every allowed port, unless an entry names one.
	Hosts          []string `msgpack:"hosts" json:"hosts"`
	AllowPlainHTTP bool     `msgpack:"allow_plain_http" json:"allow_plain_http,omitempty"`
}

// Placeholder returns what a sandbox holds in place of the secret called env. It is the same in
// every pool, so it stays good in a snapshot, and it is safe in a URL, a header or a shell.
func Placeholder(env string) string {
	sum := sha256.Sum256([]byte(env))
	return fmt.Sprintf("paddock-secret-%x", sum[:12])
}

// Env returns NAME=placeholder for each secret.
func (p Policy) Env() []string {
	var env []string
	for _, s := range p.Secrets {
		env = append(env, s.Env+"="+Placeholder(s.Env))
	}
	return env
}

// Privileged names the first setting that reaches the node's own network or files, or returns "".
// A node accepts such a policy only if its operator says so.
func (p Policy) Privileged() string {
	ceiling, _ := allow.Parse(p.Egress.Allow) // Validate reports the error
	switch {
	case len(p.Egress.Resolve) > 0:
		return "egress.resolve"
	case p.Egress.CAFile != "":
		return "egress.ca_file"
	case ceiling.Private() != "":
		return fmt.Sprintf("egress.allow entry %q", ceiling.Private())
	default:
		return ""
	}
}

// Validate returns an error that names the field at fault. It reads no file.
func (p Policy) Validate() error {
	_, err := p.compile()
	return err
}

// rules is a Policy, parsed.
type rules struct {
	ceiling allow.List
	fixed   map[allow.Host][]netip.Addr
	secrets []binding
}

// binding is a Secret, parsed.
type binding struct {
	Secret
	hosts       allow.List
	placeholder string
}

func (p Policy) compile() (rules, error) {
	c := p.Egress
	ceiling, err := allow.Parse(c.Allow)
	switch {
	case err != nil:
		return rules{}, fmt.Errorf("egress.allow: %w", err)
	case c.MaxConnections < 0 || c.MaxConnections > MaxConnections:
		return rules{}, fmt.Errorf("egress.max_connections must be from 1 to %d", MaxConnections)
	case c.BandwidthMbits < 0:
		return rules{}, errors.New("egress.bandwidth_mbits must not be negative")
	case c.CAFile != "" && !filepath.IsAbs(c.CAFile):
		return rules{}, errors.New("egress.ca_file must be an absolute path on the node")
	}
	r := rules{ceiling: ceiling, fixed: map[allow.Host][]netip.Addr{}}
	for _, entry := range c.Resolve {
		name, address, _ := strings.Cut(entry, "=")
		host, nameErr := allow.ParseHost(name)
		addr, addrErr := netip.ParseAddr(address)
		if nameErr != nil || addrErr != nil || host.Addr().IsValid() {
			return rules{}, fmt.Errorf("egress.resolve: entry %.300q is not of the form name=address", entry)
		}
		r.fixed[host] = append(r.fixed[host], addr.Unmap())
	}
	seen := map[string]bool{}
	for i, s := range p.Secrets {
		hosts, err := s.check(ceiling)
		if err != nil {
			return rules{}, fmt.Errorf("secret[%d].%w", i, err)
		}
		if seen[s.Env] {
			return rules{}, fmt.Errorf("secret[%d].env: another secret is called %s", i, s.Env)
		}
		seen[s.Env] = true
		r.secrets = append(r.secrets, binding{s, hosts, Placeholder(s.Env)})
	}
	return r, nil
}

var envName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]{0,127}$`)

// check returns s's hosts, or an error that starts with the name of a field.
func (s Secret) check(ceiling allow.List) (allow.List, error) {
	switch {
	case !envName.MatchString(s.Env):
		return allow.List{}, fmt.Errorf("env: %.200q is not the name of a variable", s.Env)
	case s.Path == "" || path.Clean("/"+s.Path) != "/"+s.Path:
		return allow.List{}, fmt.Errorf("path: %.300q is not a Vault path such as secret/data/team/api", s.Path)
	case strings.Contains("/"+s.Path, "/auth/token/lookup"):
		return allow.List{}, errors.New("path: the job's Vault token cannot be used as a secret")
	case s.Field == "":
		return allow.List{}, errors.New("field is required")
	case len(s.Hosts) == 0:
		return allow.List{}, errors.New("hosts must name at least one host")
	}
	for _, entry := range s.Hosts {
		host, err := allow.ParseHosts([]string{entry})
		if err != nil {
			return allow.List{}, fmt.Errorf("hosts: %w", err)
		}
		if host.Intersect(ceiling).Empty() {
			return allow.List{}, fmt.Errorf("hosts: %q cannot be reached; add it to egress.allow", entry)
		}
	}
	hosts, err := allow.ParseHosts(s.Hosts)
	if err != nil {
		return allow.List{}, fmt.Errorf("hosts: %w", err)
	}
	return hosts, nil
}
