package agent

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

// maxName is as much of a user's or a group's name as the agent reports.
const maxName = 256

func (*agent) account(req *request, spec string) error {
	who, err := lookUpUser(spec)
	if err != nil {
		return refuse(guest.KindNotFound, "%v", err)
	}
	req.PutJSON(wire.TypeValue, wiretypes.Account{Name: cutText(who.name, maxName), UID: who.uid, GID: who.gid, Home: cutText(who.home, unix.PathMax)})
	return nil
}

// memoryUsed leaves out the page cache, which sysinfo would count.
func (p *procDir) memoryUsed() (used int64, err error) {
	fd, err := unix.Openat(p.fd, "meminfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, &fs.PathError{Op: "open", Path: "/proc/meminfo", Err: err}
	}
	defer unix.Close(fd)
	text, err := io.ReadAll(plainFile(fd))
	for line := range strings.Lines(string(text)) {
		var name string
		var kiB int64
		_, _ = fmt.Sscan(line, &name, &kiB) // other lines do not matter
		switch name {
		case "MemTotal:":
			used += kiB << 10
		case "MemAvailable:":
			used -= kiB << 10
		}
	}
	return used, err
}

func (a *agent) usage(req *request, _ struct{}) error {
	memory, err := a.commands.proc.memoryUsed()
	if err != nil {
		return err
	}
	var disk unix.Statfs_t
	if err := unix.Statfs("/", &disk); err != nil {
		return os.NewSyscallError("statfs", err)
	}
	req.PutJSON(wire.TypeValue, guest.Footprint{Memory: memory, Disk: int64(disk.Blocks-disk.Bfree) * disk.Bsize})
	return nil
}
