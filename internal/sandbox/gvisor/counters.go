package gvisor

import (
	"encoding/binary"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/internal/sandbox/procstat"
)

// counters returns the faults of the host that have reached the guest. For a sentry that does not count them,
// it returns the little that can be seen from outside.
func (b *gvisorSandbox) counters() (counters protocol.Counters) {
	var data [8]byte
	fd, err := unix.Open(b.Path(protocol.CountersFile), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return protocol.Counters{KilledStubs: b.zombies.killedStubs(b.record.Sentry.PID)}
	}
	defer func() { _ = unix.Close(fd) }()
	_, _ = unix.Read(fd, data[:]) // A sentry that died as it made the file has counted nothing.
	_, _ = binary.Decode(data[:], binary.NativeEndian, &counters)
	return counters
}

// hostKills leaves out the OOM killer's victims, which have counters of their own. The kernel counts such a kill
// before it sends the signal, so oomKills must have been read after counters.
func hostKills(counters protocol.Counters, oomKills int) int {
	return max(0, int(counters.KilledStubs)-oomKills)
}

// zombies finds killed stubs by their remains. A sentry reaps a stub that has died, and leaves the stub's
// workers as its zombies.
type zombies struct {
	mu sync.Mutex
	// reaped is the sentry's count of its reaped children's page faults, which was first seen at reapedAt.
	reaped   uint64
	reapedAt time.Time
	killed   uint32
}

// workerLag is how long a stub's workers may take to follow it in death.
const workerLag = 5 * time.Second

// killedStubs is at most 1, since nothing says which workers were of the same stub.
func (z *zombies) killedStubs(sentry int) uint32 {
	z.mu.Lock()
	defer z.mu.Unlock()
	stat, err := procstat.Read("/proc/" + strconv.Itoa(sentry))
	if err != nil || stat.ChildFaults == 0 || z.killed > 0 {
		return z.killed
	}
	if stat.ChildFaults != z.reaped {
		z.reaped, z.reapedAt = stat.ChildFaults, time.Now()
	}
	if time.Since(z.reapedAt) > workerLag {
		return 0
	}
	var killed uint32
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		child, err := procstat.Read("/proc/" + process.Name())
		if err != nil || child.Parent != sentry || child.State != 'Z' {
			continue
		}
		// A guest can crash a worker, which takes the others with it.
		if protocol.Crashed(child.Exit) {
			return 0
		}
		killed = 1
	}
	z.killed = killed
	return z.killed
}
