package e2e_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver"
	"github.com/paddock-rl/paddock/internal/devcluster"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

const (
	cpuNode, gpuNode = "node-1", "node-2"
	uuidStem         = "GPU-00000000-0000-0000-0000-00000000000"
	// usableGPUs prints the number of each of the node's GPUs that opens through nvproxy, with or without a file in /dev.
	usableGPUs = `for n in 0 1 2; do rm -f /dev/probe; mknod /dev/probe c 195 $n; (: <>/dev/probe) 2>/dev/null && printf $n; done; rm /dev/probe`
)

// gpuCluster has a CPU node, and a GPU node with the devices of gpuplugin.
type gpuCluster struct {
	*cluster
	// host has the stand-ins of testdata/gpu, and the files of a driver.
	host string
}

func startGPUCluster(t *testing.T) gpuCluster {
	sentry := toolchaintest.Binary(t, "paddock-sentry")
	host := t.TempDir()
	quoted := func(path string) string { return "'" + strings.ReplaceAll(path, "'", `'\''`) + "'" }
	files := map[string]string{"nvidia-smi": "#!/bin/sh\necho smi\n", "libcuda.so.550.1": "cuda\n"}
	for _, name := range []string{"sentry", "nvidia-container-cli"} {
		text, err := os.ReadFile(filepath.Join("testdata", "gpu", name))
		require.NoError(t, err)
		files[name] = strings.NewReplacer("REAL_SENTRY", quoted(sentry), "HOST_DIR", quoted(host)).Replace(string(text))
	}
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(host, name), []byte(text), 0o755))
	}
	require.NoError(t, os.Symlink("libcuda.so.550.1", filepath.Join(host, "libcuda.so.1")))
	return gpuCluster{host: host, cluster: private(t, devcluster.Config{
		Slots: -1, Nodes: 2, Classes: []string{api.ClassCPU, api.ClassGPU}, Sizes: []devcluster.Size{{}, {CPUMHz: 10_000}},
		Plugins: []devcluster.Plugin{{
			Path: filepath.Join(toolchaintest.Binaries(t, "gpuplugin"), "gpuplugin"), Config: fmt.Sprintf("tools = %q", host), Nodes: []int{1},
		}},
		Driver: func(config *driver.Config) {
			config.Sentry, config.NvidiaCLI = filepath.Join(host, "sentry"), filepath.Join(host, "nvidia-container-cli")
		},
	})}
}

// nodesOf lists the node of each allocation that a job should be running.
func (c *cluster) nodesOf(t *testing.T, job string) (nodes []string) {
	t.Helper()
	allocs, _, err := c.nomadAPI(t).Jobs().Allocations(job, false, nil)
	require.NoError(t, err)
	for _, alloc := range allocs {
		if alloc.DesiredStatus == nomad.AllocDesiredStatusRun {
			nodes = append(nodes, alloc.NodeName)
		}
	}
	return nodes
}

func deviceBlock(name string) string { return fmt.Sprintf("resources {\ndevice %q {}\n}\n", name) }

func TestGPUs(t *testing.T) {
	t.Parallel()
	c := startGPUCluster(t)
	for _, part := range []struct {
		name string
		run  func(*testing.T, gpuCluster)
	}{
		{"slots", testGPUSlots},
		{"task", testGPUTask},
		{"volume", testGPUTaskWithVolume},
		{"refusals", testGPURefusals},
		{"classes", testNodeClasses},
		{"preemption", testPreemption},
	} {
		t.Run(part.name, func(t *testing.T) { part.run(t, c) })
	}
	clashes, err := os.ReadFile(filepath.Join(c.host, "clashes"))
	require.NoError(t, err)
	require.Empty(t, string(clashes), "a GPU has one sandbox at a time")
}

