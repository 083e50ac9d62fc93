package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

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
