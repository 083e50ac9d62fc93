package machine_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/disk"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/kernel"
	"github.com/paddock-rl/paddock/internal/toolchain"
	"github.com/paddock-rl/paddock/internal/toolchain/toolchaintest"
)

// vm is an emulated machine with no more around it than init needs.
type vm struct {
	*control.Client
	ctx     context.Context
	ports   map[string]net.Conn
	agent   *guest.Client
	console string
	exited  chan struct{}
}

// boot returns before the guest's kernel has started.
func boot(t *testing.T, memoryMB int, layers []string) (*vm, control.Config) {
	qemu, programs, dir := toolchaintest.QEMU(t), toolchaintest.Binaries(t, "paddock-init", "paddock-guest"), t.TempDir()
	k, err := kernel.Open(toolchaintest.Kernel(t))
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	t.Cleanup(cancel)
	v := &vm{ctx: ctx, ports: map[string]net.Conn{}, console: filepath.Join(dir, "console"), exited: make(chan struct{})}

	initramfs, err := os.Create(filepath.Join(dir, "initramfs"))
	require.NoError(t, err)
	defer initramfs.Close()
	require.NoError(t, k.WriteInitramfs(initramfs, filepath.Join(programs, "paddock-init"), filepath.Join(programs, "paddock-guest")))
	cache, err := disk.OpenCache(filepath.Join(dir, "disks"))
	require.NoError(t, err)
	images, err := cache.Open(ctx, layers)
	require.NoError(t, err)
	defer images.Close()
	require.NoError(t, disk.Blank(ctx, filepath.Join(dir, "writable"), 256))

	cmd := exec.CommandContext(ctx, qemu.Program(toolchain.QEMUSystem), strings.Fields(`
		-M microvm,pit=off,pic=off,rtc=on -accel tcg -cpu max,la57=off,erms=off,fsrm=off,smap=off,mpx=off,pku=off
		-nodefaults -no-user-config -display none -nic none -no-reboot
		-serial file:console -initrd initramfs -global virtio-mmio.force-legacy=false -device virtio-serial-device,max_ports=3
		-drive if=none,id=w,file=writable,format=raw,cache=unsafe,discard=unmap -device virtio-blk-device,drive=w,serial=`+control.WritableDisk)...)
	add := func(args ...string) { cmd.Args = append(cmd.Args, args...) }
	pass := func(f *os.File) int {
		cmd.ExtraFiles = append(cmd.ExtraFiles, f)
		return 2 + len(cmd.ExtraFiles)
	}
	add("-m", fmt.Sprint(control.RAM(memoryMB)), "-kernel", k.Image)
	add("-append", control.CommandLine+" mitigations=off noreplace-smp norandmaps tsc=reliable no_timer_check tsc_early_khz="+hostKHz(t))
	for i, image := range images {
		add("-drive", fmt.Sprintf("if=none,id=l%d,file=/proc/self/fd/%d,format=raw,readonly=on", i, pass(image.File)))
		add("-device", fmt.Sprintf("virtio-blk-device,drive=l%d,serial=%s", i, control.LayerDisk(i)))
	}
	for _, name := range []string{control.PortAgent, control.PortControl} {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		require.NoError(t, err)
		ours, theirs := os.NewFile(uintptr(fds[0]), name), os.NewFile(uintptr(fds[1]), name)
		defer ours.Close()
		defer theirs.Close()
		v.ports[name], err = net.FileConn(ours)
		require.NoError(t, err)
		t.Cleanup(func() { v.ports[name].Close() })
		add("-chardev", fmt.Sprintf("socket,id=%s,fd=%d", name, pass(theirs)), "-device", "virtserialport,chardev="+name+",name="+name)
	}
	cmd.Dir, cmd.Stderr, cmd.SysProcAttr = dir, os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(t, cmd.Start())
	go func() {
		cmd.Wait()
		close(v.exited)
	}()
	t.Cleanup(func() {
		cancel()
		<-v.exited
		if console, _ := os.ReadFile(v.console); t.Failed() {
			t.Logf("the console:\n%s", console)
		}
	})
	v.Client = control.NewClient(v.ports[control.PortControl])
	return v, control.Config{MemoryMB: memoryMB, Processes: 32, LayerDisks: len(images)}
}

// hostKHz stands for the rate of the time stamp counter, which an emulated guest cannot measure.
func hostKHz(t *testing.T) string {
	info, err := os.ReadFile("/proc/cpuinfo")
	require.NoError(t, err)
	match := regexp.MustCompile(`cpu MHz\s*: (\d+)`).FindSubmatch(info)
	require.NotNil(t, match)
	return string(match[1]) + "000"
}

func (v *vm) start(t *testing.T, config control.Config) {
	require.NoError(t, v.Start(v.ctx, config))
	var err error
	v.agent, err = guest.Connect(v.ctx, v.ports[control.PortAgent])
	require.NoError(t, err)
	t.Cleanup(func() { v.agent.Close() })
}

func command(script string) guest.Command {
	return guest.Command{ID: rand.Text(), Script: script, Env: toolchain.BaseEnv, MaxOutput: 1 << 20}
}

func (v *vm) run(t *testing.T, c guest.Command) guest.Result {
	t.Helper()
	result, err := v.agent.Run(v.ctx, c)
	require.NoError(t, err)
	return result
}

// sh runs a script that must succeed, and returns its output.
func (v *vm) sh(t *testing.T, script string) string {
	t.Helper()
	result := v.run(t, command("set -e\n"+script))
	require.Zero(t, result.Exit, "%s\n%s%s", script, result.Stdout, result.Stderr)
	return strings.TrimSpace(string(result.Stdout))
}

// lastWords waits for the machine to stop.
func (v *vm) lastWords(t *testing.T) string {
	<-v.exited
	require.NoError(t, v.ctx.Err())
	console, err := os.ReadFile(v.console)
	require.NoError(t, err)
	line, ok := control.StopReason(console)
	require.True(t, ok)
	return line
}
