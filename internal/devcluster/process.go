package devcluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	readyTimeout = 3 * time.Minute
	pollEvery    = 50 * time.Millisecond
	tailBytes    = 4096
	tailLines    = 15
)

// Process is a child of the cluster that can be killed, and started again with the same ports and data.
type Process struct {
	Name string
	// LogPath is the file that gets its stdout and stderr.
	LogPath string

	cluster *Cluster
	argv    []string
	env     []string
	// ready returns nil once the process serves.
	ready func(context.Context) error

	mu  sync.Mutex
	run *run
}

// run is a Process from one start to its exit.
type run struct {
	process *os.Process
	// exited is closed after status is set.
	exited chan struct{}
	status string
	// watched, guarded by Process.mu, says that the process has started and nobody has asked it to end, so that its end is reported.
	watched bool
}

func (r *run) alive() bool {
	if r == nil {
		return false
	}
	select {
	case <-r.exited:
		return false
	default:
		return true
	}
}

func (c *Cluster) newProcess(name string, ready func(context.Context) error, argv ...string) *Process {
	p := &Process{Name: name, LogPath: c.dir.join(logsDir, name+".log"), cluster: c, argv: argv, ready: ready}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.processes = append(c.processes, p)
	return p
}

// Start starts the process, and returns once it serves.
func (p *Process) Start(ctx context.Context) error {
	r, err := p.spawn()
	if err != nil {
		return fmt.Errorf("start %s: %w", p.Name, err)
	}
	err = poll(ctx, readyTimeout, func(ctx context.Context) error {
		if !r.alive() {
			return final{fmt.Errorf("it ended (%s)", r.status)}
		}
		return p.ready(ctx)
	})
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return fmt.Errorf("start %s: %w\n%s", p.Name, err, p.Tail())
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !r.alive() {
		return fmt.Errorf("start %s: it ended (%s)\n%s", p.Name, r.status, p.Tail())
	}
	r.watched = true
	return nil
}

func (p *Process) spawn() (*run, error) {
	// Holding the cluster's lock keeps Stop from missing a child that is being started.
	p.cluster.mu.Lock()
	defer p.cluster.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cluster.stopped {
		return nil, errors.New("the cluster has stopped")
	}
	if p.run.alive() {
		return nil, errors.New("it is running already")
	}
	output, err := os.OpenFile(p.LogPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer output.Close()

	cmd := exec.Command(p.argv[0], p.argv[1:]...)
	cmd.Dir, cmd.Env = p.cluster.Dir, append(p.cluster.childEnv(), p.env...)
	cmd.Stdout, cmd.Stderr = output, output
	// In a session of its own the child gets no Ctrl-C, and cannot race us in stopping.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}

	r := &run{exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// Pdeathsig fires when the thread that forked ends, so that thread must outlive the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // ProcessState says the same
			p.ended(r, cmd.ProcessState.String())
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	r.process = cmd.Process
	p.run = r
	return r, nil
}

func (p *Process) ended(r *run, status string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	r.status = status
	close(r.exited)
	if !r.watched {
		return
	}
	p.cluster.log.Printf("%s died (%s)\n%s", p.Name, status, p.Tail())
	select {
	case p.cluster.deaths <- p:
	default: // nothing supervises this cluster
	}
}

// PID is 0 while the process is not running.
func (p *Process) PID() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.run.alive() {
		return 0
	}
	return p.run.process.Pid
}

// Signal sends a signal that the process survives, such as SIGSTOP or SIGCONT.
func (p *Process) Signal(signal os.Signal) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.run.alive() {
		return fmt.Errorf("%s is not running", p.Name)
	}
	return p.run.process.Signal(signal)
}

// Kill sends a signal that ends the process, and waits for the end. Its own children get no signal.
func (p *Process) Kill(signal os.Signal) error {
	p.mu.Lock()
	r := p.run
	if r != nil {
		r.watched = false
	}
	p.mu.Unlock()
	if err := p.Signal(signal); err != nil {
		return err
	}
	select {
	case <-r.exited:
		return nil
	case <-time.After(stopTimeout):
		return fmt.Errorf("%s still runs %s after the signal %q", p.Name, stopTimeout, signal)
	}
}

// Restart is Kill and then Start.
func (p *Process) Restart(ctx context.Context, signal os.Signal) error {
	if err := p.Kill(signal); err != nil {
		return err
	}
	return p.Start(ctx)
}

// Tail returns the end of the log, under a line that says where the rest is.
func (p *Process) Tail() string {
	file, err := os.Open(p.LogPath)
	if err != nil {
		return err.Error()
	}
	defer file.Close()
	_, _ = file.Seek(-tailBytes, io.SeekEnd) // fails for a short file, which is then read whole
	data, err := io.ReadAll(io.LimitReader(file, tailBytes))
	if err != nil {
		return err.Error()
	}
	lines := strings.Split(strings.TrimSpace(string(data)), "\n")
	lines = lines[max(len(lines)-tailLines, 0):]
	return fmt.Sprintf("The end of %s:\n    %s", p.LogPath, strings.Join(lines, "\n    "))
}

// final marks an error that waiting will not cure.
type final struct{ error }

// poll calls check until it returns nil or a final error. After timeout it returns the last error.
func poll(ctx context.Context, timeout time.Duration, check func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var last error
	for {
		err := check(limited)
		if stop, ok := errors.AsType[final](err); ok {
			return stop.error
		}
		if err == nil {
			return nil
		}
		if last == nil || limited.Err() == nil {
			last = err
		}
		select {
		case <-limited.Done():
			if ctx.Err() != nil {
				return ctx.Err()
			}
			return fmt.Errorf("gave up after %s: %w", timeout, last)
		case <-time.After(pollEvery):
		}
	}
}
