package driver

import "syscall"

// lowDiskBytes is the free space below which a guest's writes may fail through no fault of its own.
const lowDiskBytes = 64 << 20

// measureDisk returns the free bytes in the state directory, or the last reading if there is no new one.
func (n *Node) measureDisk() int64 {
	var fs syscall.Statfs_t
	if err := syscall.Statfs(n.cfg.StateDir, &fs); err == nil {
		n.freeDisk.Store(int64(fs.Bavail) * fs.Bsize)
	}
	return n.freeDisk.Load()
}

func (n *Node) diskLow() bool { return n.measureDisk() < lowDiskBytes }

// shortOfDisk says whether one more sandbox could run the node out of disk before it has filled its own.
func (n *Node) shortOfDisk(diskMB int) bool {
	return n.freeDisk.Load() < int64(diskMB)<<20+lowDiskBytes
}
