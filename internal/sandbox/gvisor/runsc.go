package gvisor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/sandbox/cgroup"
	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
	"github.com/paddock-rl/paddock/internal/sandbox/internal/state"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

// workDir is how runsc is told of the sandbox's directory, in which it runs. The real name could hold
// characters that runsc splits a flag at, or takes for a pattern.
const workDir = "/proc/self/cwd"

// The files that a sandbox's directory has under runsc, beside runsc's own state.
const (
	runscLog       = "runsc.log"
	goferLog       = "gofer.log"
	pausedMark     = "paused"
	runscNamespace = "null-netns"
)

const (
	// SidecarDir, beside runsc, has the programs that its newer releases start.
	SidecarDir = "gvisor-bin"
	// parkingSidecar is left out. It only speeds up a sentry's exit, and would outlive it as our zombie.
	parkingSidecar = "runsc-fd-parking"
	// goferLogBytes bounds the gofer's log, which has about 4 kB unless a guest provokes warnings.
	goferLogBytes = 256 << 10
)

// runsc is the engine for an operator's own release of gVisor.
type runsc struct {
	path, platform string
	// sidecars is a directory of links into SidecarDir.
	sidecars string
	// exactExports says that the release exports extended attributes and exact times.
	exactExports bool
}

func openRunsc(config Config) (*runsc, engineBuild, error) {
	path, build, err := findProgram("runsc", config.Runsc, "--version", "runsc version ")
	if err != nil {
		return nil, build, err
	}
	if build.version == "VERSION_MISSING" { // runsc was built from its Go module.
		build.version = "source-" + build.digest[:12]
	}
	r := &runsc{path: path, platform: config.Platform, sidecars: filepath.Join(config.Dir, "sidecars")}
	digests, err := r.linkSidecars()
	if err != nil {
		return nil, build, fmt.Errorf("read runsc's %s: %w", SidecarDir, err)
	}
	build.digest += digests
	// A release that lacks a flag refuses the whole command line.
	r.exactExports = exec.Command(path, exactTimesFlag, "--version").Run() == nil
	return r, build, nil
}

const exactTimesFlag = "--tar-timestamp-resolution=nanoseconds"

