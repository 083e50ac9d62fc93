package toolchain

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// command prepares a program that ends, with its process group, when ctx does.
func command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// isolated is command with mount and PID namespaces of its own, so that however the program
// ends it leaves no mount and no process.
func isolated(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := command(ctx, name, args...)
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWPID
	cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	return cmd
}

// output runs cmd and returns its stdout. An error carries the last lines that it printed.
func output(ctx context.Context, cmd *exec.Cmd) (string, error) {
	// Pdeathsig fires when the starting thread ends, so this goroutine must keep its thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if err == nil {
		return stdout.String(), nil
	}
	name := filepath.Base(cmd.Path)
	if ctx.Err() != nil {
		return "", fmt.Errorf("%s: %w", name, ctx.Err())
	}
	return "", fmt.Errorf("%s: %w%s%s", name, err, lastLines(stdout.String()), lastLines(stderr.String()))
}

func run(ctx context.Context, cmd *exec.Cmd) error {
	_, err := output(ctx, cmd)
	return err
}

// lastLines returns the end of text, each line indented on a new line.
func lastLines(text string) string {
	lines := strings.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' })
	var b strings.Builder
	for _, line := range lines[max(0, len(lines)-12):] {
		b.WriteString("\n    " + line)
	}
	return b.String()
}
