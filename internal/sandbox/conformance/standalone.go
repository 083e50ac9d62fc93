package conformance

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
)

// T is the part of *testing.T that checks use, so that they also run outside `go test`.
type T interface {
	Context() context.Context
	Cleanup(func())
	TempDir() string
	Helper()
	Errorf(format string, args ...any)
	Fatal(args ...any)
	Fatalf(format string, args ...any)
	FailNow()
}

// Names lists the checks, in order.
func Names() (names []string) {
	for _, check := range checks {
		names = append(names, check.Name)
	}
	return names
}

// Check runs one check with its files under dir, and returns what it found wrong. It removes its
// sandboxes and files, also when ctx ends first. open is called as Open is.
func Check(ctx context.Context, name, dir string, open func(dir string) (Runtime, error)) error {
	for _, check := range checks {
		if check.Name == name {
			return attempt(ctx, dir, func(t T) {
				check.Run(NewHost(t, func(t T, dir string) Runtime {
					r, err := open(dir)
					if err != nil {
						t.Fatal(err)
					}
					return r
				}))
			})
		}
	}
	return fmt.Errorf("there is no check %q", name)
}

// trial is a T for one check.
type trial struct {
	ctx context.Context
	dir string

	mu       sync.Mutex
	failures []error
	cleanups []func()
}

// attempt follows `go test`: the context ends, and then the clean-ups run, last first, whatever has failed.
func attempt(ctx context.Context, dir string, check func(T)) error {
	ctx, cancel := context.WithCancel(ctx)
	t := &trial{ctx: ctx, dir: dir}
	t.step(func() { check(t) })
	cancel()
	for {
		t.mu.Lock()
		last := len(t.cleanups) - 1
		if last < 0 {
			defer t.mu.Unlock()
			return errors.Join(t.failures...)
		}
		cleanup := t.cleanups[last]
		t.cleanups = t.cleanups[:last]
		t.mu.Unlock()
		t.step(cleanup)
	}
}

// step gives f a goroutine for FailNow to end. A panic must not leave sandboxes on a real node.
func (t *trial) step(f func()) {
	var running sync.WaitGroup
	running.Go(func() {
		defer func() {
			if cause := recover(); cause != nil {
				t.Errorf("panic: %v", cause)
			}
		}()
		f()
	})
	running.Wait()
}

func (t *trial) Context() context.Context { return t.ctx }

func (t *trial) Helper() {}

func (t *trial) Cleanup(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cleanups = append(t.cleanups, f)
}

func (t *trial) TempDir() string {
	dir, err := os.MkdirTemp(t.dir, "paddock-check-")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := os.RemoveAll(dir); err != nil {
			t.Fatal(err)
		}
	})
	// As `go test` does: the outer directory keeps other users out, and the inner one has the usual mode.
	inner := dir + "/dir"
	if err := os.Mkdir(inner, 0o777); err != nil {
		t.Fatal(err)
	}
	return inner
}

func (t *trial) Errorf(format string, args ...any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.failures = append(t.failures, errors.New(strings.Trim(fmt.Sprintf(format, args...), "\n")))
}

func (t *trial) Fatal(args ...any) { t.Fatalf("%s", fmt.Sprint(args...)) }

func (t *trial) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	t.FailNow()
}

func (t *trial) FailNow() {
	t.mu.Lock()
	if len(t.failures) == 0 {
		t.failures = append(t.failures, errors.New("the check gave up without a reason"))
	}
	t.mu.Unlock()
	runtime.Goexit()
}