// Sidecars lists the paths of the programs that belong to a runsc. An older release has none.
func Sidecars(runsc string) (paths []string, err error) {
	if runsc, err = filepath.EvalSymlinks(runsc); err != nil {
		return nil, err
	}
	dir := filepath.Join(filepath.Dir(runsc), SidecarDir)
	entries, err := os.ReadDir(dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if !entry.IsDir() && entry.Name() != parkingSidecar {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths, err
}

// linkSidecars fills r.sidecars, and returns the digests of what it holds.
func (r *runsc) linkSidecars() (digests string, err error) {
	paths, err := Sidecars(r.path)
	if err == nil {
		err = errors.Join(os.RemoveAll(r.sidecars), os.Mkdir(r.sidecars, 0o700))
	}
	for _, path := range paths {
		sum, digestErr := digest(path)
		digests += " " + sum
		err = errors.Join(err, digestErr, os.Symlink(path, filepath.Join(r.sidecars, filepath.Base(path))))
	}
	return digests, err
}

func (*runsc) cgroup(parent, id string) (*cgroup.Group, error) { return cgroup.Locate(parent, id) }

// start makes a sandbox with one run of runsc.
func (r *runsc) start(ctx context.Context, b *gvisorSandbox, l launch) error {
	if err := becomeSubreaper(); err != nil {
		return err
	}
	// runsc shows the guest the limit that it finds. So that is the guest's memory, until a hook raises it
	// before anything is loaded.
	group, limits := b.record.Cgroup, hostLimits(l.spec)
	limits.MemoryBytes = int64(l.spec.Shape.MemoryMB) << 20
	if err := group.Create(limits); err != nil {
		return err
	}
	defer cgroup.EaseMoves()() // Its first move holds the lock that making a group needs.
	// runsc can count processes only together with threads.
	config := bundle(l.spec, l.root, l.spec.Shape.Processes)
	config.Linux.CgroupsPath = group.Path
	config.Process.OOMScoreAdj = new(0) // Nomad's own unit would pass on its immunity.
	config.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{
		Path: "/bin/sh",
		Args: []string{"sh", "-c", `echo "$1" >"$2"`, "sh", strconv.FormatInt(hostMemory(l.spec.Shape), 10), group.MemoryLimitFile()},
	}}}
	if err := state.WriteJSON(b.Path("config.json"), config); err != nil {
		return err
	}
	verb := []string{"run"}
	if l.snapshot != "" {
		// In the background, a failure to read the pages would come in the middle of a lease.
		verb = []string{"restore", "--background=false", "--image-path=" + l.snapshot}
	}
	cmd := r.command(ctx, b, slices.Concat(r.startFlags(l.spec), verb, []string{"--detach", "--bundle=" + b.Dir})...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = l.stdin, l.stdout, b.stderr
	if err := b.run(ctx, cmd); err != nil {
		return err
	}
	if err := b.findProcesses(); err != nil {
		return err
	}
	return b.checkDevices()
}

func (r *runsc) startFlags(spec sandbox.Spec) []string {
	flags := []string{
		"--platform=" + r.platform, "--network=none", "--host-uds=none", "--host-fifo=none", "--allow-suid", "--host-settings=ignore",
		// It widens the sentry's seccomp filter, so no other sandbox has it.
		"--nvproxy=" + strconv.FormatBool(len(spec.GPUs) > 0),
		fmt.Sprintf("--overlay2=root:dir=%s,size=%dm", workDir, spec.Shape.DiskMB),
		// Restore has compared what matters. The cgroup, the hook and the sources of mounts differ by design.
		"--restore-spec-validation=ignore",
		// The sentry's own log stays off, since the guest could fill it.
		"--panic-log=" + panicLog, "--traceback=single", "--final-metrics-log=" + protocol.ExitMark,
		"--debug-log=" + goferLog, "--debug-command=gofer",
	}
	if r.exactExports {
		flags = append(flags, exactTimesFlag)
	}
	return flags
}

// findProcesses takes hold of the two processes that runsc has left running.
func (b *gvisorSandbox) findProcesses() error {
	data, err := os.ReadFile(b.Path(fmt.Sprintf("%s_sandbox:%[1]s.state", b.ID)))
	if err != nil {
		return fmt.Errorf("read runsc's state: %w", err)
	}
	var status struct {
		GoferPid int
		Sandbox  struct{ Pid int }
	}
	if err := json.Unmarshal(data, &status); err != nil {
		return fmt.Errorf("read runsc's state: %w", err)
	}
	// Both are our children now, so their pids cannot have passed to others.
	if err := b.takeSentry(status.Sandbox.Pid); err != nil {
		return err
	}
	if b.gofer, err = pidfd.Open(status.GoferPid); err != nil {
		return fmt.Errorf("find the gofer: %w", err)
	}
	b.record.Gofer = b.gofer.Identity()
	// The log is the only file that the gofer writes: the sentry writes to mounts by itself.
	if err := unix.Prlimit(status.GoferPid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: goferLogBytes, Max: goferLogBytes}, nil); err != nil {
		return fmt.Errorf("bound the gofer's log: %w", err)
	}
	return nil
}

func (r *runsc) checkpoint(ctx context.Context, b *gvisorSandbox, dir string) error {
	return b.run(ctx, r.command(ctx, b, "checkpoint", "--leave-running", "--compression=none", "--image-path="+dir))
}

func runscSocket(b *gvisorSandbox) string { return b.Path("runsc-" + b.ID + ".sock") }

