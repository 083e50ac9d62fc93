package memory

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/qemu/sparse"
)

// linger is how long a copy outlasts its last user, since a reset ends one guest and starts the next.
const linger = 10 * time.Second

// Sealed keeps copies of bases that can be opened for writing and yet not be written. QEMU before 8.2
// maps no file that it cannot open so, and a guest that took it over could change its siblings' memory.
// The copies are in memory, and their holes fill as guests touch them. The zero value is ready for use.
type Sealed struct {
	mu     sync.Mutex
	copies map[string]*sealedCopy
}

type sealedCopy struct {
	// making is a lock that a caller can give up on. It guards file while the copy has users.
	making chan struct{}
	file   *os.File

	// Sealed.mu guards these.
	users  int
	expiry *time.Timer
}

// Open returns a copy of the base at path. Bases with one id must be equal. The caller closes the
// file, and calls release once its guest has ended.
func (s *Sealed) Open(ctx context.Context, id, path string, size int64) (f *os.File, release func(), err error) {
	c := s.acquire(id)
	release = sync.OnceFunc(func() { s.release(id, c) })
	if f, err = c.open(ctx, path, size); err != nil {
		release()
		return nil, nil, fmt.Errorf("copy the snapshot's memory: %w", err)
	}
	return f, release, nil
}

func (s *Sealed) acquire(id string) *sealedCopy {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.copies[id]
	if c == nil {
		if s.copies == nil {
			s.copies = map[string]*sealedCopy{}
		}
		c = &sealedCopy{making: make(chan struct{}, 1)}
		s.copies[id] = c
	}
	c.users++
	if c.expiry != nil {
		c.expiry.Stop()
	}
	return c
}

func (s *Sealed) release(id string, c *sealedCopy) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.users--
	if c.users == 0 {
		c.expiry = time.AfterFunc(linger, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.drop(id)
		})
	}
}

// drop requires s.mu, and spares a copy that is in use.
func (s *Sealed) drop(id string) {
	c := s.copies[id]
	if c == nil || c.users > 0 {
		return
	}
	delete(s.copies, id)
	c.expiry.Stop()
	if c.file != nil {
		_ = c.file.Close()
	}
}

// Flush drops the copies that have no user, without waiting for one to come.
func (s *Sealed) Flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id := range s.copies {
		s.drop(id)
	}
}

func (c *sealedCopy) open(ctx context.Context, path string, size int64) (_ *os.File, err error) {
	select {
	case c.making <- struct{}{}:
		defer func() { <-c.making }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if c.file == nil {
		base, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer func() { _ = base.Close() }()
		if c.file, err = Seal("memory", func(f *os.File) error { return sparse.Copy(ctx, f, base, size) }); err != nil {
			return nil, err
		}
	}
	return Reopen(c.file)
}

// Seal returns a file in memory that holds what fill wrote. Nobody can change it, root included.
func Seal(name string, fill func(*os.File) error) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), name)
	if err = fill(f); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// Reopen opens a file anew for reading, so that two jails share no offset or flags.
func Reopen(f *os.File) (*os.File, error) { return os.Open(fmt.Sprint("/proc/self/fd/", f.Fd())) }
