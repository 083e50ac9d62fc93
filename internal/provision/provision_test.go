package provision_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/provision"
)

// These tests call no server. e2e/install runs what is written here.

func first(root string) provision.Machine {
	return provision.Machine{Root: root, Role: provision.Server, Address: "10.0.0.1", Name: "one", Store: "/srv/store"}
}

func configure(t *testing.T, m provision.Machine) {
	_, err := provision.Configure(m)
	require.NoError(t, err)
}

func read(t *testing.T, path ...string) string {
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(data)
}

// newCluster returns the first server's root, and join files for a node and for a server at 10.0.0.2.
func newCluster(t *testing.T) (root, node, server string) {
	root = t.TempDir()
	configure(t, first(root))
	out := t.TempDir()
	require.NoError(t, provision.Invite(provision.Request{Root: root, Out: out, Nodes: []string{"n"}, Servers: []string{"two=10.0.0.2"}}))
	return root, filepath.Join(out, "n.json"), filepath.Join(out, "two.json")
}

func TestConfiguringAgainKeepsTheSecrets(t *testing.T) {
	root := t.TempDir()
	configure(t, first(root))
	before := read(t, root, provision.ClusterDir, "cluster.json")
	configure(t, first(root))
	require.Equal(t, before, read(t, root, provision.ClusterDir, "cluster.json"))
}

func TestADNSNameStandsForTheServers(t *testing.T) {
	m := first(t.TempDir())
	m.DNSName = "paddock.test"
	configure(t, m)
	dir := filepath.Join(m.Root, provision.ConfigDir)
	require.Contains(t, read(t, dir, "certs.env"), `VAULT_ADDR="https://paddock.test:8200"`)
	for _, name := range []string{"agent", "api"} {
		pair, err := tls.LoadX509KeyPair(filepath.Join(dir, "tls", name+".pem"), filepath.Join(dir, "tls", name+"-key.pem"))
		require.NoError(t, err)
		require.NoError(t, pair.Leaf.VerifyHostname(m.DNSName))
		require.NoError(t, pair.Leaf.VerifyHostname(m.Address))
	}
}

func TestANodeGetsNoSecretOfAServer(t *testing.T) {
	root, joinFile, _ := newCluster(t)
	node := t.TempDir()
	configure(t, provision.Machine{Root: node, Role: provision.GPU, Address: "10.0.0.9", JoinFile: joinFile})

	var cluster map[string]any
	require.NoError(t, json.Unmarshal([]byte(read(t, root, provision.ClusterDir, "cluster.json")), &cluster))
	caKey := cluster["ca"].(map[string]any)["key"].(string)
	for _, secret := range []any{cluster["api_token"], cluster["consul_token"], cluster["nomad_token"], cluster["nomad_gossip_key"], strings.Split(caKey, "\n")[2]} {
		require.NotContains(t, read(t, joinFile), secret.(string))
	}
	dir := filepath.Join(node, provision.ConfigDir, "tls")
	pair, err := tls.LoadX509KeyPair(filepath.Join(dir, "agent.pem"), filepath.Join(dir, "agent-key.pem"))
	require.NoError(t, err)
	require.ElementsMatch(t, []string{agentconfig.ConsulClientName, agentconfig.NomadClientName}, pair.Leaf.DNSNames)
	require.Empty(t, pair.Leaf.IPAddresses)

	nomad := read(t, node, provision.ConfigDir, "nomad.d/paddock.hcl")
	require.NotContains(t, nomad, "raw_exec")
	require.Regexp(t, `allow_private += false`, nomad)
	require.Regexp(t, `node_class += "gpu"`, nomad)

	for _, dir := range []string{root, node, filepath.Dir(joinFile)} {
		require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			require.NoError(t, err)
			info, err := entry.Info()
			if public := entry.Name() == "ca.pem" || entry.Name() == "egress-root.pem"; err == nil && !entry.IsDir() && !public {
				require.Equal(t, fs.FileMode(0o600), info.Mode(), path)
			}
			return err
		}))
	}
}

