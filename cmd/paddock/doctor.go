package main

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/doctor"
)

func newDoctorCommand() *cobra.Command {
	var conform bool
	suite := doctor.Suite{Find: findOwnProgram}
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what this host lacks, and the cure",
		Long: `Check that this host can run sandboxes and 'paddock dev'. Nothing is installed or changed.
The exit code is 1 if something is missing or fails; warnings leave it 0.

With --conformance, run real sandboxes through the checks that every runtime must pass: isolation,
limits, snapshots and deaths. That needs root and the base root from 'paddock setup', and takes some
minutes. PADDOCK_RUNSC, PADDOCK_QEMU and PADDOCK_KERNEL name a node's own programs.`,
		Example: "  paddock doctor --conformance --runtime qemu --only snapshots,limits/memory",
		Args: cobra.MatchAll(cobra.NoArgs, func(cmd *cobra.Command, _ []string) error {
			for _, name := range []string{"runtime", "only", "gvisor-platform", "allow-emulation", "dir"} {
				if cmd.Flags().Changed(name) && !conform {
					return fmt.Errorf("--%s needs --conformance", name)
				}
			}
			return suite.Validate()
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			report, err := examine(cmd, conform, suite)
			if err == nil && wantJSON(cmd) {
				err = printJSON(cmd, report)
			}
			if err == nil && !report.OK {
				return exitStatus(exitFailed)
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&conform, "conformance", false, "run the runtimes' conformance checks")
	flags.StringSliceVar(&suite.Runtimes, "runtime", doctor.Runtimes, "the runtimes to check")
	flags.StringSliceVar(&suite.Only, "only", nil, "run only these checks, or groups of them")
	flags.StringVar(&suite.GVisorPlatform, "gvisor-platform", "systrap", "check gVisor on this platform: systrap, or kvm on bare metal")
	flags.BoolVar(&suite.AllowEmulation, "allow-emulation", false, "check microVMs under emulation if KVM does not work")
	flags.StringVar(&suite.Dir, "dir", "/var/tmp", "where the sandboxes' files go; best on the disk of the node's state_dir")
	_ = cmd.MarkFlagDirname("dir")
	return cmd
}

// examine prints the findings, unless JSON is wanted.
func examine(cmd *cobra.Command, conform bool, suite doctor.Suite) (report doctor.Report, err error) {
	show := func(width int, check doctor.Check) {
		if err == nil && !wantJSON(cmd) {
			err = printCheck(cmd.OutOrStdout(), width, check)
		}
	}
	if conform {
		suite.Found = func(check doctor.Check) { show(30, check) }
		report, failure := doctor.Local().Conform(cmd.Context(), suite)
		return report, cmp.Or(failure, err)
	}
	report = doctor.Local().Examine(cmd.Context())
	err = cmd.Context().Err() // an interrupted check would blame the program that it was running
	for _, check := range report.Checks {
		show(12, check)
	}
	return report, err
}

func printCheck(w io.Writer, width int, check doctor.Check) error {
	row := func(status doctor.Status, name, text string) string {
		return strings.TrimRight(fmt.Sprintf("%-8s %-*s %s", status, width, name, text), " ") + "\n"
	}
	text := row(check.Status, check.Name, console.OneLine(check.Detail))
	if check.Status == doctor.Failed { // it has many lines, and some are a guest's
		text = row(check.Status, check.Name, "")
		for line := range strings.SplitSeq(check.Detail, "\n") {
			text += console.Printable(strings.ReplaceAll(line, "\t", "  ")) + "\n"
		}
	}
	if check.Cure != "" {
		text += row("", "", "cure: "+console.OneLine(check.Cure))
	}
	_, err := io.WriteString(w, text)
	return err
}

// findOwnProgram looks beside this one, and then on PATH.
func findOwnProgram(name string) (string, error) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), name)); err == nil {
			return path, nil
		}
	}
	return exec.LookPath(name)
}
