// Package pki gets the certificates of nodes, allocators and the API from Vault's PKI engine, and keeps them fresh.
package pki

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	vault "github.com/hashicorp/vault/api"

	"github.com/paddock-rl/paddock/internal/nodeapi"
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
