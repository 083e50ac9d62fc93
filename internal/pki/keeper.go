package pki

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
	"github.com/hashicorp/go-hclog"
	vault "github.com/hashicorp/vault/api"

	"github.com/paddock-rl/paddock/internal/atomicfile"
	"github.com/paddock-rl/paddock/internal/clock"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

// CheckInterval is how often a Keeper looks at Vault, unless told otherwise.
const CheckInterval = time.Minute

// Keeper keeps the Files in Dir fresh.
type Keeper struct {
	Vault *vault.Client // with a token that has Policy(Role)
	Role  Role
	Dir   string
	Names []string      // host names and IP addresses, for the role API alone
	TTL   time.Duration // default: Lifetime
	Every time.Duration // between the checks of Watch; default: CheckInterval
	Log   hclog.Logger  // may be nil
}

// request returns the names that the certificate must have, or what is wrong with the settings.
func (k Keeper) request() (*x509.CertificateRequest, error) {
	name, fixed := names[k.Role]
	switch {
	case !fixed && k.Role != API:
		return nil, fmt.Errorf("the role must be %s, %s or %s, not %q", Node, Allocator, API, k.Role)
	case k.Dir == "":
		return nil, errors.New("name a directory for the certificate")
	case k.TTL != 0 && (k.TTL < time.Second || k.TTL > Lifetime):
		return nil, fmt.Errorf("a certificate lasts from 1s to %s, not %s", Lifetime, k.TTL)
	case fixed && len(k.Names) > 0:
		return nil, fmt.Errorf("the role %s has the name %s and no other; only the role %s takes names", k.Role, name, API)
	case fixed:
		return &x509.CertificateRequest{DNSNames: []string{name}}, nil
	case len(k.Names) == 0:
		return nil, fmt.Errorf("the role %s needs the names or addresses by which callers reach it", API)
	}
	hosts, addresses, err := splitNames(k.Names)
	return &x509.CertificateRequest{DNSNames: hosts, IPAddresses: addresses}, err
}

func (k Keeper) ttl() time.Duration { return cmp.Or(k.TTL, Lifetime) }

func (k Keeper) log() hclog.Logger { return cmp.Or(k.Log, hclog.NewNullLogger()) }

// Renew writes the CAs, and a new key and certificate if they are due. It returns the certificate in force.
// After an error, the files are as good as they were.
func (k Keeper) Renew(ctx context.Context) (*x509.Certificate, error) {
	request, err := k.request()
	if err != nil {
		return nil, err
	}
	lock, err := lockDirectory(ctx, k.Dir)
	if err != nil {
		return nil, err
	}
	defer lock.Close()

	bundle, signer, err := readCAs(ctx, k.Vault)
	if err != nil {
		return nil, err
	}
	if err := writeCAs(k.Dir, bundle); err != nil {
		return nil, fmt.Errorf("write the CAs: %w", err)
	}
	if cert := current(k.Dir); cert != nil && time.Until(cert.NotAfter) > k.ttl()*2/3 &&
		cert.CheckSignatureFrom(signer) == nil && hasNames(cert, request) {
		return cert, nil
	}
	certPEM, keyPEM, err := k.issue(ctx, request)
	if err != nil {
		return nil, fmt.Errorf("get a certificate for the role %s from Vault: %w", k.Role, err)
	}
	pair, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("read the certificate that Vault gave: %w", err)
	}
	if err := install(k.Dir, keypair.Pair{Cert: string(certPEM), Key: string(keyPEM)}); err != nil {
		return nil, fmt.Errorf("write the certificate: %w", err)
	}
	k.log().Info("wrote a new certificate", "dir", k.Dir, "expires", pair.Leaf.NotAfter.Format(time.RFC3339))
	return pair.Leaf, nil
}

// current returns the certificate in dir, or nil unless it is there with its key.
func current(dir string) *x509.Certificate {
	files := Files(dir)
	pair, _ := tls.LoadX509KeyPair(files.CertFile, files.KeyFile)
	return pair.Leaf
}

func hasNames(cert *x509.Certificate, request *x509.CertificateRequest) bool {
	set := func(hosts []string, addresses []net.IP) []string {
		all := slices.Clone(hosts)
		for _, ip := range addresses {
			all = append(all, ip.String())
		}
		slices.Sort(all)
		return slices.Compact(all)
	}
	return slices.Equal(set(cert.DNSNames, cert.IPAddresses), set(request.DNSNames, request.IPAddresses))
}

