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
)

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

func unfreeze() error { return writeSetting(sandboxCgroup+"/cgroup.freeze", "0") }
