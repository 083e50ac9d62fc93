package provision

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/internal/clock"
)

const (
	callTimeout = 30 * time.Second
	retryEvery  = 200 * time.Millisecond
	// quietFor is how long a step may fail before it says why.
	quietFor = 10 * time.Second
)

// Request is what Bootstrap adds to a cluster. Errors name its fields as `paddock bootstrap` does.
type Request struct {
	// Root is that of the first server's Machine.
	Root string
	// Nodes, by name, and Servers, as NAME=ADDRESS, each get a join file in Out, or in JoinDir.
	Nodes, Servers []string
	Out            string
	// Tenants each get a namespace in Nomad, and a token for the authors of their jobs.
	Tenants []string
	// Revoke names machines whose tokens are to end.
	Revoke []string
	// Wait is how long each step is tried.
	Wait time.Duration
	// Log gets a line of progress at a time.
	Log func(format string, args ...any)
}

type bootstrap struct {
	*cluster
	http         *http.Client
	log          func(format string, args ...any)
	tenantTokens map[string]string
}

// Bootstrap unseals Vault and brings it, Consul and Nomad up to date with the policies, the machines
// and the tenants. It returns the paths of the files that it wrote. It is safe to repeat.
func Bootstrap(ctx context.Context, req Request) ([]string, error) {
	r, err := newRoot(req.Root)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(r.path(clusterFile)); errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no %s: run this on the first server, after `paddock configure --role server`", r.path(clusterFile))
	}
	c, err := openCluster(r)
	if err != nil {
		return nil, err
	}
	defer c.close()
	invited, err := c.admit(req)
	if err == nil {
		err = c.save()
	}
	if err != nil {
		return nil, err
	}

	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(c.CA.Cert))
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}}
	defer transport.CloseIdleConnections()
	b := &bootstrap{cluster: c, log: req.Log, tenantTokens: map[string]string{}, http: &http.Client{Transport: transport, Timeout: callTimeout}}
	for _, step := range []struct {
		what string
		run  func(context.Context) error
	}{
		{"unseal Vault", b.openVault},
		{"unseal the other servers' Vaults", func(ctx context.Context) error { b.unsealOthers(ctx, invited); return nil }},
		{"prepare Consul", b.prepareConsul},
		{"prepare Nomad", b.prepareNomad},
		{"prepare Vault", b.prepareVault},
		{"revoke tokens", func(ctx context.Context) error { return b.revoke(ctx, req.Revoke) }},
	} {
		if err := b.retry(ctx, req.Wait, step.what, step.run); err != nil {
			return nil, err
		}
	}
	return b.writeFiles(invited, cmp.Or(req.Out, r.path(JoinDir)))
}

// admit adds the request's machines and tenants to the record, and returns the machines' names.
func (c *cluster) admit(req Request) (invited []string, err error) {
	invite := func(flag, name, address string) error {
		m := c.Machines[name]
		switch {
		case name == c.First:
			return fmt.Errorf("%s %s: that is this server, which needs no join file", flag, name)
		case slices.Contains(req.Revoke, name):
			return fmt.Errorf("%s %s: revoke it first, in a run of its own", flag, name)
		case m != nil && m.Address != address:
			return fmt.Errorf("%s %s: the cluster has that name in another role or at another address; --revoke it first", flag, name)
		case m == nil && slices.Contains(c.servers(), address):
			return fmt.Errorf("%s %s: another server has the address %s", flag, name, address)
		case m == nil:
			c.Machines[name] = newMachine(address)
		}
		invited = append(invited, name)
		return checkName(flag, name)
	}
	for _, name := range req.Nodes {
		err = cmp.Or(err, invite("--node", name, ""))
	}
	for _, server := range req.Servers {
		name, address, _ := strings.Cut(server, "=")
		err = cmp.Or(err, checkAddress("--server "+name+"=ADDRESS:", address), invite("--server", name, address))
	}
	for _, tenant := range req.Tenants {
		err = cmp.Or(err, checkName("--tenant", tenant))
	}
	c.Tenants = slices.Compact(slices.Sorted(slices.Values(append(c.Tenants, req.Tenants...))))
	for _, name := range req.Revoke {
		if c.Machines[name] == nil || name == c.First {
			err = cmp.Or(err, fmt.Errorf("--revoke %.80q: no machine has joined this server under that name", name))
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(invited))), err
}

// unsealOthers only reports a server that is down, since the cluster works without one.
func (b *bootstrap) unsealOthers(ctx context.Context, invited []string) {
	for _, name := range b.names() {
		if m := b.Machines[name]; m.isServer() && name != b.First {
			if err := b.unseal(ctx, m.Address); err != nil && slices.Contains(invited, name) {
				b.log("Once %s is provisioned, run `paddock bootstrap` again to unseal its Vault", name)
			} else if err != nil {
				b.log("Could not unseal the Vault of %s: %v", name, err)
			}
		}
	}
}

