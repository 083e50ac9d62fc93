package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

var (
	// lastingKeys are the records of a cluster that has a store, nodes, a template and the name of a pool, and runs nothing.
	lastingKeys = regexp.MustCompile(`^paddock/(leader$|store=$|nodes/|pools/|templates/)`)
	// lastingFiles are those of a driver that runs nothing: its identity, its runtimes' parts, and caches that have a bound.
	lastingFiles = regexp.MustCompile(`^(lock|node\.json|lost\+found|tasks|leases|trajectories|usage(/.*)?|disks(/.*)?|cache(/.*)?|starts(/.*)?|snapshots(/boot-[^/]+)?|` +
		`(gvisor|qemu)(/[^/]+(/(busy|sandboxes|roots|agents(/.*)?|boot(/.*)?))?)?)$`)
	sandboxCgroups = regexp.MustCompile(`/(paddock/[0-9a-f]+-)`)
)

// checkLeftovers first looks at the idle pool, since stopping its slots would take their leases with them.
func (r *run) checkLeftovers(ctx context.Context, host *footprint) error {
	err := await(ctx, func(ctx context.Context) error {
		errs := []error{r.checkIdle(ctx)}
		for _, n := range r.cluster.Nodes {
			errs = append(errs, none("leases on "+n.Name, names(filepath.Join(n.StateDir, "leases"))))
		}
		return errors.Join(errs...)
	})
	if err != nil {
		r.journal.fail("after the last release: %v", err)
	}
	if _, _, err := r.nomad.Jobs().Deregister(pool, true, writing(ctx)); err != nil {
		return fmt.Errorf("stop the pool's job: %w", err)
	}
	for slot := range r.slotLogs {
		host.cgroups = append(host.cgroups, slot.alloc)
	}
	err = await(ctx, func(ctx context.Context) error {
		// Until its collection an allocation has Nomad's own mounts, and the driver keeps its record.
		if err := r.nomad.System().GarbageCollect(); err != nil {
			return err
		}
		if err := host.checkKeys(ctx); err != nil {
			return err
		}
		return host.checkBare()
	})
	if err != nil {
		r.journal.fail("after the pool's job stopped: %v", err)
	}
	return ctx.Err()
}

// footprint finds what a cluster has on the host, apart from what other clusters have there.
type footprint struct {
	cluster *devcluster.Cluster
	// cgroups has the beginnings of its cgroups' names.
	cgroups []string
	// forks has the ids of the snapshots that checkKeys last let stay. Their nodes keep their files as long.
	forks []string
}

// learn finds how the names of the sandboxes' cgroups begin. It fails if the checks would be blind to sandboxes.
func (f *footprint) learn() error {
	for pid := range f.processes() {
		text, _ := os.ReadFile("/proc/" + pid + "/cgroup")
		if match := sandboxCgroups.FindSubmatch(text); match != nil && !slices.Contains(f.cgroups, string(match[1])) {
			f.cgroups = append(f.cgroups, string(match[1]))
		}
	}
	if mounts, err := f.mounts(); err != nil || len(mounts) <= nodes || len(f.cgroups) != nodes {
		return errors.Join(fmt.Errorf("a warm pool shows only the mounts %q and the cgroups %q", mounts, f.cgroups), err)
	}
	return nil
}

// processes returns the program of each, by pid.
func (f *footprint) processes() map[string]string {
	found := map[string]string{}
	for _, pid := range names("/proc") {
		args, _ := os.ReadFile("/proc/" + pid + "/cmdline")
		env, _ := os.ReadFile("/proc/" + pid + "/environ")
		if text := string(args) + string(env); strings.Contains(text, f.cluster.Dir+"/") {
			program, _, _ := strings.Cut(text, "\x00")
			found[pid] = filepath.Base(program)
		}
	}
	return found
}

func (f *footprint) mounts() (points []string, err error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(f.cluster.Dir))
	for _, mount := range mounts {
		points = append(points, mount.Mountpoint)
	}
	return points, err
}

