package install_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

func TestThreeServersOutliveTheFirst(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first, others := s.add(t, "one"), []*machine{s.add(t, "two"), s.add(t, "three")}
	founding := []string{"--name", "one", "--store", s.store}
	run := func(argv ...string) error {
		_, err := first.try(t, argv...)
		return err
	}

	// The first bootstrap gets as far as Vault, whose key it must not lose.
	require.NoError(t, run(append([]string{"paddock", "configure", "--root", first.root, "--role", "server", "--address", first.Addr.String()}, founding...)...))
	require.NoError(t, run("sh", "-c", `"$PADDOCK_START" paddock-vault`))
	eventually(t, func() error {
		err := run("paddock", "bootstrap", "--root", first.root, "--wait", "0")
		require.Error(t, err)
		return expect(strings.Contains(err.Error(), "prepare Consul"), "%w", err)
	})

	require.NoError(t, first.provision(t, "server", append(founding,
		"--server", "two="+others[0].Addr.String(), "--server", "three="+others[1].Addr.String())...))
	var joining errgroup.Group
	for _, m := range others {
		joining.Go(func() error { return m.provision(t, "server", "--join", first.joinFile(m.Name)) })
	}
	require.NoError(t, joining.Wait())

	admin, two := first.admin(), others[0]
	at := func(m *machine, port int, token string) caller {
		return m.caller(t, fmt.Sprintf("https://%s:%d", m.Addr, port), admin.variable(t, token))
	}
	for _, m := range others {
		eventually(t, func() error {
			var status struct{ Initialized bool }
			return errors.Join(at(m, 8200, "VAULT_TOKEN").get(t, "/v1/sys/seal-status", &status), expect(status.Initialized, "its Vault has not joined"))
		})
	}
	first.bootstrap(t)
	consul, nomad := two.consul(t, admin.variable(t, "CONSUL_HTTP_TOKEN")), at(two, 4646, "NOMAD_TOKEN")
	vault, api := at(two, 8200, "VAULT_TOKEN"), at(two, 4680, "PADDOCK_TOKEN")
	eventually(t, func() error {
		return errors.Join(
			allVote(t, consul, "/v1/operator/raft/configuration"),
			allVote(t, nomad, "/v1/operator/raft/configuration"),
			allVote(t, vault, "/v1/sys/storage/raft/configuration"))
	})

	require.NoError(t, first.Kill())
	eventually(t, func() error {
		return errors.Join(
			api.do(t, "PUT /v1/tenants/red {}"),
			nomad.do(t, `PUT /v1/namespace/red {"Name": "red"}`),
			vault.do(t, `PUT /v1/secret/data/red/note {"data": {"a": "b"}}`))
	})

	// As after a reboot: its services start again, and its Vault is sealed.
	logs, _ := filepath.Glob(first.path("log", "*"))
	for _, log := range logs {
		require.NoError(t, os.Rename(log, log+".old"))
	}
	require.NoError(t, first.provision(t, "server", founding...))
	eventually(t, func() error {
		return errors.Join(
			at(first, 4680, "PADDOCK_TOKEN").do(t, "GET /v1/tenants/red"),
			at(first, 4646, "NOMAD_TOKEN").do(t, "GET /v1/namespace/red"),
			at(first, 8200, "VAULT_TOKEN").do(t, "GET /v1/secret/data/red/note"))
	})
}

// allVote reads the peers of Consul, Nomad or Vault, and fails unless three of them vote.
func allVote(t *testing.T, c caller, path string) error {
	type peers struct{ Servers []struct{ Voter bool } }
	var reply struct {
		peers
		Data struct{ Config peers }
	}
	err, voters := c.get(t, path, &reply), 0
	for _, peer := range append(reply.Servers, reply.Data.Config.Servers...) {
		if peer.Voter {
			voters++
		}
	}
	return errors.Join(err, expect(voters == 3, "%s has %d voters", c.URL, voters))
}
