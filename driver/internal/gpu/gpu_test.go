package gpu_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/paddock-rl/paddock/driver/internal/gpu"
	"github.com/paddock-rl/paddock/internal/sandbox"
)

const first, second = "GPU-fef8089b-4820-abfc-e83e-94318197576e", "GPU-0b2d7f3a-1c55-4e0d-9a6b-7d1f0c3e8a21"

func byUUID(ids string) gpu.Grant {
	return gpu.Grant{Env: map[string]string{"NVIDIA_VISIBLE_DEVICES": ids}}
}

func byFile(files ...string) (g gpu.Grant) {
	for _, file := range files {
		g.Devices = append(g.Devices, gpu.Device{Source: file, Target: file, Permissions: "rwm"})
	}
	return g
}

func TestValidateNamesWhatCannotBeHandedOver(t *testing.T) {
	shared := byUUID(first)
	shared.Env["MPS_PIPE_DIRECTORY"] = "/tmp/nvidia-mps"
	for cause, grant := range map[string]gpu.Grant{
		`"all" in`:            byUUID("all"),
		`"0" in`:              byUUID("0"),
		`"GPU-fef8" in`:       byUUID("GPU-fef8"),
		`"" in`:               byUUID(first + ","),
		"MIG":                 byUUID("MIG-" + first[4:]),
		"MPS":                 shared,
		"named no NVIDIA GPU": {Env: map[string]string{"ROCR_VISIBLE_DEVICES": "0"}},
		"neither as a device": byFile("/dev/nvidiactl"),
		"/dev/kfd":            byFile("/dev/nvidia0", "/dev/kfd"),
		"/dev/nvidia01":       byFile("/dev/nvidia01"),
		"does not rename":     {Devices: []gpu.Device{{Source: "/dev/nvidia1", Target: "/dev/nvidia0"}}},
		"permissions":         {Devices: []gpu.Device{{Source: "/dev/nvidia1", Target: "/dev/nvidia1", Permissions: "r"}}},
	} {
		require.ErrorContains(t, grant.Validate(), cause)
	}
	require.NoError(t, gpu.Grant{}.Validate())
	require.NoError(t, byUUID(first+","+second).Validate())
}

func TestDeviceFilesDecideWhateverTheVariableSays(t *testing.T) {
	host := gpu.NewHost("/nonexistent", t.TempDir())
	rapid.Check(t, func(t *rapid.T) {
		minors := rapid.SliceOfNDistinct(rapid.IntRange(0, 253), 1, 8, rapid.ID).Draw(t, "minors")
		files := []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
		for _, minor := range slices.Concat(minors, minors) {
			files = append(files, fmt.Sprint("/dev/nvidia", minor))
		}
		grant := byFile(rapid.Permutation(files).Draw(t, "files")...)
		grant.Env = byUUID(rapid.SampledFrom([]string{"", "all", first}).Draw(t, "variable")).Env
		grant = gpu.Decode(grant.Encode())
		require.NoError(t, grant.Validate())
		handover, err := host.Resolve(t.Context(), grant)
		require.NoError(t, err)
		require.ElementsMatch(t, minors, handover.GPUs)
	})
}

func TestEnvironKeepsACommandsSearchPaths(t *testing.T) {
	variable := "NVIDIA_VISIBLE_DEVICES=" + first
	require.Equal(t, []string{"A=b"}, gpu.Grant{}.Environ([]string{"A=b"}, "/bin"))
	require.Equal(t, []string{variable, "PATH=/bin:/usr/local/nvidia/bin", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64"}, byUUID(first).Environ(nil, "/bin"))
	own := []string{"PATH=/usr/local/nvidia/bin:/x", "LD_LIBRARY_PATH=/a", "LD_LIBRARY_PATH=/b"}
	require.Equal(t, slices.Concat(own, []string{variable, "LD_LIBRARY_PATH=/b:/usr/local/nvidia/lib64"}), byUUID(first).Environ(own, "/bin"))
}

// standIn writes a program in the place of nvidia-container-cli.
func standIn(t *testing.T, script string) string {
	path := filepath.Join(t.TempDir(), "cli")
	require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\n"+script), 0o755))
	return path
}

// install makes the libraries of a driver among others, and returns a program that lists them with two GPUs.
func install(t *testing.T, version string) string {
	lib := t.TempDir()
	listed := []string{"/dev/nvidiactl", "/dev/nvidia4", "/dev/nvidia7"}
	for _, name := range []string{"libcuda.so." + version, "libnvidia-ml.so." + version, "nvidia-smi", "libGLX_nvidia.so." + version} {
		require.NoError(t, os.WriteFile(filepath.Join(lib, name), []byte(name), 0o700))
		listed = append(listed, filepath.Join(lib, name))
	}
	require.NoError(t, os.WriteFile(filepath.Join(lib, "libcudart.so.12"), nil, 0o644))
	for link, target := range map[string]string{"libcuda.so.1": "libcuda.so." + version, "libcuda.so": "libcuda.so.1", "libcudart.so": "libcudart.so.12"} {
		require.NoError(t, os.Symlink(target, filepath.Join(lib, link)))
	}
	return standIn(t, "echo '"+strings.Join(listed, "\n")+"'")
}

func TestUUIDsComeToDevicesAndACopyOfTheDriver(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "nvidia")
	for _, version := range []string{"550.1", "570.2"} {
		handover, err := gpu.NewHost(install(t, version), dir).Resolve(t.Context(), byUUID(first+","+second))
		require.NoError(t, err)
		copies, _ := filepath.Glob(filepath.Join(dir, "*"))
		require.Len(t, copies, 1, "the last driver's copy is gone")
		require.Equal(t, gpu.Handover{GPUs: []int{4, 7}, Mounts: []sandbox.Mount{{Source: copies[0], Target: "/usr/local/nvidia", ReadOnly: true}}}, handover)

		found := map[string]string{}
		files, _ := filepath.Glob(filepath.Join(copies[0], "*", "*"))
		for _, file := range files {
			text, err := os.ReadFile(file)
			require.NoError(t, err)
			found[strings.TrimPrefix(file, copies[0])] = string(text)
		}
		cuda, ml := "libcuda.so."+version, "libnvidia-ml.so."+version
		require.Equal(t, map[string]string{
			"/bin/nvidia-smi": "nvidia-smi", "/lib64/" + ml: ml, "/lib64/" + cuda: cuda, "/lib64/libcuda.so.1": cuda, "/lib64/libcuda.so": cuda,
		}, found)
	}
}

func TestResolveSaysWhatTheNodeLacks(t *testing.T) {
	for cause, cli := range map[string]string{
		"set nvidia_cli":          filepath.Join(t.TempDir(), "absent"),
		"unknown device":          standIn(t, "echo unknown device >&2; exit 1"),
		"listed 0 GPUs for the 1": standIn(t, "echo /dev/nvidiactl"),
		"listed 2 GPUs for the 1": install(t, "550.1"),
		"no libcuda.so":           standIn(t, "echo /dev/nvidia0"),
	} {
		_, err := gpu.NewHost(cli, t.TempDir()).Resolve(t.Context(), byUUID(first))
		require.ErrorContains(t, err, cause)
	}
	grant := byFile("/dev/nvidia0")
	grant.Mounts = []sandbox.Mount{{Source: standIn(t, ""), Target: "/usr/bin/nvidia-smi"}}
	_, err := gpu.NewHost("", t.TempDir()).Resolve(t.Context(), grant)
	require.ErrorContains(t, err, "not a directory")
}