// findCgroups returns the cluster's cgroups.
func (f *footprint) findCgroups() (found []string) {
	ofCluster := func(path string) bool {
		return slices.ContainsFunc(f.cgroups, func(name string) bool { return strings.Contains(path, "/"+name) })
	}
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && ofCluster(path) {
			found = append(found, path)
		}
		return nil // others remove theirs as we look
	})
	return found
}

func (f *footprint) checkKeys(ctx context.Context) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+f.cluster.ConsulAddr+"/v1/kv/?recurse", nil)
	if err != nil {
		return err
	}
	resp, err := directClient.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	var entries []struct {
		Key   string
		Value []byte
	}
	if err := json.NewDecoder(resp.Body).Decode(&entries); err != nil {
		return fmt.Errorf("list Consul's keys: %w", err)
	}
	var keys []string
	f.forks = nil
	for _, entry := range entries {
		if id := keptForFork(entry.Value); id != "" {
			f.forks = append(f.forks, id)
		} else if !lastingKeys.MatchString(entry.Key) {
			keys = append(keys, entry.Key)
		}
	}
	return none("keys in Consul", keys)
}

// keptForFork returns the id in the record of a fork's snapshot that is not yet due to go, or else "". Such a
// snapshot stays for some minutes if a fault kept the allocator from saying that the fork was over.
func keptForFork(value []byte) string {
	var record struct {
		Snapshot struct {
			ID     string
			Hidden bool
		}
		KeepUntil time.Time `json:"keep_until"`
	}
	if json.Unmarshal(value, &record) != nil || !record.Snapshot.Hidden || time.Now().After(record.KeepUntil) {
		return ""
	}
	return record.Snapshot.ID
}

// checkBare passes for a cluster that runs, with nothing in it but its servers, clients and drivers.
func (f *footprint) checkBare() error {
	mounts, err := f.mounts()
	var processes, files []string
	count := map[string]int{}
	allowed := map[string]int{"consul": 1, "vault": 1, "paddock": 2, "nomad": 1 + nodes, agentconfig.PluginFile: nodes}
	for pid, program := range f.processes() {
		count[program]++
		if count[program] > allowed[program] {
			processes = append(processes, program+" "+pid)
		}
	}
	for _, n := range f.cluster.Nodes {
		mounts = slices.DeleteFunc(mounts, func(point string) bool { return point == n.StateDir })
		_ = fs.WalkDir(os.DirFS(n.StateDir), ".", func(path string, _ fs.DirEntry, _ error) error {
			ofFork := slices.ContainsFunc(f.forks, func(id string) bool { return strings.Contains(path, "/"+id+"-") })
			if path != "." && !ofFork && !lastingFiles.MatchString(path) {
				files = append(files, n.Name+":"+path)
			}
			if filepath.Dir(path) == "cache/layers" {
				return fs.SkipDir
			}
			return nil
		})
	}
	return errors.Join(err, none("processes", processes), none("mounts", mounts), none("cgroups", f.findCgroups()), none("files", files))
}

// checkGone passes for a cluster that has stopped.
func (f *footprint) checkGone(context.Context) error {
	mounts, err := f.mounts()
	var processes, devices []string
	for pid, program := range f.processes() {
		processes = append(processes, program+" "+pid)
	}
	for _, name := range names("/sys/block") {
		if file, _ := os.ReadFile("/sys/block/" + name + "/loop/backing_file"); strings.HasPrefix(string(file), f.cluster.Dir+"/") {
			devices = append(devices, name)
		}
	}
	addrs, _ := net.InterfaceAddrs()
	for _, addr := range addrs {
		if strings.HasPrefix(addr.String(), f.cluster.Host+"/") {
			devices = append(devices, addr.String())
		}
	}
	return errors.Join(err, none("processes", processes), none("mounts", mounts), none("cgroups", f.findCgroups()),
		none("devices", devices), none("files", names(filepath.Join(f.cluster.Dir, "run"))))
}

func none(what string, left []string) error {
	if len(left) == 0 {
		return nil
	}
	return fmt.Errorf("%d %s are left, such as %q", len(left), what, left[:min(len(left), 8)])
}

// names is empty for a directory that cannot be read.
func names(dir string) (found []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		found = append(found, entry.Name())
	}
	return found
}
