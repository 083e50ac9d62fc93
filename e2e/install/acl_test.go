package install_test

import (
	"crypto/tls"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/provision"
)

// someJob is the body of a request to run a job in a namespace.
func someJob(namespace string) string {
	return fmt.Sprintf(`{"Job": {"ID": "idle", "Namespace": %q, "TaskGroups": [{"Name": "g", "Count": 0, "Tasks": [{"Name": "t", "Driver": "paddock"}]}]}}`, namespace)
}

func (c *cluster) at(t *testing.T, from *machine, port int, token string) caller {
	return from.caller(t, fmt.Sprintf("https://%s:%d", c.server.Addr, port), token)
}

// tenant is an author of the tenant red's jobs.
func (c *cluster) tenant() shell {
	return shell{c.server, c.server.path(provision.ClusterDir, "tenants/red.env")}
}

func (c *cluster) testAnonymous(t *testing.T) {
	m := c.cpus[0]
	m.consul(t, "").mayNot(t, "GET /v1/kv/paddock/leader", `PUT /v1/kv/paddock/live/x ""`, "GET /v1/agent/self", "GET /v1/acl/tokens")
	c.at(t, m, 4646, "").mayNot(t, "GET /v1/jobs", "GET /v1/nodes", "GET /v1/agent/self", "PUT /v1/jobs "+someJob("default"))
	c.at(t, m, 8200, "").mayNot(t, "GET /v1/secret/data/default/online/api", "PUT /v1/paddock-pki/sign/node {}")
	require.ErrorContains(t, c.at(t, m, 4680, "").do(t, "GET /v1/pools"), "401 Unauthorized")
	require.ErrorContains(t, m.caller(t, fmt.Sprintf("http://%s:8500", c.server.Addr), "").do(t, "GET /v1/status/leader"), "connection refused")

	// Consul's and Nomad's agents talk only to those that have a certificate.
	for port, hello := range map[int]string{8300: "\x03", 4647: "\x04"} {
		conn, err := m.DialContext(t.Context(), "tcp", fmt.Sprintf("%s:%d", c.server.Addr, port))
		require.NoError(t, err)
		defer conn.Close()
		_, err = conn.Write([]byte(hello)) // asks for TLS
		require.NoError(t, err)
		trust := m.trust(t)
		trust.ServerName = c.server.Addr.String()
		_, err = tls.Client(conn, trust).Read(make([]byte, 1))
		require.ErrorContains(t, err, "remote error: tls:", port)
	}
}

func (c *cluster) testNodeTokens(t *testing.T) {
	m, tokens := c.cpus[0], c.server.tokensOf(t, "cpu-1")
	driver := m.consul(t, tokens.Consul)
	for _, dir := range []string{"access/tokens", "access/tenants", "templates", "layers", "seats", "elastic", "steps", "e2b"} {
		driver.mayNot(t, "PUT /v1/kv/paddock/"+dir+`/x ""`, "DELETE /v1/kv/paddock/"+dir+"/?recurse")
	}
	driver.mayNot(t, "GET /v1/kv/paddock/access/tokens/x", "GET /v1/kv/other", `PUT /v1/kv/paddock/leader ""`,
		"DELETE /v1/kv/paddock/?recurse", "GET /v1/acl/tokens", `PUT /v1/agent/service/register {"Name": "other"}`)

	agent := m.consul(t, tokens.ConsulAgent)
	agent.may(t, "GET /v1/agent/self")
	agent.mayNot(t, "GET /v1/kv/paddock/leader", `PUT /v1/catalog/deregister {"Node": "cpu-2"}`, "PUT /v1/agent/leave")

	vault := c.at(t, m, 8200, tokens.Vault)
	vault.may(t, "GET /v1/auth/token/lookup-self")
	vault.mayNot(t, "PUT /v1/paddock-pki/sign/allocator {}", "PUT /v1/paddock-pki/sign/api {}",
		"GET /v1/secret/data/default/online/api", "PUT /v1/auth/token/create {}")
}

func (c *cluster) testAllocatorTokens(t *testing.T) {
	tokens := c.server.tokensOf(t, "server")
	consul := c.server.consul(t, tokens.Consul)
	eventually(t, func() error { return consul.do(t, "GET /v1/kv/paddock/leader") })
	consul.mayNot(t, `PUT /v1/kv/other ""`, "GET /v1/acl/tokens", `PUT /v1/catalog/deregister {"Node": "cpu-1"}`)

	nomad := c.at(t, c.server, 4646, tokens.Nomad)
	nomad.may(t, "GET /v1/jobs?namespace=*", "GET /v1/job/py", "GET /v1/job/py/evaluations")
	nomad.mayNot(t, "PUT /v1/jobs "+someJob("default"), "DELETE /v1/job/py", "GET /v1/nodes", "GET /v1/acl/tokens", "GET /v1/agent/self")

	c.at(t, c.server, 8200, tokens.Vault).mayNot(t, "PUT /v1/paddock-pki/sign/node {}", "GET /v1/secret/data/default/online/api")
}

func (c *cluster) testTenantToken(t *testing.T) {
	c.at(t, c.server, 4646, c.tenant().variable(t, "NOMAD_TOKEN")).mayNot(t,
		"PUT /v1/jobs "+someJob("default"), "GET /v1/job/py", "GET /v1/jobs", "DELETE /v1/job/py",
		`PUT /v1/job/py/scale {"Count": 0, "Target": {"Group": "slots"}}`, `PUT /v1/namespace/blue {"Name": "blue"}`, "GET /v1/nodes")
}

func (c *cluster) testRevoke(t *testing.T) {
	tokens := c.server.tokensOf(t, "gpu-1")
	c.server.bootstrap(t, "--revoke", "gpu-1")
	c.server.consul(t, tokens.Consul).mayNot(t, "GET /v1/kv/paddock/leader")
	c.server.consul(t, tokens.ConsulAgent).mayNot(t, "GET /v1/acl/token/self")
	c.at(t, c.server, 8200, tokens.Vault).mayNot(t, "GET /v1/auth/token/lookup-self")
	c.server.consul(t, c.server.tokensOf(t, "cpu-1").Consul).may(t, "GET /v1/kv/paddock/leader")
}
