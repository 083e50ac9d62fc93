package machine

import (
	"errors"
	"fmt"
	"os"
	"strconv"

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
