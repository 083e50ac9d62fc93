package e2e_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/doctor"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

func TestDoctorRunsTheConformanceChecks(t *testing.T) {
	t.Parallel()
	toolchaintest.QEMU(t)
	toolchaintest.Kernel(t)
	_, err := toolchain.BaseRoot(t.Context())
	require.NoError(t, err)
	bin, dir := toolchaintest.Binaries(t, "paddock", "paddock-guest", "paddock-init", "paddock-sentry"), t.TempDir()
	run := func(bin string, args ...string) output {
		out := finish(t, exec.CommandContext(t.Context(), filepath.Join(bin, "paddock"), append([]string{"doctor", "--dir", dir}, args...)...))
		left, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.Empty(t, left)
		return out
	}

	out := run(bin, "--conformance", "--allow-emulation", "--only", "root/empty", "--json")
	require.Zero(t, out.Code, "%+v", out)
	var report doctor.Report
	require.NoError(t, json.Unmarshal([]byte(out.Stdout), &report))
	var names []string
	for _, check := range report.Checks {
		names = append(names, check.Name)
	}
	require.Equal(t, []string{"gvisor", "gvisor root/empty", "qemu", "qemu root/empty"}, names)

	if report.Checks[2].Status != doctor.OK { // this host has no KVM
		out = run(bin, "--conformance", "--runtime", "qemu", "--only", "root/empty")
		require.Equal(t, 1, out.Code)
		require.Regexp(t, "^missing +qemu .*\n.*--allow-emulation.*\n$", out.Stdout)
	}

	// An agent that is none fails the check, and leaves nothing either.
	broken := t.TempDir()
	install(t, broken, "paddock", "")
	install(t, broken, "paddock-sentry", "")
	require.NoError(t, os.Symlink("/bin/false", filepath.Join(broken, "paddock-guest")))
	out = run(broken, "--conformance", "--runtime", "gvisor", "--only", "root/empty")
	require.Equal(t, 1, out.Code, "%+v", out)
	require.Regexp(t, "\nfailed +gvisor root/empty\n.+", out.Stdout)

	for cause, args := range map[string][]string{
		"--dir needs --conformance": nil,
		`no runtime "docker"`:       {"--conformance", "--runtime", "docker"},
		"name a runtime":            {"--conformance", "--runtime", ""},
		`no check "root/"`:          {"--conformance", "--only", "root/"},
	} {
		out = run(bin, args...)
		require.Equal(t, 2, out.Code)
		require.Contains(t, out.Stderr, cause)
	}
}
