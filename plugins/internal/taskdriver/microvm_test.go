package taskdriver_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/status"

	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
	"github.com/paddock-rl/paddock/plugins/internal/nomadpb"
)

const qemuKey = "driver.paddock.runtime.qemu"

func qemuBlock(t *testing.T, kernel string, allowEmulation bool) object {
	toolchaintest.Binaries(t, "paddock-init") // beside the plugin
	program := toolchaintest.QEMU(t)
	return object{"qemu": object{"root": program.Root, "binary": program.Binary, "kernel": kernel, "allow_emulation": allowEmulation}}
}

// fingerprints returns a function that reads fingerprints, all healthy, until one is final.
func fingerprints(t *testing.T, c *client) func(final func(*nomadpb.FingerprintReply) bool) *nomadpb.FingerprintReply {
	stream, err := c.Fingerprint(t.Context(), &nomadpb.Empty{})
	require.NoError(t, err)
	return func(final func(*nomadpb.FingerprintReply) bool) *nomadpb.FingerprintReply {
		for {
			reply, err := stream.Recv()
			require.NoError(t, err)
			require.Equal(t, nomadpb.Health_HEALTH_HEALTHY, reply.GetHealth(), reply.GetDescription())
			require.True(t, reply.GetAttributes()["driver.paddock.runtime.gvisor"].GetFlag())
			if final(reply) {
				return reply
			}
		}
	}
}

func checked(reply *nomadpb.FingerprintReply) bool {
	return !strings.Contains(reply.GetDescription(), "still being checked")
}

func TestMicroVMsAreOfferedOnceTheyWork(t *testing.T) {
	kernel := filepath.Join(t.TempDir(), "kernel")
	c := launch(t, qemuBlock(t, kernel, true))
	next := fingerprints(t, c)
	reply := next(checked)
	require.Contains(t, reply.GetDescription(), kernel)
	require.False(t, reply.GetAttributes()[qemuKey].GetFlag())
	require.Equal(t, "none", reply.GetAttributes()[qemuKey+".accelerator"].GetText())

	// The task gets no other runtime, and Nomad is told to try again.
	_, err := c.StartTask(t.Context(), &nomadpb.StartRequest{Task: &nomadpb.Task{
		Id: "a/t/1", MsgpackConfig: encode(t, object{"command": "true", "runtime": "qemu"}),
		Resources: &nomadpb.Resources{Allocated: &nomadpb.Resources_Allocated{Memory: &nomadpb.Resources_Memory{Mb: 256}}},
	}})
	require.ErrorContains(t, err, kernel)
	require.Len(t, status.Convert(err).Details(), 1)

	require.NoError(t, os.Symlink(toolchaintest.Kernel(t), kernel))
	reply = next(func(reply *nomadpb.FingerprintReply) bool { return reply.GetAttributes()[qemuKey].GetFlag() })
	require.Contains(t, []string{"kvm", "emulation"}, reply.GetAttributes()[qemuKey+".accelerator"].GetText())
}

func TestEmulationIsNoFallback(t *testing.T) {
	c := launch(t, qemuBlock(t, toolchaintest.Kernel(t), false))
	reply := fingerprints(t, c)(checked)
	if reply.GetAttributes()[qemuKey].GetFlag() { // this host has KVM
		require.Equal(t, "kvm", reply.GetAttributes()[qemuKey+".accelerator"].GetText())
		return
	}
	require.Equal(t, "none", reply.GetAttributes()[qemuKey+".accelerator"].GetText())
	require.Contains(t, reply.GetDescription(), "allow_emulation")
}
