package main

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/leaseio"
)

func newRunCommand() *cobra.Command {
	var lease api.LeaseRequest
	var exec api.ExecRequest
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run one command in a new sandbox",
		Long:  "Run leases a sandbox, runs the command in it and releases it.\n\n" + commandHelp,
		Example: "  paddock run -- python3 -c 'print(6 * 7)'\n" +
			"  tar c src | paddock run --timeout 5m -- sh -c 'tar x && pytest src'",
		Args:              wantArgs(1, -1),
		ValidArgsFunction: cobra.NoFileCompletions,
		Annotations:       map[string]string{handsOnExitCode: ""},
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			exec.Argv = args
			return withLease(cmd, client, lease, func(id string) error { return runCommand(cmd, client, id, exec) })
		}),
	}
	cmd.Flags().SetInterspersed(false)
	addLeaseFlags(cmd, &lease)
	addCommandFlags(cmd, &exec)
	return cmd
}

// withLease holds a new lease while use runs.
func withLease(cmd *cobra.Command, client *api.Client, req api.LeaseRequest, use func(id string) error) error {
	mark := map[string]string{cmd.Name(): rand.Text()}
	req.Labels = mark
	lease, err := client.CreateLease(cmd.Context(), req)
	if errors.Is(err, context.Canceled) {
		// It may have been granted just as the request was cancelled.
		console.CleanUp(cmd.Context(), "release the lease", func(ctx context.Context) error { return client.ReleaseByLabel(ctx, mark) })
	}
	if err != nil {
		return err
	}
	defer console.CleanUp(cmd.Context(), "release lease "+lease.ID, func(ctx context.Context) error { return client.Release(ctx, lease.ID) })
	return use(lease.ID)
}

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
			use := func(id string) error {
				return handOn(leaseio.Lease{Client: client, ID: id}.RunInTerminal(cmd.Context(), program))
			}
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

const commandHelp = `The command is a program and its arguments; use sh -c for a script. It gets paddock's stdin,
and paddock passes on its output and exit code. A timeout exits 124, and a failure of Paddock's own 125.
With --json, stdin is read to its end first, and the bounded result is printed when the command ends.`

func addCommandFlags(cmd *cobra.Command, req *api.ExecRequest) {
	addProgramFlags(cmd, &req.Program)
	cmd.Flags().Var(secondsFlag(&req.TimeoutSeconds), "timeout", "kill the command after this long (default: never, or 10m with --json or --session)")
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
	process := api.ProcessRequest{Program: req.Program, TimeoutSeconds: req.TimeoutSeconds}
	exit, err := leaseio.Lease{Client: client, ID: lease}.Run(cmd.Context(), process)
	if err == nil && exit.TimedOut && exit.Verdict() != api.VerdictPlatform {
		console.Warnf("the command did not finish in %s", api.Duration(req.TimeoutSeconds, 0))
		return exitStatus(exitTimedOut)
	}
	return handOn(exit, err)
}

// handOn returns how this program ends after a process in a sandbox has ended.
func handOn(exit api.ProcessExit, err error) error {
	switch {
	case err != nil:
		return err
	case exit.Verdict() == api.VerdictPlatform:
		return disturbed(exit.Disturbed)
	case exit.OOMKilled:
		console.Warnf("a process of the command was killed at the sandbox's memory limit")
	}
	return exitStatus(exit.ExitCode)
}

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
	text, err := console.Interruptible(ctx, func() ([]byte, error) { return io.ReadAll(io.LimitReader(os.Stdin, limit+1)) })
	if len(text) > limit {
		return nil, fmt.Errorf("with --json or --session, stdin may have %d MiB: leave the flag out to stream more", limit>>20)
	}
	return text, err
}

func newPortForwardCommand() *cobra.Command {
	var forwards []leaseio.Forward
	return &cobra.Command{
		Use:   "port-forward LEASE [LOCAL:]PORT...",
		Short: "Reach servers in a sandbox through local ports",
		Long: "Port-forward listens on 127.0.0.1 and passes each connection to PORT in the sandbox. LOCAL is PORT\n" +
			"unless given, and 0 picks a free one. It keeps the lease alive, and runs until Ctrl-C or the lease's end.",
		Example: "  paddock port-forward $id 8000 0:5432",
		Args: cobra.MatchAll(wantArgs(2, -1), func(_ *cobra.Command, args []string) (err error) {
			forwards, err = parseForwards(args[1:])
			return err
		}),
		ValidArgsFunction: completeLease,
		RunE: withClient(func(cmd *cobra.Command, client *api.Client, args []string) error {
			return leaseio.Lease{Client: client, ID: args[0]}.ForwardPorts(cmd.Context(), forwards, func(listening []leaseio.Forward) error {
				return printValue(cmd, listening, rowsOf(listening, func(f leaseio.Forward) []string {
					return []string{fmt.Sprintf("%s -> %d", f.Local, f.Port)}
				}))
			})
		}),
	}
}

func parseForwards(args []string) (forwards []leaseio.Forward, err error) {
	for _, arg := range args {
		localText, portText, found := strings.Cut(arg, ":")
		if !found {
			portText = localText
		}
		local, localErr := strconv.ParseUint(localText, 10, 16)
		port, portErr := strconv.ParseUint(portText, 10, 16)
		if localErr != nil || portErr != nil || port == 0 {
			return nil, fmt.Errorf("%q is not PORT or LOCAL:PORT, with ports from 1 to 65535", arg)
		}
		forwards = append(forwards, leaseio.Forward{Local: fmt.Sprint("127.0.0.1:", local), Port: uint16(port)})
	}
	return forwards, nil
}
