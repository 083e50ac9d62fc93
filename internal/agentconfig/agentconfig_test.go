package agentconfig_test

import (
	"encoding/json"
	"strings"
	"testing"

	hcl1 "github.com/hashicorp/hcl"
	hcl2 "github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/hcl"
	"github.com/paddock-rl/paddock/internal/agentconfig"
)

// awkward draws text that is rich in what either version of HCL gives a meaning to.
var awkward = rapid.Map(
	rapid.SliceOfN(rapid.SampledFrom([]string{
		`"`, `\`, "$", "%", "{", "}", "${", "%{", "$${", "~", " ", "\n", "\t", "#", "//", "'", "é", "😀", "a", "u0024", "<<EOF",
	}), 1, 12),
	func(parts []string) string { return strings.Join(parts, "") },
)

// lookup parses a file as the agents do, and follows a path of block types, labels and a name.
func lookup(t require.TestingT, file []byte, path ...string) any {
	var value any
	require.NoError(t, hcl1.Decode(&value, string(file)), "%s", file)
	for _, name := range path {
		blocks, ok := value.([]map[string]any)
		if !ok {
			blocks = []map[string]any{value.(map[string]any)}
		}
		value = nil
		for _, block := range blocks {
			if found, ok := block[name]; ok {
				value = found
			}
		}
		require.NotNil(t, value, "no %s in %s", name, file)
	}
	return value
}

func TestPathsAndNamesStayText(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := awkward.Draw(t, "text")
		agent := agentconfig.NomadAgent{Name: text, DataDir: text}
		require.Equal(t, text, lookup(t, agentconfig.Consul{DataDir: text}.Encode(), "data_dir"))
		require.Equal(t, text, lookup(t, agentconfig.Vault{DataDir: text}.Encode(), "storage", "file", "path"))
		require.Equal(t, text, lookup(t, agentconfig.NomadServer{NomadAgent: agent}.Encode(), "name"))
		require.Equal(t, text, lookup(t, agentconfig.NomadClient{NomadAgent: agent, PluginDir: text}.Encode(), "plugin_dir"))
	})
}

func TestPluginSettingsSurviveBeingReadAsTemplates(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := awkward.Draw(t, "text")
		file := agentconfig.NomadClient{Driver: driver.Config{TLS: driver.TLSConfig{KeyFile: text}}}.Encode()
		source := lookup(t, file, "plugin", agentconfig.PluginFile, "config", "tls", "key_file").(string)

		template, problems := hclsyntax.ParseTemplate([]byte(source), "", hcl2.InitialPos)
		require.Empty(t, problems)
		value, problems := template.Value(nil)
		require.Empty(t, problems)
		require.Equal(t, text, value.AsString())
	})
}

func TestNoSparesIsWrittenDown(t *testing.T) {
	require.Equal(t, 0, lookup(t, agentconfig.NomadClient{}.Encode(), "plugin", agentconfig.PluginFile, "config", "spares"))
}

func TestQEMUBlockIsWrittenOnlyIfSet(t *testing.T) {
	require.NotContains(t, string(agentconfig.NomadClient{}.Encode()), "qemu")
	file := agentconfig.NomadClient{Driver: driver.Config{QEMU: &driver.QEMUConfig{Kernel: "/kernel"}}}.Encode()
	require.Equal(t, "/kernel", lookup(t, file, "plugin", agentconfig.PluginFile, "config", "qemu", "kernel"))
	require.Equal(t, false, lookup(t, file, "plugin", agentconfig.PluginFile, "config", "qemu", "allow_emulation"))
}

func TestOnlyNewerConsulsAreToldOfGRPCTLS(t *testing.T) {
	require.NotContains(t, string(agentconfig.Consul{}.Encode()), "grpc_tls")
	require.Equal(t, -1, lookup(t, agentconfig.Consul{HasGRPCTLS: true}.Encode(), "ports", "grpc_tls"))
}

func TestVaultRoleMatchesNomad(t *testing.T) {
	var role struct {
		Audiences []any    `json:"bound_audiences"`
		Policies  []string `json:"token_policies"`
	}
	require.NoError(t, json.Unmarshal([]byte(hcl.VaultRole), &role))
	require.Equal(t, role.Audiences, lookup(t, agentconfig.NomadServer{}.Encode(), "vault", "default_identity", "aud"))
	require.Equal(t, []string{agentconfig.VaultRoleName}, role.Policies)
}

func TestNamesInPoliciesStayText(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		name := awkward.Draw(t, "name")
		require.Equal(t, "write", lookup(t, []byte(agentconfig.ConsulAgentPolicy(name)), "node", name, "policy"))
		require.Equal(t, "write", lookup(t, []byte(agentconfig.ConsulAllocatorPolicy(name)), "session", name, "policy"))
		require.Contains(t, lookup(t, []byte(agentconfig.NomadTenantPolicy(name)), "namespace", name, "capabilities"), "submit-job")
	})
	require.Equal(t, "deny", lookup(t, []byte(hcl.ConsulDriver), "key_prefix", "paddock/access/", "policy"))
}
