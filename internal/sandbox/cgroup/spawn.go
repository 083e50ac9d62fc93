package cgroup

import (
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// Spawn starts a program in the group, so that all it ever uses is counted there. On v2 it needs Linux 5.7.
//
// A process that is moved after its start makes the kernel wait for an RCU grace period. One that is born
// in the group does not. If the pid is not zero the process exists, whatever the error.
func (g *Group) Spawn(path string, argv []string, attr *syscall.ProcAttr) (pid int, err error) {
	if g.Unified == "" {
		offMainThread(func() { pid, err = g.spawnV1(path, argv, attr) })
		return pid, err
	}
	dir, err := unix.Open(g.Unified, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open cgroup %s: %w", g.Path, err)
	}
	defer func() { _ = unix.Close(dir) }()
	attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, dir
	return syscall.ForkExec(path, argv, attr)
}

// spawnV1 has the calling thread visit the group and fork there. v1 lets a thread move by itself.
func (g *Group) spawnV1(path string, argv []string, attr *syscall.ProcAttr) (pid int, err error) {
	const thisThread = 0
	for _, dir := range g.dirs() {
		if err := write(filepath.Join(dir, "tasks"), thisThread); err != nil {
			return 0, fmt.Errorf("join cgroup %s: %w", g.Path, err)
		}
		// Locate put the group two levels under this process's own.
		defer func() { err = errors.Join(err, write(filepath.Join(dir, "..", "..", "tasks"), thisThread)) }()
	}
	return syscall.ForkExec(path, argv, attr)
}

// offMainThread runs f on one thread that is not the first. The memory of a whole process is charged
// to the cgroup of that one.
func offMainThread(f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if unix.Gettid() != unix.Getpid() {
		f()
		return
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		offMainThread(f)
	}()
	<-done
}
