package main_test

import (
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestCommandsTrustAPrivateCA(t *testing.T) {
	binary, dir := filepath.Join(toolchaintest.Binaries(t, "paddock"), "paddock"), t.TempDir()
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write([]byte(`{"name":"acme","quota":{}}`))
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	require.NoError(t, os.WriteFile(filepath.Join(dir, "ca.pem"), ca, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "empty.pem"), nil, 0o600))
	for file, mentions := range map[string]string{
		"ca.pem": "acme", "": "set PADDOCK_CA_FILE", "missing.pem": "no such file", "empty.pem": "holds no certificate",
	} {
		cmd := exec.CommandContext(t.Context(), binary, "tenant", "inspect")
		cmd.Dir, cmd.Env = dir, []string{"PADDOCK_ADDR=" + server.URL, "PADDOCK_CA_FILE=" + file}
		output, err := cmd.CombinedOutput()
		require.Contains(t, string(output), mentions)
		require.Equal(t, file == "ca.pem", err == nil)
	}
}