func TestVariablesStayText(t *testing.T) {
	words := rapid.SampledFrom([]string{`"`, `\`, "$", "${HOME}", "$(echo a)", "`", "'", " ", "#", "é", "&", "%"})
	rapid.Check(t, func(t *rapid.T) {
		text := strings.Join(rapid.SliceOf(words).Draw(t, "text"), "")
		file := provision.EnvFile("export ", map[string]string{"TEXT": text})
		out, err := exec.Command("sh", "-c", string(file)+`printf %s "$TEXT"`).Output()
		require.NoError(t, err)
		require.Equal(t, text, string(out))
	})
}

func TestConfigureRefuses(t *testing.T) {
	root, node, server := newCluster(t)
	_, foreign, _ := newCluster(t)
	joined := t.TempDir()
	configure(t, provision.Machine{Root: joined, Role: provision.CPU, Address: "10.0.0.9", JoinFile: node})
	edited := func(from, to string) string {
		path := filepath.Join(t.TempDir(), "edited.json")
		require.NoError(t, os.WriteFile(path, []byte(strings.Replace(read(t, node), from, to, 1)), 0o600))
		return path
	}
	type machine = provision.Machine
	joins := func(m *machine, role, file string) { m.Role, m.JoinFile, m.Name, m.Store = role, file, "", "" }
	for want, change := range map[string]func(*machine){
		"--role must be":               func(m *machine) { m.Role = "tpu" },
		`--address "127.0.0.1" must`:   func(m *machine) { m.Address = "127.0.0.1" },
		`--address "0.0.0.0" must`:     func(m *machine) { m.Address = "0.0.0.0" },
		`--address "host" must`:        func(m *machine) { m.Address = "host" },
		`--name "../a" must`:           func(m *machine) { m.Name = "../a" },
		`--store "store" must`:         func(m *machine) { m.Store = "store" },
		`"s3://" is not supported`:     func(m *machine) { m.Store = "s3://" },
		"credentials do not belong":    func(m *machine) { m.Store = "s3://key:secret@bucket" },
		"no control character":         func(m *machine) { m.Store = "/a\nb" },
		`--dns-name "*.a" must`:        func(m *machine) { m.DNSName = "*.a" },
		`--allow-driver "a,raw_exec"`:  func(m *machine) { m.OtherDrivers = []string{"a,raw_exec"} },
		"a node needs --join":          func(m *machine) { m.Role = provision.CPU },
		"a join file has them":         func(m *machine) { m.JoinFile = server },
		"--store /srv/store, and its":  func(m *machine) { m.Root, m.Store = root, "/other" },
		"is in a cluster already":      func(m *machine) { m.Root = joined },
		"not for a server":             func(m *machine) { joins(m, provision.Server, node) },
		"not for a node":               func(m *machine) { joins(m, provision.CPU, server) },
		"at 10.0.0.2, not at 10.0.0.1": func(m *machine) { joins(m, provision.Server, server) },
		"takes no --join":              func(m *machine) { joins(m, provision.CPU, node); m.Root = root },
		"belongs to another cluster":   func(m *machine) { joins(m, provision.CPU, foreign); m.Root = joined },
		"volume_dir must be":           func(m *machine) { joins(m, provision.CPU, node); m.Driver.VolumeDir = "here" },
		"is no join file":              func(m *machine) { joins(m, provision.CPU, filepath.Join(root, provision.ClusterDir, "cluster.json")) },
		"has version 2":                func(m *machine) { joins(m, provision.CPU, edited(`"version": 1`, `"version": 2`)) },
		"lacks a part":                 func(m *machine) { joins(m, provision.CPU, edited(`"servers"`, `"other"`)) },
	} {
		fresh := t.TempDir()
		m := first(fresh)
		change(&m)
		_, err := provision.Configure(m)
		require.ErrorContains(t, err, want)
		require.NoDirExists(t, filepath.Join(fresh, provision.ConfigDir), want)
	}
}

func TestBootstrapRefusesAndChangesNothing(t *testing.T) {
	root, _, _ := newCluster(t)
	before := read(t, root, provision.ClusterDir, "cluster.json")
	// Should a request be accepted after all, it reaches no address.
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for want, req := range map[string]provision.Request{
		`--node "../a" must`:       {Nodes: []string{"fine", "../a"}},
		`--tenant "*" must`:        {Tenants: []string{"*"}},
		"that is this server":      {Nodes: []string{"one"}},
		"in another role":          {Nodes: []string{"two"}},
		"at another address":       {Servers: []string{"two=10.0.0.3"}},
		"another server has":       {Servers: []string{"three=10.0.0.1"}},
		"--server three=ADDRESS":   {Servers: []string{"three"}},
		`--revoke "one"`:           {Revoke: []string{"one"}},
		`--revoke "nobody"`:        {Revoke: []string{"nobody"}},
		"in a run of its own":      {Revoke: []string{"n"}, Nodes: []string{"n"}},
		"run this on the first se": {Root: t.TempDir()},
	} {
		if req.Root == "" {
			req.Root = root
		}
		_, err := provision.Bootstrap(ctx, req)
		require.ErrorContains(t, err, want)
		require.Equal(t, before, read(t, root, provision.ClusterDir, "cluster.json"))
	}
}
