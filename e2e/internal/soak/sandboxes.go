package soak

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-rl/paddock/internal/sandbox/procstat"
)

const sentryProgram = "paddock-sentry"

// sandbox is a gVisor sandbox as the host sees it.
type sandbox struct {
	sentry process
	// stubs are the sentry's descendants, in which the guest's processes run.
	stubs []process
}

type process struct {
	pid, parent int
	program     string
	runnable    bool
}

// readProcess takes the directory of a process or a thread. It returns the zero value for one that has ended.
func readProcess(dir string) process {
	stat, _ := procstat.Read(dir)
	return process{pid: stat.PID, parent: stat.Parent, program: stat.Program, runnable: stat.State == 'R'}
}

func (p process) dir() string { return "/proc/" + strconv.Itoa(p.pid) }

// sandboxes returns those of the run's own cluster, by id.
func (r *run) sandboxes() map[string]sandbox {
	all, children := map[int]process{}, map[int][]process{}
	for _, pid := range names("/proc") {
		if p := readProcess("/proc/" + pid); p.program == sentryProgram {
			all[p.pid] = p
			children[p.parent] = append(children[p.parent], p)
		}
	}
	found := map[string]sandbox{}
	for _, p := range all {
		if _, stub := all[p.parent]; stub {
			continue
		}
		// A sentry's last argument is its sandbox's directory.
		text, _ := os.ReadFile(p.dir() + "/cmdline")
		args := strings.Split(strings.TrimRight(string(text), "\x00"), "\x00")
		dir := args[len(args)-1]
		if !strings.HasPrefix(dir, r.cluster.Dir+"/") {
			continue
		}
		stubs := children[p.pid]
		for i := 0; i < len(stubs); i++ {
			stubs = append(stubs, children[stubs[i].pid]...)
		}
		found[filepath.Base(dir)] = sandbox{p, stubs}
	}
	return found
}

func (r *run) countRunnable() (n int) {
	for _, s := range r.sandboxes() {
		if s.runnable() {
			n++
		}
	}
	return n
}

// runnable says whether any of its threads has a CPU, or waits for one.
func (s sandbox) runnable() bool {
	if slices.ContainsFunc(s.stubs, func(p process) bool { return p.runnable }) {
		return true
	}
	threads := s.sentry.dir() + "/task/"
	return slices.ContainsFunc(names(threads), func(thread string) bool { return readProcess(threads + thread).runnable })
}
