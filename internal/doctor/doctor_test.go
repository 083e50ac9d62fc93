package doctor_test

import (
	"os"
	"path/filepath"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/doctor"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

const (
	mountinfo = "proc/self/mountinfo"
	unified   = "30 1 0:26 / /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw\n"
	legacy    = `31 1 0:27 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
32 1 0:28 / /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids
33 1 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
`
	legacyMemory = "34 1 0:30 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)

type files = map[string]string

// host is a sound host with an empty cache, but for changed files. An empty one is removed.
func host(t *testing.T, changed files) doctor.Host {
	t.Helper()
	t.Setenv("PATH", t.TempDir())
	tree := fstest.MapFS{}
	for _, layer := range []files{{
		"proc/self/status":                  "Name:\tpaddock\nCapEff:\t000001ffffffffff\n",
		"proc/self/limits":                  "Limit  Soft Limit  Hard Limit  Units\nMax open files  1024  524288  files\n",
		mountinfo:                           unified,
		"proc/filesystems":                  "nodev\tproc\n\text4\nnodev\toverlay\n",
		"proc/sys/kernel/osrelease":         "6.1.0-18-amd64\n",
		"proc/sys/kernel/pid_max":           "4194304\n",
		"proc/sys/kernel/threads-max":       "510000\n",
		"proc/sys/user/max_user_namespaces": "63000\n",
		"proc/sys/fs/file-max":              "9223372036854775807\n",
		"sys/fs/cgroup/cgroup.controllers":  "cpuset cpu io memory pids\n",
	}, changed} {
		for name, text := range layer {
			tree[name] = &fstest.MapFile{Data: []byte(text)}
			if text == "" {
				delete(tree, name)
			}
		}
	}
	return doctor.Host{Platform: "linux/arm64", Files: tree, FreeBytes: free(100 << 30), Cache: toolchain.Cache{Dir: t.TempDir()}}
}

func free(n uint64) func(string) (uint64, error) {
	return func(string) (uint64, error) { return n, nil }
}

func requireCheck(t *testing.T, h doctor.Host, name string, status doctor.Status, says string) {
	t.Helper()
	for _, check := range h.Examine(t.Context()).Checks {
		require.Equal(t, check.Status == doctor.OK, check.Cure == "", "a cure goes with every fault: %+v", check)
		if check.Name == name {
			require.Equal(t, status, check.Status, "%+v", check)
			require.Contains(t, check.Detail+"\n"+check.Cure, says)
			return
		}
	}
	t.Fatalf("no check is named %q", name)
}

func TestKernelChecks(t *testing.T) {
	for _, c := range []struct {
		changed files
		check   string
		status  doctor.Status
		says    string
	}{
		{nil, "root", doctor.OK, "root"},
		{files{"proc/self/status": "CapEff:\t00000000a80425fb\n"}, "root", doctor.Missing, "privileged"},
		{nil, "kernel", doctor.OK, "6.1.0"},
		{files{"proc/sys/kernel/osrelease": "5.10.0"}, "kernel", doctor.OK, "5.10"},
		{files{"proc/sys/kernel/osrelease": "4.19.0"}, "kernel", doctor.Missing, "upgrade"},
		{nil, "namespaces", doctor.OK, "63000"},
		{files{"proc/sys/user/max_user_namespaces": "0"}, "namespaces", doctor.Missing, "sysctl"},
		{nil, "overlayfs", doctor.OK, "kernel"},
		{files{"proc/filesystems": "ext4"}, "overlayfs", doctor.Missing, "modprobe"},
		{files{"proc/filesystems": "ext4", "lib/modules/6.1.0-18-amd64/kernel/fs/overlayfs/overlay.ko": "x"}, "overlayfs", doctor.OK, "module"},
		{nil, "cgroups", doctor.OK, "v2"},
		{files{"sys/fs/cgroup/cgroup.controllers": "cpuset pids"}, "cgroups", doctor.Missing, "v2 without cpu, memory"},
		{files{mountinfo: "30 1 0:26 / /sys/fs/cgroup ro - cgroup2 cgroup2 rw"}, "cgroups", doctor.Missing, "read-only"},
		{files{mountinfo: legacy + legacyMemory}, "cgroups", doctor.OK, "v1"},
		{files{mountinfo: legacy}, "cgroups", doctor.Missing, "v1 without memory"},
		{files{mountinfo: "1 0 8:1 / / rw - ext4 /dev/sda1 rw"}, "cgroups", doctor.Missing, "not mounted"},
		{nil, "kvm", doctor.Warning, "neither vmx nor svm"},
		{files{"proc/cpuinfo": "flags\t: fpu svm_lock\n", "dev/kvm": "x"}, "kvm", doctor.Warning, "no security boundary"},
		{files{"proc/cpuinfo": "flags\t: fpu vmx\n"}, "kvm", doctor.Warning, "modprobe"},
		{files{"proc/cpuinfo": "flags\t: fpu svm\n", "dev/kvm": "x"}, "kvm", doctor.OK, "--conformance"},
		{nil, "threads", doctor.OK, "25500 idle"},
		{files{"proc/sys/kernel/pid_max": "16384"}, "threads", doctor.Warning, "pid_max of 16384 allows about 819"},
		{files{"proc/sys/kernel/threads-max": "5100"}, "threads", doctor.Warning, "sysctl -w kernel.threads-max"},
		{nil, "open files", doctor.OK, "524288"},
		{files{"proc/self/limits": "Max open files unlimited unlimited files"}, "open files", doctor.OK, "unlimited"},
		{files{"proc/self/limits": "Max open files 1024 4096 files"}, "open files", doctor.Warning, "ulimit"},
		{files{"proc/sys/fs/file-max": "8000"}, "open files", doctor.Warning, "about 100"},
	} {
		t.Run(c.check+" "+c.says, func(t *testing.T) { requireCheck(t, host(t, c.changed), c.check, c.status, c.says) })
	}
}

func TestAbsentOrGarbledFilesAreReported(t *testing.T) {
	for file, check := range (files{
		"proc/self/status": "root", "proc/sys/kernel/osrelease": "kernel", mountinfo: "cgroups",
		"proc/sys/kernel/pid_max": "threads", "proc/self/limits": "open files",
	}) {
		for _, text := range []string{"", "\n", "CapEff:", "CapEff: x\nMax open files", "\xff -1"} {
			requireCheck(t, host(t, files{file: text}), check, doctor.Missing, "")
		}
	}
}

func TestPlatformUserAndDisk(t *testing.T) {
	h := host(t, nil)
	requireCheck(t, h, "platform", doctor.OK, "arm64")
	requireCheck(t, h, "disk", doctor.OK, "100.0 GiB")
	h.Platform, h.UID, h.FreeBytes = "linux/riscv64", 1000, free(5<<30)
	requireCheck(t, h, "platform", doctor.Missing, "amd64 or arm64")
	requireCheck(t, h, "root", doctor.Missing, "uid 1000")
	requireCheck(t, h, "disk", doctor.Warning, "5.0 GiB")
	h.FreeBytes = free(1 << 20)
	requireCheck(t, h, "disk", doctor.Missing, "PADDOCK_CACHE")
}

func TestPrograms(t *testing.T) {
	for _, c := range []struct {
		name, script string
		status       doctor.Status
		says         string
	}{
		{"nomad", "echo Nomad v2.0.5+ent", doctor.OK, "2.0.5 at /"},
		{"nomad", "echo Nomad v1.9.0", doctor.Warning, "oldest tested is 1.11"},
		{"consul", "exit 3", doctor.Missing, "does not run"},
		{"vault", "echo hello", doctor.Missing, "does not say"},
		{"runsc", "echo runsc version release-20990101.0", doctor.OK, "20990101"},
		{"runsc", "echo runsc version VERSION_MISSING", doctor.OK, "from source"},
		{"runsc", "echo runsc version 0.0~20221219.0", doctor.Warning, "older"},
		{"runsc", "echo runc version 1.1", doctor.Missing, "not runsc"},
		{"qemu", "echo QEMU emulator version 10.0.2 '(Debian)'", doctor.OK, "10.0.2 at /"},
		{"qemu", "echo QEMU emulator version 6.2.0", doctor.Warning, "oldest tested is 7.2"},
		{"qemu", "echo qemu-img version 7.2.0", doctor.Warning, "is not QEMU"},
		{"qemu", "exit 1", doctor.Warning, "does not run"},
	} {
		t.Run(c.script, func(t *testing.T) {
			h := host(t, nil)
			path := filepath.Join(os.Getenv("PATH"), c.name)
			require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\n"+c.script), 0o755))
			h.Cache.Runsc, h.Cache.HostQEMU = "runsc", "qemu"
			requireCheck(t, h, c.name, c.status, c.says)
		})
	}
}

func TestNothingIsInstalled(t *testing.T) {
	h := host(t, nil)
	h.Cache.Dir, h.FreeBytes = filepath.Join(h.Cache.Dir, "not", "yet"), doctor.Local().FreeBytes
	require.False(t, h.Examine(t.Context()).OK)
	for _, name := range append([]string{"base root"}, toolchain.Programs...) {
		requireCheck(t, h, name, doctor.Missing, "paddock setup")
	}
	for _, name := range []string{"qemu", "guest kernel"} {
		requireCheck(t, h, name, doctor.Warning, "paddock setup")
	}
	require.NoDirExists(t, filepath.Dir(h.Cache.Dir))
}

func TestThisHostPassesAfterSetup(t *testing.T) {
	h := doctor.Local()
	for _, name := range toolchain.Programs {
		_, err := h.Cache.Get(t.Context(), name)
		require.NoError(t, err)
	}
	_, err := h.Cache.BaseRoot(t.Context())
	require.NoError(t, err)
	report := h.Examine(t.Context())
	require.True(t, report.OK, "%+v", report.Checks)
}