// pause calls the sentry's control socket, which is fifty times quicker than starting runsc.
//
// The sentry counts pauses and cannot be asked for the count, so a mark on disk tells the next process.
// Should we die between the mark and the call, the mark is there without a pause, and Adopt's resume
// crashes the sentry. That counts as the platform's fault, whereas a guest left frozen would be blamed itself.
func (*runsc) pause(ctx context.Context, b *gvisorSandbox) error {
	if _, err := os.Stat(b.Path(pausedMark)); err == nil {
		return nil
	}
	if err := os.WriteFile(b.Path(pausedMark), nil, 0o600); err != nil {
		return err
	}
	return callSentry(ctx, runscSocket(b), "containerManager.Pause")
}

func (*runsc) resume(ctx context.Context, b *gvisorSandbox) error {
	// A driver of an earlier release has stopped the sentries of its idle sandboxes.
	if err := state.Signal(b.sentry, unix.SIGCONT); err != nil {
		return err
	}
	if _, err := os.Stat(b.Path(pausedMark)); err != nil {
		return nil
	}
	// If we die before the mark is gone, the next resume is one too many, as above.
	if err := callSentry(ctx, runscSocket(b), "containerManager.Resume"); err != nil {
		return err
	}
	return os.Remove(b.Path(pausedMark))
}

// command prepares a run of runsc on a sandbox, to be given to run. The id is added as the last argument.
func (r *runsc) command(ctx context.Context, b *gvisorSandbox, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, r.path, slices.Concat([]string{"--root=" + workDir, "--log=" + runscLog}, args, []string{b.ID})...)
	cmd.Dir = b.Dir
	// The gofer would inherit our environment, with any secret in it.
	cmd.Env = []string{"GVISOR_SIDECAR_BINARIES_DIR=" + r.sidecars}
	// A runsc that outlived us could make anew what the next process has just removed.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	return cmd
}

func (b *gvisorSandbox) run(ctx context.Context, cmd *exec.Cmd) error {
	// Pdeathsig goes by the thread that forked, which must therefore last.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = os.Truncate(b.Path(runscLog), 0)
	err := cmd.Run()
	if err == nil {
		return nil
	}
	if cmd.Process != nil {
		reapGroup(cmd.Process.Pid)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	// The log holds JSON objects, and the first is nearest to the cause.
	var entry struct{ Msg string }
	if json.NewDecoder(bytes.NewReader(b.head(runscLog))).Decode(&entry) == nil {
		err = errors.New(state.OneLine(entry.Msg))
	}
	if crash := b.head(panicLog); len(crash) > 0 {
		return fmt.Errorf("runsc: %w; the sentry said: %s", err, state.OneLine(string(crash)))
	}
	return fmt.Errorf("runsc: %w", err)
}

var becomeSubreaper = sync.OnceValue(func() error {
	return os.NewSyscallError("become a subreaper", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
})

// reapGroup reaps what a runsc that was killed has left us in its process group, such as the hook.
func reapGroup(pgid int) {
	for {
		if _, err := unix.Wait4(-pgid, nil, unix.WALL, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// cleanUp reaps the sentry and gofer of a failed start, whose pids runsc never told. A dead process
// is in no cgroup, so they are known by being dead children of this process that were PID 1 of a namespace.
// That may catch another sandbox's, which does no harm: nothing reads their exit status.
func (*runsc) cleanUp(ctx context.Context) error {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return err
	}
	parent := fmt.Sprintf("\nPPid:\t%d\n", os.Getpid())
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		data, _ := os.ReadFile("/proc/" + entry.Name() + "/status") // It may have gone.
		status := string(data)
		// A process has no VmSize from the moment that it begins to exit.
		if !strings.Contains(status, parent) || !strings.Contains(status, fmt.Sprintf("\nNSpid:\t%d\t1\n", pid)) || strings.Contains(status, "\nVmSize:") {
			continue
		}
		p, err := pidfd.Open(pid)
		if err == nil {
			err = p.Wait(ctx)
			p.Close()
		}
		if err != nil && !errors.Is(err, pidfd.ErrGone) {
			return err
		}
	}
	return nil
}
