// Paddock is the command line of the sandbox service, and its allocator. This package has only flags
// and output: the work is done by the packages under internal/.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/telemetry"
	"github.com/paddock-rl/paddock/internal/version"
)

// Exit codes, besides those that a command in a sandbox hands on.
const (
	exitFailed = 1
	exitUsage  = 2
	// exitTimedOut is what timeout(1) gives.
	exitTimedOut = 124
	// exitNotRun is for commands that hand on an exit code, where 1 and 2 would be mistaken for the program's.
	exitNotRun = 125
)

// handsOnExitCode annotates the commands whose own failures exit with exitNotRun.
const handsOnExitCode = "hands-on-exit-code"

// exitStatus ends the program with this code and no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// interruption is the cause of the context that a signal cancelled.
type interruption struct{ signal syscall.Signal }

func (interruption) Error() string { return "interrupted" }

// Is lets code that knows only about contexts recognise an interruption.
func (interruption) Is(target error) bool { return target == context.Canceled }

func main() {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	// Later signals are caught and dropped, so that an impatient Ctrl-C cannot cut a clean-up short.
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	// A closed stdout then gives an error instead of killing the program while it holds leases.
	// Ctrl-C closes it too if a `tee` reads it, and that must not end the clean-up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	go func() {
		number, _ := (<-signals).(syscall.Signal)
		cancel(interruption{number})
	}()
	os.Exit(execute(telemetry.FromEnv(ctx)))
}

func execute(ctx context.Context) int {
	started := false
	root := &cobra.Command{
		Use:   "paddock",
		Short: "Sandboxes for reinforcement-learning episodes, on Nomad",
		Long: "Paddock runs the episodes of reinforcement-learning training in sandboxes.\n\n" +
			"Commands find the cluster through PADDOCK_ADDR and PADDOCK_TOKEN, and trust the CA in PADDOCK_CA_FILE.",
		SilenceUsage:  true,
		SilenceErrors: true,
		// Cobra would check these two after this hook, and they are mistakes of usage too.
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			err := cmp.Or(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
			started = err == nil
			return err
		},
	}
	root.PersistentFlags().Bool("json", false, "print JSON")
	root.PersistentFlags().String("addr", "", "the allocator's address (default $PADDOCK_ADDR)")
	root.AddCommand(
		newAllocatorCommand(), newBootstrapCommand(), newCertsCommand(), newCheckCommand(), newConfigureCommand(),
		newDevCommand(), newDoctorCommand(), newEgressCACommand(), newKernelCommand(), newLeaseCommand(), newPoolCommand(),
		newPortForwardCommand(), newReplayCommand(), newRolloutCommand(), newRunCommand(), newSetupCommand(),
		newShellCommand(), newSnapshotCommand(), newTemplateCommand(), newTenantCommand(), newTokenCommand(),
		newUsageCommand(), newVersionCommand(), newVolumeCommand(),
	)
	// As in newParentCommand: without a RunE, cobra answers an unknown shell with help and exit code 0.
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		completion.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	}

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if e, ok := errors.AsType[*os.PathError](err); ok && errors.Is(e, syscall.EPIPE) {
		return 128 + int(syscall.SIGPIPE)
	}
	code, message := exitFailed, err.Error()
	if !started {
		code, message = exitUsage, fmt.Sprintf("%s (see '%s --help')", message, cmd.CommandPath())
	}
	if _, ok := cmd.Annotations[handsOnExitCode]; ok {
		code = exitNotRun
	}
	if cause, ok := errors.AsType[interruption](context.Cause(ctx)); ok && errors.Is(err, context.Canceled) {
		code = 128 + int(cause.signal)
	}
	if api.CodeOf(err) == api.CodeUnauthorized && !strings.Contains(message, "PADDOCK_TOKEN") {
		message += " (check PADDOCK_TOKEN)"
	}
	// Other commands have released their lease by now.
	if api.CodeOf(err) == api.CodeSandboxFailed && strings.HasPrefix(cmd.CommandPath(), "paddock lease ") {
		message += "; 'paddock lease reset' revives it"
	}
	console.Warnf("%s", message)
	return code
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "version",
		Short:             "Print Paddock's version",
		Args:              wantArgs(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			value := map[string]string{"version": version.String(), "go": runtime.Version(), "platform": platform}
			return printText(cmd, value, "paddock %s %s %s\n", version.String(), runtime.Version(), platform)
		},
	}
}
