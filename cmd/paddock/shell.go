package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/paddock-rl/paddock/api"
)

func init() { commands = append(commands, newShellCommand) }

func newShellCommand() *cobra.Command {
	var lease api.LeaseRequest
	program := api.Program{Command: "if command -v bash >/dev/null; then exec bash; else exec sh; fi"}
	cmd := &cobra.Command{
		Use:               "shell [LEASE]",
		Short:             "Open a shell in a sandbox",
		Long:              "Shell opens a terminal in a lease. Without LEASE it takes a new one, and releases it when the shell exits.",
		Args:              wantArgs(0, 1),
		ValidArgsFunction: completeLease,
		Annotations:       map[string]string{handsOnExitCode: ""},
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			use := func(id string) error { return openShell(cmd, client, id, program) }
			if len(args) == 0 {
				return withLease(cmd, client, lease, use)
			}
			for _, flag := range []string{"pool", "need", "template", "image", "snapshot", "volume", "wait", "allow"} {
				if cmd.Flags().Changed(flag) {
					return fmt.Errorf("--%s is for a new lease: leave it out, or the lease's id", flag)
				}
			}
			return use(args[0])
		}),
	}
	addLeaseFlags(cmd, &lease)
	addProgramFlags(cmd, &program)
	return cmd
}

func openShell(cmd *cobra.Command, client *api.Client, lease string, program api.Program) error {
	req := api.ProcessRequest{Program: program}
	fd := int(os.Stdin.Fd())
	resized := make(chan os.Signal, 1)
	if term.IsTerminal(fd) {
		signal.Notify(resized, syscall.SIGWINCH)
		defer signal.Stop(resized)
		req.TTY = new(terminalSize(fd))
		req.Env = map[string]string{"TERM": cmp.Or(os.Getenv("TERM"), "xterm")}
		maps.Copy(req.Env, program.Env)
	}
	a, err := startAttached(cmd, client, lease, req)
	if err != nil {
		return err
	}
	if req.TTY == nil {
		return a.follow(cmd.Context())
	}
	cooked, err := term.MakeRaw(fd)
	if err != nil {
		a.kill()
		return fmt.Errorf("setting up the terminal: %w", err)
	}
	defer func() { _ = term.Restore(fd, cooked) }()

	ctx, stop := context.WithCancel(cmd.Context())
	var resizer sync.WaitGroup
	defer resizer.Wait()
	defer stop()
	resizer.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-resized:
				_ = client.Resize(ctx, lease, a.process, terminalSize(fd)) // a wrong size is no reason to end the shell
			}
		}
	})
	return a.follow(ctx)
}

func terminalSize(fd int) api.TerminalSize {
	cols, rows, _ := term.GetSize(fd)
	return api.TerminalSize{Rows: uint16(cmp.Or(rows, 24)), Cols: uint16(cmp.Or(cols, 80))}
}