func testGPUSlots(t *testing.T, c gpuCluster) {
	ctx := t.Context()
	c.runJobFile(t, "pool-gpu.nomad.hcl", "gpu", "-detach", "-var", "slots=3")
	c.awaitIdle(t, "gpu", 2)
	require.Equal(t, []string{gpuNode, gpuNode}, c.nodesOf(t, "gpu"), "there are two GPUs for three slots")
	require.Equal(t, 1, c.pool(t, "gpu").GPUs)

	refusal(t, second(c.API.CreateLease(ctx, api.LeaseRequest{Pool: "gpu", Checkpoint: true})), api.CodeUnsatisfiable)
	refusal(t, second(c.API.CreateLease(ctx, api.LeaseRequest{Pool: "gpu", OnExpiry: api.OnExpiryPause})), api.CodeUnsatisfiable)

	a := c.lease(t, api.LeaseRequest{Pool: "gpu"})
	own := a.sh(t, usableGPUs)
	other, ok := map[string]string{"0": "1", "1": "0"}[own]
	require.True(t, ok, "the lease can open the GPUs %q", own)
	b := c.lease(t, api.LeaseRequest{Needs: &api.PoolNeeds{GPUs: 1}, Env: map[string]string{"NVIDIA_VISIBLE_DEVICES": uuidStem + own}})
	has := func(s sandbox, gpu string) {
		t.Helper()
		require.Equal(t, gpu, s.sh(t, usableGPUs))
		require.ElementsMatch(t, []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia" + gpu}, strings.Fields(s.sh(t, "echo /dev/nvidia*")))
		require.Equal(t, uuidStem+gpu+"\n", s.sh(t, ": <>/dev/nvidiactl && : <>/dev/nvidia-uvm && printenv NVIDIA_VISIBLE_DEVICES"))
	}
	has(a, own)
	has(b, other)
	require.Equal(t, "smi\nsmi\ncuda\n", a.sh(t, `nvidia-smi && bash -lc nvidia-smi && cat "$LD_LIBRARY_PATH/libcuda.so.1"`))
	require.Contains(t, a.exec(t, script("touch /usr/local/nvidia/lib64/libcuda.so.1")).Stderr, "Read-only")

	// A checkpoint would crash a sentry whose guest has a GPU open.
	a.sh(t, "echo kept >/mark; sleep 1000 <>/dev/nvidiactl >/dev/null 2>&1 &")
	for _, err := range []error{
		second(c.API.CreateSnapshot(ctx, a.ID, api.SnapshotRequest{})),
		second(c.API.Fork(ctx, a.ID, api.ForkRequest{Count: 1})),
		second(c.API.Pause(ctx, a.ID, api.PauseRequest{})),
		second(c.API.Grade(ctx, a.ID, answerTask)),
		second(c.API.Reset(ctx, a.ID, api.ResetRequest{Snapshot: "any"})),
	} {
		require.Contains(t, refusal(t, err, api.CodeUnsatisfiable).Message, "GPU")
	}
	require.Equal(t, "kept\n", a.sh(t, "cat /mark"))
	a.requireGrade(t, "ok 1", inPlace(api.GradeRequest{Verify: "grep kept /mark && nvidia-smi && : <>/dev/nvidia" + own}))
	a.reset(t)
	a.sh(t, "test ! -e /mark")
	has(a, own)

	// A new driver knows whose the GPUs are. A reset that can make no sandbox leaves a lease that says so.
	plugin, err := c.Nodes[1].PluginPID()
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(plugin, syscall.SIGKILL))
	eventually(t, func(t *assert.CollectT) {
		next, err := c.Nodes[1].PluginPID()
		require.NoError(t, err)
		require.NotEqual(t, plugin, next)
		require.NoError(t, second(c.API.Exec(ctx, b.ID, script("true"))))
	})
	has(b, other)
	broken := filepath.Join(c.host, "broken")
	require.NoError(t, os.WriteFile(broken, nil, 0o600))
	eventually(t, func(t *assert.CollectT) {
		hurried, cancel := context.WithTimeout(ctx, time.Second) // the client would go on trying
		defer cancel()
		require.Error(t, second(c.API.Reset(hurried, b.ID, api.ResetRequest{})))
		require.Equal(t, api.FaultPlatform, b.view(t).Fault)
	})
	require.NoError(t, os.Remove(broken))
	b.reset(t)
	has(b, other)

	// The slot that is free again gives its own GPU to its spare.
	require.NoError(t, c.API.Release(ctx, a.ID))
	has(c.lease(t, api.LeaseRequest{Pool: "gpu"}), own)

	c.must(t, "nomad", "job", "stop", "-detach", "gpu")
	eventually(t, func(t *assert.CollectT) { require.Equal(t, api.ReasonDrained, b.view(t).Reason) })
}

func second[T any](_ T, err error) error { return err }

func testGPUTask(t *testing.T, c gpuCluster) {
	report := usableGPUs + `; echo " $ACME_DEVICES $(/opt/acme/nvidia-smi)"; touch /opt/acme/new 2>&1 | grep -o Read-only`
	a := c.runTask(t, "batch", bashConfig(report)+deviceBlock("acme/gpu/two")+`
		env { NVIDIA_VISIBLE_DEVICES = "all" }
		template {
		  data        = "ACME_DEVICES=/dev/nvidia0"
		  destination = "local/env"
		  env         = true
		}`)
	require.Zero(t, a.exit(t).ExitCode, a.stdout(t))
	require.Equal(t, "2 /dev/nvidia2 smi\nRead-only\n", a.stdout(t))
}