// issue makes a key, which never leaves this host, and has Vault sign it.
func (k Keeper) issue(ctx context.Context, request *x509.CertificateRequest) (certPEM, keyPEM []byte, err error) {
	key, keyPEM, err := keypair.NewKey()
	if err != nil {
		return nil, nil, err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, request, key)
	if err != nil {
		return nil, nil, err
	}
	reply, err := k.Vault.Logical().WriteWithContext(ctx, Mount+"/sign/"+string(k.Role), object{
		"csr": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: csr})), "ttl": int(k.ttl().Seconds()),
	})
	if err != nil {
		return nil, nil, err
	}
	return []byte(field(reply, "certificate") + "\n"), keyPEM, nil
}

// Watch keeps the files and its own token fresh until ctx ends. It fails only on bad settings:
// any other error is logged, and the next check tries again.
func (k Keeper) Watch(ctx context.Context) error {
	if _, err := k.request(); err != nil {
		return err
	}
	every := min(cmp.Or(k.Every, CheckInterval), k.ttl()/6)
	var token tokenClock
	for {
		tokenErr := token.keepAlive(ctx, k.Vault)
		_, err := k.Renew(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if tokenErr != nil {
			k.log().Error("cannot renew the Vault token", "error", tokenErr)
		}
		wait := every
		if err != nil {
			expires := "there is no certificate"
			if cert := current(k.Dir); cert != nil {
				expires = cert.NotAfter.Format(time.RFC3339)
			}
			k.log().Error("cannot check the certificate", "dir", k.Dir, "expires", expires, "error", err)
			wait /= 6
		}
		if token.ttl > 0 {
			wait = min(wait, token.ttl/6)
		}
		if clock.Sleep(ctx, wait) != nil {
			return nil
		}
	}
}

// tokenClock renews a token after a third of its life.
type tokenClock struct {
	ttl     time.Duration // zero until it is known, and for a token that cannot be renewed
	renewed time.Time
}

func (t *tokenClock) keepAlive(ctx context.Context, client *vault.Client) error {
	if t.renewed.IsZero() {
		self, err := client.Auth().Token().LookupSelfWithContext(ctx)
		if err != nil {
			return err
		}
		if renewable, _ := self.TokenIsRenewable(); !renewable {
			t.renewed = time.Now()
			return nil
		}
	} else if t.ttl == 0 || time.Since(t.renewed) < t.ttl/3 {
		return nil
	}
	reply, err := client.Auth().Token().RenewSelfWithContext(ctx, 0)
	if err != nil {
		return err
	}
	t.renewed = time.Now()
	t.ttl, err = reply.TokenTTL()
	return err
}

// cert.pem and key.pem are links through the link "current", which names one of two directories.
// So one rename replaces both, and neither a crash nor a full disk can part them.
const (
	caFile      = "ca.pem"
	certFile    = "cert.pem"
	keyFile     = "key.pem"
	currentLink = "current"
)

// Files names what a Keeper writes in dir.
func Files(dir string) nodeapi.Certs {
	return nodeapi.Certs{CAFile: filepath.Join(dir, caFile), CertFile: filepath.Join(dir, certFile), KeyFile: filepath.Join(dir, keyFile)}
}

// lockDirectory keeps other processes from writing a Keeper's directory, until the lock is closed.
func lockDirectory(ctx context.Context, dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, fmt.Errorf("make the directory for the certificate: %w", err)
	}
	lock := flock.New(dir, flock.SetFlag(os.O_RDONLY))
	if _, err := lock.TryLockContext(ctx, 50*time.Millisecond); err != nil {
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	return lock, nil
}

func writeCAs(dir string, bundle []byte) error {
	path := filepath.Join(dir, caFile)
	if old, _ := os.ReadFile(path); bytes.Equal(old, bundle) {
		return nil
	}
	return atomicfile.Write(path, bundle, 0o644)
}

func install(dir string, pair keypair.Pair) error {
	next := "pair-a"
	if old, _ := os.Readlink(filepath.Join(dir, currentLink)); old == next {
		next = "pair-b"
	}
	pairDir := filepath.Join(dir, next)
	if err := errors.Join(os.RemoveAll(pairDir), os.Mkdir(pairDir, 0o755)); err != nil {
		return err
	}
	if err := pair.Write(filepath.Join(pairDir, certFile), filepath.Join(pairDir, keyFile)); err != nil {
		return err
	}
	if err := link(dir, currentLink, next); err != nil {
		return err
	}
	return errors.Join(link(dir, keyFile, currentLink+"/"+keyFile), link(dir, certFile, currentLink+"/"+certFile))
}

func link(dir, name, target string) error {
	path := filepath.Join(dir, name)
	if old, _ := os.Readlink(path); old == target {
		return nil
	}
	if err := renameio.Symlink(target, path); err != nil {
		return err
	}
	return atomicfile.SyncDir(dir)
}
