// Package agentconfig writes the configuration files of the Nomad, Consul and Vault agents on each machine
// of a Paddock cluster, and fills in the ACL policies of hcl/.
package agentconfig

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"
	"github.com/zclconf/go-cty/cty"

	"github.com/paddock-rl/paddock/hcl"
)

// loopback is where an agent listens unless it is given an address.
const loopback = "127.0.0.1"

// The names by which Consul's and Nomad's agents know a server's certificate from a client's.
const (
	ConsulServerName = "server.dc1.consul"
	ConsulClientName = "client.dc1.consul"
	NomadServerName  = "server.global.nomad"
	NomadClientName  = "client.global.nomad"
)

// Security is what an agent proves itself with, and checks others against.
type Security struct {
	CAFile, CertFile, KeyFile string
	// GossipKey is 32 bytes in base64. Consul's agents and Nomad's servers need one.
	GossipKey string
}

// body is the inside of a file or a block. A key is an attribute's name or a block's type.
// A value is a string, bool, number, []string or map[string]string; or one or more bodies or labelled blocks.
type body map[string]any

type labelled struct {
	label string
	body  body
}

func (b body) encode() []byte {
	file := hclwrite.NewEmptyFile()
	b.writeTo(file.Body())
	return file.Bytes()
}

func (b body) writeTo(to *hclwrite.Body) {
	names := slices.Sorted(maps.Keys(b))
	for _, name := range names {
		if tokens := expression(b[name]); tokens != nil {
			to.SetAttributeRaw(name, tokens)
		}
	}
	for _, name := range names {
		switch value := b[name].(type) {
		case body:
			value.writeTo(to.AppendNewBlock(name, nil).Body())
		case []body:
			for _, block := range value {
				block.writeTo(to.AppendNewBlock(name, nil).Body())
			}
		case labelled:
			value.body.writeTo(to.AppendNewBlock(name, []string{value.label}).Body())
		case []labelled:
			for _, block := range value {
				block.body.writeTo(to.AppendNewBlock(name, []string{block.label}).Body())
			}
		}
	}
}

// expression returns nil for a block.
func expression(value any) hclwrite.Tokens {
	switch value := value.(type) {
	case string:
		return quote(value)
	case bool:
		return hclwrite.TokensForValue(cty.BoolVal(value))
	case int:
		return hclwrite.TokensForValue(cty.NumberIntVal(int64(value)))
	case float64:
		return hclwrite.TokensForValue(cty.NumberFloatVal(value))
	case []string:
		items := make([]hclwrite.Tokens, len(value))
		for i, item := range value {
			items[i] = quote(item)
		}
		return hclwrite.TokensForTuple(items)
	case map[string]string:
		var items []hclwrite.ObjectAttrTokens
		for _, key := range slices.Sorted(maps.Keys(value)) {
			items = append(items, hclwrite.ObjectAttrTokens{Name: quote(key), Value: quote(value[key])})
		}
		return hclwrite.TokensForObject(items)
	default:
		return nil
	}
}

// quote writes s so that both versions of HCL read it back unchanged. All three agents parse their
// configuration as HCL 1, which treats "${" specially and yet does not undo hclwrite's "$${".
func quote(s string) hclwrite.Tokens {
	var text strings.Builder
	for _, r := range s {
		if r < ' ' || strings.ContainsRune(`"\$%`, r) {
			fmt.Fprintf(&text, `\u%04x`, r)
		} else {
			text.WriteRune(r)
		}
	}
	return hclwrite.Tokens{
		{Type: hclsyntax.TokenOQuote, Bytes: []byte(`"`)},
		{Type: hclsyntax.TokenQuotedLit, Bytes: []byte(text.String())},
		{Type: hclsyntax.TokenCQuote, Bytes: []byte(`"`)},
	}
}

// ConsulAgentPolicy is what a machine's agents may do in Consul.
func ConsulAgentPolicy(machine string) string { return fill(hcl.ConsulAgent, "MACHINE", machine) }

// ConsulAllocatorPolicy is what the allocator on a machine may do in Consul.
func ConsulAllocatorPolicy(machine string) string {
	return fill(hcl.ConsulAllocator, "MACHINE", machine)
}

// NomadTenantPolicy is what the authors of a tenant's jobs may do in Nomad, which takes a "*" in
// the name for a wildcard.
func NomadTenantPolicy(tenant string) string { return fill(hcl.NomadTenant, "TENANT", tenant) }

// VaultPolicy is the policy of the role VaultRoleName, given the accessor of the mount at VaultAuthPath.
func VaultPolicy(accessor string) string {
	return strings.ReplaceAll(hcl.VaultPolicy, "JWT_ACCESSOR", accessor)
}

func fill(policy, label, name string) string {
	return strings.ReplaceAll(policy, `"`+label+`"`, string(quote(name).Bytes()))
}