func testGPUTaskWithVolume(t *testing.T, c gpuCluster) {
	volume := filepath.Join(t.TempDir(), "volume.hcl")
	require.NoError(t, os.WriteFile(volume, []byte("type = \"host\"\nname = \"results\"\nplugin_id = \"mkdir\"\n"+onGPUNode), 0o600))
	c.must(t, "nomad", "volume", "create", volume)
	c.runJob(t, "trainer", `job "trainer" {
	  type = "batch"
	  group "group" {
	    volume "results" {
	      type   = "host"
	      source = "results"
	    }
	    task "task" {
	      driver = "paddock"
	      volume_mount {
	        volume      = "results"
	        destination = "/results"
	      }
	      `+bashConfig("nvidia-smi >/results/out; echo $?")+deviceBlock("nvidia/gpu")+`
	    }
	  }
	}`)
	a := c.allocationOf(t, "trainer")
	a.awaitOutput(t, "\n")
	require.Equal(t, "0\n", a.stdout(t), "the job's own volume stays writable")
}

const onGPUNode = "constraint {\nattribute = \"${node.class}\"\nvalue = \"gpu\"\n}\n"

func testGPURefusals(t *testing.T, c gpuCluster) {
	for name, test := range map[string]struct{ body, cause string }{
		"absent":  {bashConfig("true") + deviceBlock("acme/gpu/three"), "the node has no device /dev/nvidia3"},
		"microvm": {"config {\nruntime = \"qemu\"\npool = \"vm\"\n}\n" + deviceBlock("acme/gpu/two"), "cannot give a sandbox a device"},
		"stray":   {`config { pool = "stray" }` + "\n" + onGPUNode, "spare_cores"},
	} {
		t.Run(name, func(t *testing.T) {
			a := c.runTask(t, "batch", test.body)
			require.True(t, a.await(t, "dead").Failed)
			require.Contains(t, a.history(t), test.cause)
		})
	}
	t.Run("ungranted", func(t *testing.T) {
		a := c.runTask(t, "batch", bashConfig(usableGPUs+"; echo /dev/nvidia*")+onGPUNode+`env { NVIDIA_VISIBLE_DEVICES = "`+uuidStem+`0" }`)
		require.Zero(t, a.exit(t).ExitCode)
		require.Equal(t, "/dev/nvidia*\n", a.stdout(t))
	})
}

// testNodeClasses asks the scheduler about every job file, without running it.
func testNodeClasses(t *testing.T, c gpuCluster) {
	c.must(t, "nomad", "job", "validate", "../jobs/inference.nomad.hcl")
	client := c.nomadAPI(t)
	for _, file := range []string{"jobs/pool", "jobs/pool-egress", "jobs/pool-microvm", "jobs/batch", "examples/harbor/pool"} {
		text, err := os.ReadFile(filepath.Join("..", file+".nomad.hcl"))
		require.NoError(t, err)
		job, err := client.Jobs().ParseHCL(string(text), true)
		require.NoError(t, err, file)
		plan, _, err := client.Jobs().Plan(job.Constrain(nomad.NewConstraint("${node.unique.name}", "=", gpuNode)), false, nil)
		require.NoError(t, err, file)
		require.Len(t, plan.FailedTGAllocs, 1, file)
		for _, why := range plan.FailedTGAllocs {
			require.Contains(t, why.ConstraintFiltered, "${node.class} != gpu", file)
		}
	}
}

func testPreemption(t *testing.T, c gpuCluster) {
	c.runJobFile(t, "pool-spare-cores.nomad.hcl", "spare", "-detach", "-var", "slots=1")
	c.awaitIdle(t, "spare", 1)
	s := c.lease(t, api.LeaseRequest{Pool: "spare"})
	require.Equal(t, gpuNode, s.Node)
	pid := s.sh(t, "sleep 1000 >/dev/null 2>&1 & echo $!")

	c.runJob(t, "urgent", `job "urgent" {
	  priority = 80
	  group "group" {
	    task "task" {
	      driver = "paddock"
	      resources { cpu = 9000 }
	      `+bashConfig("echo serving; exec sleep 1000")+onGPUNode+`
	    }
	  }
	}`)
	c.allocationOf(t, "urgent").awaitOutput(t, "serving")
	eventually(t, func(collect *assert.CollectT) { require.Equal(collect, []string{cpuNode}, c.nodesOf(t, "spare")) })
	require.Equal(t, pid, s.sh(t, "pgrep sleep"), "the lease goes on with its processes")
	require.Equal(t, cpuNode, s.view(t).Node)
}
