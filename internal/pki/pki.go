// Package pki gets the certificates of nodes, allocators and the API from Vault's PKI engine, and keeps them fresh.
package pki

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	vault "github.com/hashicorp/vault/api"

	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/pki/keypair"
)

// Mount is the path of the engine in Vault.
const Mount = "paddock-pki"

// Lifetime is the longest that a certificate lasts. It is renewed after a third of that.
const Lifetime = 72 * time.Hour

const caLifetime = 10 * 365 * 24 * time.Hour

// Role says what a certificate proves. Each is a role of that name in Vault.
type Role string

// The roles.
const (
	Node      Role = "node"      // serves as nodeapi.NodeName, and is no client
	Allocator Role = "allocator" // is a client as nodeapi.AllocatorName, and no server
	API       Role = "api"       // serves the public API, under the names that Prepare allowed
)

// names has the roles that have one fixed name.
var names = map[Role]string{Node: nodeapi.NodeName, Allocator: nodeapi.AllocatorName}

type object = map[string]any

// Policy returns the Vault policy that a Keeper's token needs for these roles. The CAs are public.
func Policy(roles ...Role) string {
	var policy strings.Builder
	for _, role := range roles {
		fmt.Fprintf(&policy, "path %q { capabilities = [\"update\"] }\n", Mount+"/sign/"+string(role))
	}
	return policy.String() + `path "auth/token/lookup-self" { capabilities = ["read"] }
path "auth/token/renew-self" { capabilities = ["update"] }
`
}

// Prepare mounts the engine, makes a CA if it has none, and writes the roles. It is safe to repeat.
// The API's certificate may have any IP address, and the host names in apiNames; if none is given,
// those of the last call stay.
func Prepare(ctx context.Context, client *vault.Client, apiNames ...string) error {
	hosts, _, err := splitNames(apiNames)
	if err != nil {
		return err
	}
	mounts, err := client.Sys().ListMountsWithContext(ctx)
	if err != nil {
		return fmt.Errorf("list Vault's engines: %w", err)
	}
	if mount := mounts[Mount+"/"]; mount == nil {
		input := vault.MountInput{Type: "pki", Config: vault.MountConfigInput{MaxLeaseTTL: caLifetime.String()}}
		if err := client.Sys().MountWithContext(ctx, Mount, &input); err != nil {
			return fmt.Errorf("mount %s in Vault: %w", Mount, err)
		}
	} else if mount.Type != "pki" {
		return fmt.Errorf("%s in Vault is a %s engine, and must be a pki engine: move it", Mount, mount.Type)
	}
	ids, err := listIssuers(ctx, client)
	if err == nil && len(ids) == 0 {
		_, err = addCA(ctx, client)
	}
	if err != nil {
		return err
	}

	roles := map[Role]object{
		Node:      {"allowed_domains": names[Node], "server_flag": true},
		Allocator: {"allowed_domains": names[Allocator], "client_flag": true},
	}
	old, err := client.Logical().ReadWithContext(ctx, Mount+"/roles/"+string(API))
	if err != nil {
		return fmt.Errorf("read Vault's role %s: %w", API, err)
	}
	if old == nil || len(apiNames) > 0 {
		roles[API] = object{"allowed_domains": hosts, "server_flag": true, "allow_ip_sans": true, "allow_wildcard_certificates": true}
	}
	for name, own := range roles {
		// Vault's defaults allow much of this.
		role := object{
			"server_flag": false, "client_flag": false, "key_usage": "DigitalSignature", "key_type": "ec", "key_bits": 256,
			"allow_bare_domains": true, "allow_localhost": false, "allow_ip_sans": false, "allow_wildcard_certificates": false,
			"require_cn": false, "no_store": true, "ttl": Lifetime.String(), "max_ttl": Lifetime.String(),
			"not_before_duration": "5m", // for clocks that differ
		}
		maps.Copy(role, own)
		if _, err := client.Logical().WriteWithContext(ctx, Mount+"/roles/"+string(name), role); err != nil {
			return fmt.Errorf("write Vault's role %s: %w", name, err)
		}
	}
	return nil
}

// splitNames sorts the API's names into host names and addresses, each in the form that a certificate has.
func splitNames(all []string) (hosts []string, addresses []net.IP, err error) {
	const letters = "abcdefghijklmnopqrstuvwxyz0123456789-."
	for _, name := range all {
		host := strings.ToLower(name)
		rest := strings.TrimPrefix(host, "*.")
		switch ip := net.ParseIP(name); {
		case ip != nil:
			addresses = append(addresses, ip)
		case strings.Trim(rest, letters) != "" || slices.Contains(strings.Split(rest, "."), ""):
			return nil, nil, fmt.Errorf("%q is neither a host name nor an IP address", name)
		case slices.Contains([]string{nodeapi.NodeName, nodeapi.AllocatorName, "*.paddock"}, host):
			return nil, nil, fmt.Errorf("the name %q would let the API pass for a node or an allocator", name)
		default:
			hosts = append(hosts, host)
		}
	}
	return hosts, addresses, nil
}

