package toolchaintest_test

import (
	"bufio"
	"debug/elf"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	vault "github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func listening(addr string) bool {
	conn, err := net.Dial("tcp", addr)
	if err == nil {
		conn.Close()
	}
	return err == nil
}

func TestConsulKeepsItsAddressAndData(t *testing.T) {
	t.Parallel()
	server := toolchaintest.Consul(t)
	client, err := consul.NewClient(&consul.Config{Address: server.Addr})
	require.NoError(t, err)
	_, _, err = client.Session().Create(&consul.SessionEntry{}, nil)
	require.NoError(t, err)
	_, err = client.KV().Put(&consul.KVPair{Key: "k", Value: []byte("v")}, nil)
	require.NoError(t, err)

	server.Stop()
	require.False(t, listening(server.Addr))
	server.Start()

	pair, _, err := client.KV().Get("k", nil)
	require.NoError(t, err)
	require.Equal(t, "v", string(pair.Value))
}

func TestVaultTakesSecretsAtOnce(t *testing.T) {
	t.Parallel()
	server := toolchaintest.Vault(t)
	client, err := vault.NewClient(&vault.Config{Address: "http://" + server.Addr})
	require.NoError(t, err)
	client.SetToken(server.Token)
	for range 2 {
		_, err = client.KVv2("secret").Put(t.Context(), "a", map[string]any{"b": "c"})
		require.NoError(t, err)
		server.Stop()
		server.Start()
	}
}

func TestServerDiesWithTheTestProcess(t *testing.T) {
	t.Parallel()
	if os.Getenv("BE_KILLED") != "" {
		fmt.Println("at", toolchaintest.Consul(t).Addr)
		os.Stdin.Read(make([]byte, 1))
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "BE_KILLED=1", "TMPDIR="+t.TempDir(), "GOTMPDIR="+t.TempDir())
	_, err := child.StdinPipe()
	require.NoError(t, err)
	stdout, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	addr := strings.TrimSpace(strings.TrimPrefix(line, "at "))
	require.True(t, listening(addr), line)

	require.NoError(t, child.Process.Kill())
	child.Wait()
	require.Eventually(t, func() bool { return !listening(addr) }, time.Minute, 10*time.Millisecond)
}

func TestPortsAreNeverGivenTwice(t *testing.T) {
	given := map[int]bool{}
	// Enough that chance alone would repeat a port.
	for range 200 {
		first := toolchaintest.Ports(t, 3)
		for port := first; port < first+3; port++ {
			require.False(t, given[port], port)
			given[port] = true
		}
	}
}

func TestBinariesAreStatic(t *testing.T) {
	t.Parallel()
	binary, err := elf.Open(filepath.Join(toolchaintest.Binaries(t, "paddock"), "paddock"))
	require.NoError(t, err)
	defer binary.Close()
	require.Nil(t, binary.Section(".interp"))
}
