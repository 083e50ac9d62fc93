package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/console"
	"github.com/paddock-rl/paddock/internal/doctor"
	"github.com/paddock-rl/paddock/internal/sandbox/qemu/kernel"
	"github.com/paddock-rl/paddock/internal/toolchain"
)

func newSetupCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "setup [PROGRAM...]",
		Short: "Get everything that 'paddock dev' needs",
		Long: `Get Nomad, Consul, Vault, QEMU, a guest kernel and the root of the template "base", and
print where they are. What is there already is kept. Making the base root needs root.
Name any of nomad, consul, vault, paddock-guest, paddock-sentry and nomad-driver-paddock to get only
those. The last three are built only after 'go install', if they are missing or cannot be used.
Name runsc to build the one that matches paddock-sentry, which needs Go and a C compiler.

Nomad, Consul and Vault come from PATH, else the cache, else conda-forge if micromamba is
installed, else HashiCorp's signed releases.
The base root comes from the host's apt sources on Debian, and from Debian's image elsewhere.
QEMU and the kernel are Debian's packages, unpacked and not installed, and only for x86-64.

  PADDOCK_CACHE         where all this is kept (default ~/.cache/paddock)
  PADDOCK_RUNSC         a release of gVisor to use in place of paddock-sentry
  PADDOCK_QEMU          a qemu-system-x86_64 of the host's to use in place of Debian's
  PADDOCK_KERNEL        a kernel directory to use in place of Debian's; see 'paddock kernel'
  PADDOCK_RELEASES_URL  a mirror of HashiCorp's release site; signatures are still checked
  PADDOCK_BASE_IMAGE    a Debian image to make the base root from`,
		Args:      cobra.OnlyValidArgs,
		ValidArgs: slices.Concat(toolchain.Programs, toolchain.OwnPrograms, []string{"runsc"}),
		RunE:      runSetup,
	}
}

func runSetup(cmd *cobra.Command, programs []string) error {
	ctx, cache := cmd.Context(), toolchain.FromEnv()
	// What comes from Debian mostly waits for apt and dpkg, so it is got beside the rest. A failure
	// does not stop the other half: whatever finishes is kept for the next try.
	var debian [][]string
	var background errgroup.Group
	if len(programs) == 0 {
		programs = slices.Concat(toolchain.Programs, toolchain.OwnPrograms)
		background.Go(func() (err error) {
			debian, err = setUpFromDebian(ctx, cache)
			return err
		})
	}
	var rows [][]string
	var failures error
	for _, name := range programs {
		path, err := getProgram(ctx, cache, name)
		rows, failures = append(rows, []string{name, path}), errors.Join(failures, err)
	}
	if err := errors.Join(failures, background.Wait()); err != nil {
		return err
	}
	rows = append(rows, debian...)
	paths := map[string]string{}
	for _, row := range rows {
		paths[row[0]] = row[1]
	}
	return printValue(cmd, paths, rows)
}

func getProgram(ctx context.Context, cache toolchain.Cache, name string) (string, error) {
	if !slices.Contains(toolchain.OwnPrograms, name) {
		return cache.Get(ctx, name)
	}
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	return cache.Own(ctx, filepath.Dir(self), name)
}

// setUpFromDebian returns a row of a name and a path for each thing that it got.
func setUpFromDebian(ctx context.Context, cache toolchain.Cache) ([][]string, error) {
	root, err := cache.BaseRoot(ctx)
	if err != nil {
		return nil, err
	}
	rows := [][]string{{"base", root}}
	qemu, qemuErr := cache.QEMU(ctx)
	if errors.Is(qemuErr, toolchain.ErrNoMicroVMs) {
		return rows, nil
	}
	kernelDir, kernelErr := cache.Kernel(ctx)
	return append(rows, []string{"qemu", qemu.Program(toolchain.QEMUSystem)}, []string{"kernel", kernelDir}), errors.Join(qemuErr, kernelErr)
}

func newKernelCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "kernel DIR",
		Short: "Make a kernel directory for microVMs",
		Long: `Download Debian's current cloud kernel, check it against Debian's signature, and unpack it
as DIR/vmlinuz, DIR/config and DIR/modules. DIR must be absent or empty. Nothing is installed.

Make it once and copy it to every node: a snapshot restores only with the kernel that it was taken with.
On Debian this uses the host's apt mirrors. Elsewhere it needs root, and uses the apt of the base root
that 'paddock setup' makes.`,
		Example:           "  paddock kernel /opt/paddock/kernel",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeDirs,
		RunE:              runKernel,
	}
}

func runKernel(cmd *cobra.Command, args []string) error {
	if args[0] == "" {
		return errors.New("the directory's name is empty")
	}
	dir, err := filepath.Abs(args[0])
	if err != nil {
		return err
	}
	release, err := toolchain.FromEnv().WriteKernel(cmd.Context(), dir)
	if err != nil {
		return err
	}
	if _, err := kernel.Open(dir); err != nil {
		return err
	}
	return printValue(cmd, map[string]string{"dir": dir, "release": release}, [][]string{{"dir", dir}, {"release", release}})
}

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
