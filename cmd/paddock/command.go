package main

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/paddock-rl/paddock/api"
)

const commandHelp = `The command is a program and its arguments; use sh -c for a script. It gets our stdin, and
its output and exit code become ours. A timeout exits 124, and a failure of Paddock's own 125.
With --json, stdin is read to its end first, and the bounded result is printed when the command ends.`

func addCommandFlags(cmd *cobra.Command, req *api.ExecRequest) {
	addProgramFlags(cmd, &req.Program)
	cmd.Flags().Var(secondsFlag{&req.TimeoutSeconds}, "timeout", "kill the command after this long (default: never, or 10m with --json or --session)")
}

// runCommand runs req in a lease, and ends as the command did.
func runCommand(cmd *cobra.Command, client *api.Client, lease string, req api.ExecRequest) error {
	if err := req.Validate(); err != nil {
		return err
	}
	if wantJSON(cmd) || req.Session != "" {
		return runForResult(cmd, client, lease, req)
	}
	// Only the node knows how much time it withheld, so it keeps the timeout.
	a, err := startAttached(cmd, client, lease, api.ProcessRequest{Program: req.Program, TimeoutSeconds: req.TimeoutSeconds})
	if err != nil {
		return err
	}
	err = a.follow(cmd.Context())
	if errors.Is(err, errTimedOut) {
		cmd.PrintErrf("paddock: the command did not finish in %s\n", api.Duration(req.TimeoutSeconds, 0))
		return exitStatus(exitTimedOut)
	}
	return err
}

var errTimedOut = errors.New("the command timed out")

// disturbed takes the place of an exit code, which cannot carry a verdict.
func disturbed(codes []string) error {
	return fmt.Errorf("a fault of the platform may have changed what the command did (%s)", strings.Join(codes, ", "))
}

func runForResult(cmd *cobra.Command, client *api.Client, lease string, req api.ExecRequest) error {
	stdin, err := readStdin(cmd.Context())
	if err != nil {
		return err
	}
	req.Stdin, req.Encoding = base64.StdEncoding.EncodeToString(stdin), api.EncodingBase64
	result, err := client.Exec(cmd.Context(), lease, req)
	if err != nil {
		return err
	}
	for _, stream := range []*string{&result.Stdout, &result.Stderr} {
		text, err := base64.StdEncoding.DecodeString(*stream)
		if err != nil {
			return fmt.Errorf("decoding the command's output: %w", err)
		}
		*stream = string(text)
	}
	if err := printResult(cmd, result); err != nil {
		return err
	}
	if result.Verdict() == api.VerdictPlatform {
		return disturbed(result.Disturbed)
	}
	if result.ExitCode == nil {
		return exitStatus(exitTimedOut)
	}
	return exitStatus(*result.ExitCode)
}

func printResult(cmd *cobra.Command, result api.ExecResult) error {
	if wantJSON(cmd) {
		return printJSON(cmd, result)
	}
	_, err := io.WriteString(cmd.OutOrStdout(), result.Stdout)
	cmd.PrintErr(result.Stderr)
	if result.Truncated {
		cmd.PrintErrln("paddock: part of the output was left out")
	}
	if result.TimedOut {
		cmd.PrintErrln("paddock: the command did not finish in time")
	}
	return err
}

// readStdin reads as much as fits a request, unless stdin is a terminal.
func readStdin(ctx context.Context) ([]byte, error) {
	if term.IsTerminal(int(os.Stdin.Fd())) {
		return nil, nil
	}
	const limit = api.MaxRequestBytes / 2
	var text []byte
	err := interruptible(ctx, func() (err error) {
		text, err = io.ReadAll(io.LimitReader(os.Stdin, limit+1))
		return err
	})
	if err != nil {
		return nil, err
	}
	if len(text) > limit {
		return nil, fmt.Errorf("with --json or --session, stdin may have %d MiB: leave the flag out to stream more", limit>>20)
	}
	return text, nil
}

// interruptible waits for work that may block on our standard streams, where no context reaches.
// If ctx ends first the work is left to the program's exit, which follows.
func interruptible(ctx context.Context, work func() error) error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
