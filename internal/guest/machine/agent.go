package machine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/internal/steer"
	"github.com/paddock-rl/paddock/internal/guest/machine/control"
)

const (
	// enterName is the name under which init runs itself again, in the sandbox's namespaces.
	enterName = "paddock-enter"
	// These follow stdin, stdout and stderr in that process.
	commandsFD = 3
	failureFD  = 4

	openFiles = 1 << 16
)

// capabilities are those that the agent has under gVisor: Docker's, and four that it keeps from commands.
const capabilities = 1<<unix.CAP_AUDIT_WRITE | 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER |
	1<<unix.CAP_FSETID | 1<<unix.CAP_KILL | 1<<unix.CAP_MKNOD | 1<<unix.CAP_NET_BIND_SERVICE | 1<<unix.CAP_NET_RAW |
	1<<unix.CAP_SETFCAP | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETPCAP | 1<<unix.CAP_SETUID | 1<<unix.CAP_SYS_CHROOT |
	1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_SYS_RESOURCE | 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_WAKE_ALARM

// startAgent returns once the agent's program is running. When that ends, so does the machine.
func startAgent(config control.Config) error {
	port, err := openPort(control.PortAgent)
	if err != nil {
		return err
	}
	defer func() { _ = port.Close() }()
	own, err := os.Open(agentCgroup)
	if err != nil {
		return err
	}
	defer func() { _ = own.Close() }()
	commands, err := os.Open(commandsCgroup)
	if err != nil {
		return err
	}
	defer func() { _ = commands.Close() }()
	failures, failureEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = failures.Close() }()

	argv := []string{enterName, "--processes", strconv.Itoa(config.Processes), "--cgroup-fd", strconv.Itoa(commandsFD)}
	files := []uintptr{port.Fd(), port.Fd(), uintptr(unix.Stderr), commandsFD: commands.Fd(), failureFD: failureEnd.Fd()}
	pass := func(flag string, fd int) {
		argv = append(argv, flag, strconv.Itoa(len(files)))
		files = append(files, uintptr(fd))
	}
	if log, err := unix.Open("/dev/kmsg", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil { // A kernel may have none.
		defer func() { _ = unix.Close(log) }()
		_, _ = unix.Seek(log, 0, io.SeekEnd) // Otherwise the agent reads past the boot's lines.
		pass("--kernel-log-fd", log)
	}
	if table, err := steer.Install(); err == nil {
		pass("--steer-fd", int(table))
	} else {
		fmt.Fprintln(os.Stderr, "paddock-init: the guest's servers cannot share a port with egress:", err)
	}
	pid, err := syscall.ForkExec(control.InitPath, argv, &syscall.ProcAttr{
		Files: files,
		Sys: &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS, Setsid: true, UseCgroupFD: true, CgroupFD: int(own.Fd()),
		},
	})
	_ = failureEnd.Close()
	if err != nil {
		return fmt.Errorf("start the agent (the guest's kernel must be 5.19 or later, with PID namespaces): %w", err)
	}
	if failure, err := io.ReadAll(failures); err != nil {
		return err
	} else if len(failure) > 0 {
		return fmt.Errorf("start the agent: %s", failure)
	}
	go func() { stop(awaitAgent(pid)) }()
	return nil
}

func awaitAgent(pid int) error {
	var status unix.WaitStatus
	for {
		switch _, err := unix.Wait4(pid, &status, 0, nil); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return fmt.Errorf("wait for the agent: %w", err)
		case status.Signaled():
			return fmt.Errorf("the agent was killed by %s", unix.SignalName(status.Signal()))
		default:
			return fmt.Errorf("the agent exited with status %d", status.ExitStatus())
		}
	}
}

// enter becomes the agent. It is a process of its own because only one inside a PID namespace can mount
// that namespace's /proc.
func enter(args []string) error {
	unix.CloseOnExec(failureFD)
	err := becomeAgent(args)
	_, _ = unix.Write(failureFD, []byte(err.Error()))
	return err
}

func becomeAgent(args []string) error {
	// Capabilities belong to a thread, and exec keeps those of the one that calls it.
	runtime.LockOSThread()
	// The agent's program stays in the initramfs, where no command can change it and no disk is needed.
	initramfs, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open the initramfs: %w", err)
	}
	if err := mount("proc", rootDir+"/proc", "proc", unix.MS_NOSUID|unix.MS_NOEXEC|unix.MS_NODEV, ""); err != nil {
		return err
	}
	// An initramfs allows no pivot_root.
	if err := os.Chdir(rootDir); err != nil {
		return err
	}
	if err := errors.Join(unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot(".")); err != nil {
		return fmt.Errorf("change the root: %w", err)
	}
	if err := syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: openFiles, Max: openFiles}); err != nil {
		return fmt.Errorf("allow %d open files: %w", openFiles, err)
	}
	for capability := range 64 {
		if capabilities&(uint64(1)<<capability) != 0 {
			continue
		}
		// EINVAL is for one that the kernel does not know.
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0); err != nil && !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("drop the capability %d: %w", capability, err)
		}
	}
	path := "/proc/self/fd/" + strconv.Itoa(initramfs) + control.AgentPath
	return fmt.Errorf("run %s: %w", control.AgentPath, syscall.Exec(path, append([]string{"paddock-guest"}, args...), []string{"HOME=/root"}))
}
