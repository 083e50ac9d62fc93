package main_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	vault "github.com/hashicorp/vault/api"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
	"github.com/paddock-rl/paddock/internal/nodeapi"
	"github.com/paddock-rl/paddock/internal/store"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestAllocatorCommand(t *testing.T) {
	binary, dir := filepath.Join(toolchaintest.Binaries(t, "paddock"), "paddock"), t.TempDir()
	addr, token := fmt.Sprintf("127.0.0.1:%d", toolchaintest.Ports(t, 1)), "pdk_"+strings.Repeat("a", 40)
	require.NoError(t, exec.Command(binary, "certs", dir).Run())
	require.NoError(t, os.WriteFile(filepath.Join(dir, "token"), []byte(token+"\r\n"), 0o600))
	consul := toolchaintest.Consul(t)
	allocator := func(flags string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), binary, strings.Fields("allocator --listen "+addr+" --consul "+consul.Addr+" "+flags)...)
		cmd.Dir, cmd.Env = dir, []string{}
		return cmd
	}
	const required = "--token-file token --node-ca ca.pem --node-cert allocator.pem --node-key allocator-key.pem "
	for flags, mentions := range map[string]string{
		"":                                    "PADDOCK_TOKEN",
		"--token-file ca.pem":                 "40 hex digits",
		"--token-file token":                  "paddock certs",
		"--token-file token --log-level loud": "--log-level",
		"--token-file token --retain 1s":      "--retain must be at least",
		"--token-file token --tls-cert x":     "tls-key",

		required + "--build-pool default":                      "need --store",
		required + "--builds 0":                                "--builds",
		required + "--collect-min-age 0":                       "more than 0",
		required + "--registry https://x":                      "no scheme",
		required + "--store blobs --store-key secret/data/key": "VAULT_ADDR",
	} {
		output, err := allocator(flags).CombinedOutput()
		require.Error(t, err)
		require.Contains(t, string(output), mentions)
	}

	var log bytes.Buffer
	cmd := allocator(required + "--tls-cert node.pem --tls-key node-key.pem --store blobs --store-key secret/data/key")
	vaultServer := toolchaintest.Vault(t)
	vaultAddr := "http://" + vaultServer.Addr
	secrets, err := vault.NewClient(&vault.Config{Address: vaultAddr})
	require.NoError(t, err)
	secrets.SetToken(vaultServer.Token)
	_, err = secrets.KVv2("secret").Put(t.Context(), "key", map[string]any{"current": "k1", "k1": strings.Repeat("A", 43) + "="})
	require.NoError(t, err)
	login, err := secrets.Auth().Token().Create(&vault.TokenCreateRequest{TTL: "1h"})
	require.NoError(t, err)
	cmd.Env = []string{"VAULT_ADDR=" + vaultAddr, "VAULT_TOKEN=" + login.Auth.ClientToken}
	cmd.Stderr = &log
	require.NoError(t, cmd.Start())
	_, certs, err := nodeapi.WriteCerts(dir)
	require.NoError(t, err)
	config, err := certs.Client()
	require.NoError(t, err)
	client := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	request, err := http.NewRequest("GET", "https://"+addr+"/v1/leases", nil)
	require.NoError(t, err)
	request.Header.Set("Authorization", "Bearer "+token)
	require.Eventually(t, func() bool {
		reply, err := client.Do(request)
		return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK
	}, time.Minute, 10*time.Millisecond)

	paddock, err := api.NewClient(api.Config{Addr: "https://" + addr, Token: token, HTTPClient: &client})
	require.NoError(t, err)
	emptyTar := make([]byte, 1024)
	layer, err := paddock.PutLayer(t.Context(), fmt.Sprintf("sha256:%x", sha256.Sum256(emptyTar)), bytes.NewReader(emptyTar))
	require.NoError(t, err)
	keyless, err := store.Open(t.Context(), filepath.Join(dir, "blobs"))
	require.NoError(t, err)
	_, err = keyless.Get(t.Context(), layer.Digest)
	require.ErrorIs(t, err, store.ErrKey)
	require.Eventually(t, func() bool {
		state, err := secrets.Auth().Token().Lookup(login.Auth.ClientToken)
		return err == nil && state.Data["last_renewal"] != nil
	}, time.Minute, 10*time.Millisecond)

	require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	require.NoError(t, cmd.Wait())
	require.NotContains(t, log.String(), token[4:])

	records, err := ledger.Open(ledger.Config{Address: consul.Addr})
	require.NoError(t, err)
	require.NoError(t, records.Store.Check(t.Context(), keyless, "blobs"))
	output, err := allocator(required + "--store other").CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(output), "other is not the cluster's store")
}
