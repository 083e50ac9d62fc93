package devcluster

import (
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/gofrs/flock"

	"github.com/paddock-rl/paddock/internal/agentconfig"
	"github.com/paddock-rl/paddock/internal/atomicfile"
)

// What a cluster's directory holds.
const (
	// Kept from one cluster to the next.
	stateFile   = "paddock-dev.json"
	cachesDir   = "caches"
	certsDir    = "certs"
	consulDir   = "consul"
	storeDir    = "store"
	runtimesDir = "runtimes"
	volumesDir  = "volumes"

	// Kept until the next cluster starts.
	logsDir = "logs"

	// There only while a cluster runs, or after it was killed.
	envFile = "env"
	runDir  = "run"

	binDir     = runDir + "/bin"
	nodesDir   = runDir + "/nodes"
	socketsDir = runDir + "/sockets"

	socketsPrefix = "paddock-dev-sockets-"
	stateVersion  = 1
)

// state is the content of stateFile, which also marks the directory as a cluster's.
type state struct {
	Version    int    `json:"version"`
	Token      string `json:"token"`
	ConsulPort int    `json:"consul_port,omitempty"`
	// BaseDigest is the template in the store that was imported from BaseRoot.
	BaseRoot   string `json:"base_root,omitempty"`
	BaseDigest string `json:"base_digest,omitempty"`
}

// directory is a cluster's directory, locked until close.
type directory struct {
	path  string
	lock  *flock.Flock
	state state
}

func openDirectory(path string) (*directory, error) {
	path, err := resolve(path)
	if err != nil {
		return nil, err
	}
	d := &directory{path: path, lock: flock.New(path, flock.SetFlag(os.O_RDONLY))}
	locked, err := d.lock.TryLock()
	if err == nil && !locked {
		err = fmt.Errorf("another cluster is running in %s: stop it, or choose another directory", path)
	}
	if err == nil {
		err = d.load()
	}
	if err == nil {
		err = d.removeEnv()
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

// resolve makes the directory, and returns the one name under which the kernel lists its mounts.
func resolve(path string) (string, error) {
	if path == "" {
		return "", errors.New("name a directory for the cluster")
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if err := checkName(path); err != nil {
		return "", err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return "", fmt.Errorf("make the cluster's directory: %w", err)
	}
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return "", err
	}
	return path, checkName(path)
}

// checkName refuses what PATH and configuration files have no way to hold.
func checkName(path string) error {
	if !utf8.ValidString(path) || strings.ContainsFunc(path, func(r rune) bool { return r == ':' || unicode.IsControl(r) }) {
		return fmt.Errorf("the directory %q must be named in UTF-8, with no colon or control character", path)
	}
	return nil
}

func (d *directory) join(names ...string) string {
	return filepath.Join(append([]string{d.path}, names...)...)
}

func (d *directory) close() {
	_ = d.lock.Close()
}

func (d *directory) load() error {
	data, err := os.ReadFile(d.join(stateFile))
	if errors.Is(err, fs.ErrNotExist) {
		return d.claim()
	} else if err != nil {
		return err
	}
	if err := json.Unmarshal(data, &d.state); err != nil {
		return fmt.Errorf("%s is damaged (%w): choose another directory", d.join(stateFile), err)
	}
	if d.state.Version != stateVersion {
		return fmt.Errorf("%s has version %d, and this program reads version %d: choose another directory",
			d.join(stateFile), d.state.Version, stateVersion)
	}
	return nil
}

// claim makes the directory a cluster's, unless it has files that a cluster would overwrite.
func (d *directory) claim() error {
	for _, name := range []string{cachesDir, certsDir, consulDir, storeDir, runtimesDir, volumesDir, logsDir, envFile, runDir} {
		if _, err := os.Lstat(d.join(name)); err == nil {
			return fmt.Errorf("%s was not made by a Paddock cluster, which would overwrite it: choose another directory", d.join(name))
		}
	}
	secret := make([]byte, 20)
	_, _ = rand.Read(secret) // never fails
	d.state = state{Version: stateVersion, Token: "pdk_" + hex.EncodeToString(secret)}
	return d.save()
}

func (d *directory) save() error {
	data, err := json.MarshalIndent(d.state, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(d.join(stateFile), append(data, '\n'), 0o600)
}

func (d *directory) removeEnv() error {
	if err := os.Remove(d.join(envFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// prepare lays the directory out for a new cluster, with links to the programs that it runs.
func (d *directory) prepare(programs map[string]string) error {
	if err := os.RemoveAll(d.join(logsDir)); err != nil {
		return err
	}
	for _, name := range []string{cachesDir, certsDir, consulDir, storeDir, runtimesDir, volumesDir, logsDir, binDir, nodesDir} {
		if err := os.MkdirAll(d.join(name), 0o700); err != nil {
			return err
		}
	}
	for name, path := range programs {
		if name == agentconfig.PluginFile {
			continue // each node has a directory of plugins
		}
		if err := os.Symlink(path, d.join(binDir, name)); err != nil {
			return err
		}
	}
	// The path of a plugin's socket may have only 107 bytes, so these live elsewhere. The link comes
	// first, so that the next cluster finds them at whatever point this one is killed.
	sockets := "/tmp/" + socketsPrefix + strings.ToLower(rand.Text()[:12])
	if err := os.Symlink(sockets, d.join(socketsDir)); err != nil {
		return err
	}
	return os.Mkdir(sockets, 0o700)
}

// keptPaths maps what a node keeps between clusters to where it lies while one runs. Removing its
// unpacked templates would take most of a stop, and unpacking them again much of a start. Its
// trajectories are those that it has yet to send.
func (d *directory) keptPaths(node string) map[string]string {
	return map[string]string{
		d.join(cachesDir, node):                 d.join(nodesDir, node, nodeStateDir, "cache"),
		d.join(cachesDir, node+"-trajectories"): d.join(nodesDir, node, nodeStateDir, "trajectories"),
	}
}

func (d *directory) restoreKept(node string) error {
	for kept, live := range d.keptPaths(node) {
		if err := os.MkdirAll(filepath.Dir(live), 0o700); err != nil {
			return err
		}
		if err := os.Rename(kept, live); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// removeRun removes all that only a running cluster needs. Nothing may be mounted in it.
func (d *directory) removeRun() error {
	for _, node := range entryNames(d.join(nodesDir)) {
		for kept, live := range d.keptPaths(node) {
			_ = os.Rename(live, kept) // else it goes with the rest
		}
	}
	if sockets, err := os.Readlink(d.join(socketsDir)); err == nil && strings.HasPrefix(filepath.Base(sockets), socketsPrefix) {
		if err := os.RemoveAll(sockets); err != nil {
			return err
		}
	}
	return os.RemoveAll(d.join(runDir))
}
