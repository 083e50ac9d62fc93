package taskdriver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/driver"
)

// reopenEvery is how long a failure to open the node stands before the next attempt.
const reopenEvery = 2 * time.Second

var errClosed = errors.New("the plugin is shutting down")

// lazyNode opens the node at the first call that needs it, and again after each failure.
type lazyNode struct {
	logger hclog.Logger

	mu     sync.Mutex
	config driver.Config
	node   *driver.Node
	closed bool
	// err is the latest failure to open. The failures began at firstFailure.
	err                       error
	firstFailure, lastFailure time.Time
}

func (l *lazyNode) configure(config driver.Config) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.config = config
}

func (l *lazyNode) get() (*driver.Node, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.closed:
		return nil, errClosed
	case l.node != nil:
		return l.node, nil
	case l.err != nil && time.Since(l.lastFailure) < reopenEvery:
		return nil, l.err
	}

	node, err := openNode(l.config, l.logger)
	if err == nil {
		l.node = node
		return node, nil
	}
	l.lastFailure = time.Now()
	if l.err == nil {
		l.firstFailure = l.lastFailure
	}
	if l.err == nil || l.err.Error() != err.Error() {
		l.logger.Error("cannot run sandboxes; will keep trying", "error", err)
	}
	l.err = err
	return nil, err
}

// await is get, repeated until it works, ctx is done, or giveUp returns true for a failure.
func (l *lazyNode) await(ctx context.Context, giveUp func(error) bool) (*driver.Node, error) {
	for {
		node, err := l.get()
		if err == nil || giveUp(err) {
			return node, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(reopenEvery):
		}
	}
}

// failingFor is how long ago the node first failed to open.
func (l *lazyNode) failingFor() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.firstFailure)
}

func (l *lazyNode) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	if l.node == nil {
		return
	}
	if err := l.node.Close(); err != nil {
		l.logger.Error("cannot close the node", "error", err)
	}
}

// openNode looks for the programs at each attempt, so that installing one cures the node.
func openNode(config driver.Config, logger hclog.Logger) (*driver.Node, error) {
	var err error
	if config.Sentry == "" && config.Runsc == "" {
		if config.Sentry, err = findProgram("paddock-sentry"); err != nil {
			return nil, fmt.Errorf("put paddock-sentry beside the plugin or on PATH, or set sentry in the plugin's config: %w", err)
		}
	}
	if config.Agent == "" {
		if config.Agent, err = findProgram("paddock-guest"); err != nil {
			return nil, fmt.Errorf("put paddock-guest beside the plugin or on PATH, or set agent in the plugin's config: %w", err)
		}
	}
	if config.QEMU != nil && config.QEMU.Init == "" {
		// Without it the node still runs gVisor, and says what QEMU lacks.
		block := *config.QEMU
		block.Init, _ = findProgram("paddock-init")
		config.QEMU = &block
	}
	return driver.Open(config, logger)
}

// findProgram looks beside the plugin, and then on PATH.
func findProgram(name string) (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), name)); err == nil {
			return path, nil
		}
	}
	return exec.LookPath(name)
}