var errNoCA = errors.New("there is no CA at " + Mount + " in Vault: run `paddock bootstrap`")

// Step is what RotateCA has just done, and every Keeper must see before it goes on.
type Step string

// The steps.
const (
	Added    Step = "Added a new CA, which certificates' holders now come to trust"
	Switched Step = "The new CA now signs, and every certificate is being replaced"
)

// RotateCA replaces the CA. No connection fails if settle returns only once every Keeper has made a check.
// A rotation that was cut short harms nothing, and the next one clears it away.
func RotateCA(ctx context.Context, client *vault.Client, settle func(Step) error) error {
	old, err := listIssuers(ctx, client)
	if err != nil {
		return err
	}
	if len(old) == 0 {
		return errNoCA
	}
	id, err := addCA(ctx, client)
	if err != nil {
		return err
	}
	if err := settle(Added); err != nil {
		return err
	}
	if _, err := client.Logical().WriteWithContext(ctx, Mount+"/config/issuers", object{"default": id}); err != nil {
		return fmt.Errorf("make the new CA the one that signs: %w", err)
	}
	if err := settle(Switched); err != nil {
		return err
	}
	for _, id := range old {
		if _, err := client.Logical().DeleteWithContext(ctx, Mount+"/issuer/"+id); err != nil {
			return fmt.Errorf("remove the old CA %s: %w", id, err)
		}
	}
	return nil
}

// addCA makes a CA whose key never leaves Vault. Only the first one signs without being chosen.
func addCA(ctx context.Context, client *vault.Client) (string, error) {
	reply, err := client.Logical().WriteWithContext(ctx, Mount+"/issuers/generate/root/internal", object{
		"common_name": "Paddock CA " + time.Now().UTC().Format(time.RFC3339), "exclude_cn_from_sans": true,
		"key_type": "ec", "key_bits": 256, "ttl": caLifetime.String(), "not_before_duration": "5m",
	})
	if err != nil {
		return "", fmt.Errorf("make a CA in Vault: %w", err)
	}
	return field(reply, "issuer_id"), nil
}

func listIssuers(ctx context.Context, client *vault.Client) ([]string, error) {
	reply, err := client.Logical().ListWithContext(ctx, Mount+"/issuers")
	if denied, ok := errors.AsType[*vault.ResponseError](err); ok && denied.StatusCode == 403 {
		// Anyone may list the CAs of an engine that exists.
		return nil, errNoCA
	} else if err != nil {
		return nil, fmt.Errorf("list the CAs in Vault: %w", err)
	}
	var ids []string
	if reply != nil {
		keys, _ := reply.Data["keys"].([]any)
		for _, key := range keys {
			ids = append(ids, fmt.Sprint(key))
		}
	}
	slices.Sort(ids)
	return ids, nil
}

// readCAs returns every CA of the engine as PEM, and the one that signs.
func readCAs(ctx context.Context, client *vault.Client) (bundle []byte, signer *x509.Certificate, err error) {
	ids, err := listIssuers(ctx, client)
	if err != nil {
		return nil, nil, err
	}
	if len(ids) == 0 {
		return nil, nil, errNoCA
	}
	read := func(id string) (*x509.Certificate, error) {
		reply, err := client.Logical().ReadWithContext(ctx, Mount+"/issuer/"+id+"/json")
		if err != nil {
			return nil, fmt.Errorf("read the CA %s from Vault: %w", id, err)
		}
		block, _ := pem.Decode([]byte(field(reply, "certificate")))
		if block == nil {
			return nil, fmt.Errorf("the CA %s in Vault has no certificate", id)
		}
		return x509.ParseCertificate(block.Bytes)
	}
	for _, id := range ids {
		ca, err := read(id)
		if err != nil {
			return nil, nil, err
		}
		bundle = append(bundle, keypair.Encode(ca.Raw)...)
	}
	signer, err = read("default")
	return bundle, signer, err
}

// field returns a string of a reply, which is nil where Vault has nothing.
func field(reply *vault.Secret, name string) string {
	if reply == nil {
		return ""
	}
	text, _ := reply.Data[name].(string)
	return text
}