func (b *bootstrap) revoke(ctx context.Context, names []string) error {
	for _, name := range names {
		m := b.Machines[name]
		if m == nil {
			continue
		}
		if err := errors.Join(b.revokeInConsul(ctx, m), b.revokeInNomad(ctx, name), b.revokeInVault(ctx, m)); err != nil {
			return err
		}
		delete(b.Machines, name)
	}
	return b.save()
}

// final marks an error that waiting will not cure.
type final struct{ error }

// retry runs a step until it works, since the services may still be starting or electing a leader.
func (b *bootstrap) retry(ctx context.Context, limit time.Duration, what string, step func(context.Context) error) error {
	began := time.Now()
	for said := began; ; {
		err := step(ctx)
		if err == nil {
			return nil
		}
		if _, isFinal := errors.AsType[final](err); isFinal || time.Since(began) >= limit {
			return fmt.Errorf("%s: %w", what, err)
		}
		if time.Since(said) > quietFor {
			said = time.Now()
			b.log("Still trying to %s: %v", what, err)
		}
		if err := clock.Sleep(ctx, retryEvery); err != nil {
			return err
		}
	}
}

func (b *bootstrap) writeFiles(invited []string, out string) (paths []string, err error) {
	own, err := b.join(b.First)
	if err != nil {
		return nil, err
	}
	files := own.serviceFiles(b.root)
	ca := b.root.path(caFile)
	files[ClusterDir+"/admin.env"] = envFile("export ", map[string]string{
		"PADDOCK_ADDR": https(b.host(), apiPort), "PADDOCK_TOKEN": b.APIToken, "PADDOCK_CA_FILE": ca,
		"NOMAD_ADDR": https(b.host(), nomadHTTPPort), "NOMAD_TOKEN": b.NomadToken, "NOMAD_CACERT": ca,
		"VAULT_ADDR": own.VaultAddr, "VAULT_TOKEN": b.VaultToken, "VAULT_CACERT": ca,
		"CONSUL_HTTP_ADDR": localConsul, "CONSUL_HTTP_TOKEN": b.ConsulToken,
	})
	for tenant, token := range b.tenantTokens {
		files[ClusterDir+"/tenants/"+tenant+".env"] = envFile("export ", map[string]string{
			"PADDOCK_ADDR": https(b.host(), apiPort), "PADDOCK_CA_FILE": ca,
			"NOMAD_ADDR": https(b.host(), nomadHTTPPort), "NOMAD_TOKEN": token, "NOMAD_CACERT": ca, "NOMAD_NAMESPACE": tenant,
		})
	}
	if paths, err = b.root.writeAll(files); err != nil {
		return nil, err
	}
	for _, name := range invited {
		j, err := b.join(name)
		path := filepath.Join(out, name+".json")
		if err == nil {
			err = writeRecord(path, j)
		}
		if err != nil {
			return nil, fmt.Errorf("write the join file of %s: %w", name, err)
		}
		paths = append(paths, path)
	}
	return paths, nil
}

type object = map[string]any

// Endpoint is the HTTP API of Consul, Nomad or Vault. Their own clients would read the caller's
// environment, which may be about another cluster.
type Endpoint struct {
	// URL goes before each path.
	URL, Token string
	HTTP       *http.Client
}

// refusal is a reply that is no success.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

func refused(err error, status int) bool {
	r, ok := errors.AsType[refusal](err)
	return ok && r.status == status
}

// Call sends in and reads out as JSON. Either may be nil.
func (e Endpoint) Call(ctx context.Context, method, path string, in, out any) error {
	var body bytes.Buffer
	if in != nil {
		if err := json.NewEncoder(&body).Encode(in); err != nil {
			return err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, e.URL+path, &body)
	if err != nil {
		return err
	}
	if e.Token != "" {
		req.Header.Set("Authorization", "Bearer "+e.Token)
	}
	resp, err := e.HTTP.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 != 2 {
		reason, _ := io.ReadAll(io.LimitReader(resp.Body, 1024))
		return refusal{resp.StatusCode, fmt.Sprintf("%s %s: %s: %s", method, e.URL+path, resp.Status, bytes.TrimSpace(reason))}
	}
	if out == nil {
		return nil
	}
	return json.NewDecoder(resp.Body).Decode(out)
}

func (e Endpoint) get(ctx context.Context, path string, out any) error {
	return e.Call(ctx, http.MethodGet, path, nil, out)
}

func (e Endpoint) put(ctx context.Context, path string, in, out any) error {
	return e.Call(ctx, http.MethodPut, path, in, out)
}

func (e Endpoint) delete(ctx context.Context, path string) error {
	return e.Call(ctx, http.MethodDelete, path, nil, nil)
}

func (e Endpoint) as(token string) Endpoint {
	e.Token = token
	return e
}
