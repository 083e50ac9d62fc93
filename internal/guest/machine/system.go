package machine

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest/machine/control"
	"github.com/paddock-rl/paddock/internal/guest/rootfs"
)

// setUpSystem changes the kernel's settings to what programs find in a container.
func setUpSystem(config control.Config) error {
	if err := unix.Sethostname([]byte(rootfs.Hostname)); err != nil {
		return fmt.Errorf("set the host name: %w", err)
	}
	if err := raiseLoopback(); err != nil {
		return fmt.Errorf("bring up lo: %w", err)
	}
	// The kernel derives several limits from its memory, and a small machine's are too low.
	for name, value := range map[string]string{
		"kernel/threads-max":                  strconv.Itoa(config.Processes + 4096),
		"kernel/pid_max":                      strconv.Itoa(min(max(4*config.Processes, 32768), 4<<20)),
		"fs/file-max":                         strconv.Itoa(4 * openFiles),
		"fs/inotify/max_user_watches":         "65536",
		"net/ipv4/ip_unprivileged_port_start": "0",
		"net/ipv4/ping_group_range":           "0 2147483647",
		// A reservation larger than the machine must not fail: the limit is on what is used.
		"vm/overcommit_memory": "1",
		// Listing every process would delay each kill for memory.
		"vm/oom_dump_tasks": "0",
	} {
		if err := writeSetting("/proc/sys/"+name, value); err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return nil
}

// writeSetting writes to a file of the kernel's. It takes few steps, as a restore waits for it.
func writeSetting(path, value string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(value))
		_ = unix.Close(fd)
	}
	if err != nil {
		return fmt.Errorf("write %q to %s: %w", value, path, err)
	}
	return nil
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}

// The sandbox's cgroup is frozen as one. The limits are on the commands alone, so that a command that
// takes all the memory or all the processes leaves the agent able to report it.
const (
	cgroupRoot     = "/sys/fs/cgroup"
	sandboxCgroup  = cgroupRoot + "/sandbox"
	agentCgroup    = sandboxCgroup + "/agent"
	commandsCgroup = sandboxCgroup + "/commands"

	freezeLimit = time.Second
)

func makeCgroups(config control.Config) error {
	for _, dir := range []string{sandboxCgroup, agentCgroup, commandsCgroup} {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
	}
	for _, dir := range []string{cgroupRoot, sandboxCgroup} {
		if err := writeSetting(dir+"/cgroup.subtree_control", "+memory +pids"); err != nil {
			return fmt.Errorf("the guest's kernel needs the memory and pids controllers: %w", err)
		}
		// With this, init and the agent get as much CPU as all the commands together, however many are busy.
		_ = writeSetting(dir+"/cgroup.subtree_control", "+cpu") // A kernel may lack it.
	}
	return errors.Join(
		writeSetting(commandsCgroup+"/memory.max", strconv.Itoa(config.MemoryMB<<20)),
		writeSetting(commandsCgroup+"/pids.max", strconv.Itoa(config.Processes)))
}

// freeze waits a while for processes to come to rest. One that is still busy in the kernel after that is
// as good as frozen: it stops before it runs any code of its own again.
func freeze() error {
	events, err := unix.Open(sandboxCgroup+"/cgroup.events", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open cgroup.events: %w", err)
	}
	defer func() { _ = unix.Close(events) }()
	if err := writeSetting(sandboxCgroup+"/cgroup.freeze", "1"); err != nil {
		return err
	}
	var buf [256]byte
	for deadline := time.Now().Add(freezeLimit); time.Now().Before(deadline); {
		n, err := unix.Pread(events, buf[:], 0)
		if err != nil {
			return fmt.Errorf("read cgroup.events: %w", err)
		}
		if bytes.Contains(buf[:n], []byte("frozen 1")) {
			break
		}
		// The kernel may put its notice off for 10 ms, so look again sooner than that.
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(events), Events: unix.POLLPRI}}, 1)
	}
	return nil
}
