// Package provision makes real machines a cluster. Configure writes one machine's configuration.
// Bootstrap, on the first server, prepares Vault and the ACLs and writes what other machines join with.
package provision

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/internal/atomicfile"
)

// Where things lie on a machine. deploy/provision.sh and the units in deploy/systemd agree with these.
const (
	ConfigDir = "/etc/paddock"
	StateDir  = "/var/lib/paddock"
	PluginDir = "/usr/lib/paddock/plugins"
	// ClusterDir, on the first server, has every secret of the cluster.
	ClusterDir = ConfigDir + "/cluster"
	JoinDir    = ClusterDir + "/join"

	tlsDir = ConfigDir + "/tls"
	caFile = tlsDir + "/ca.pem"
)

const (
	nomadHTTPPort, nomadRPCPort, nomadSerfPort    = 4646, 4647, 4648
	consulHTTPPort, consulRPCPort, consulSerfPort = 8500, 8300, 8301
	vaultPort                                     = 8200
	apiPort, driverPort, driverMetricsPort        = 4680, 4681, 4682
	minJobPort, maxJobPort                        = 20000, 32000

	localConsul = "127.0.0.1:8500"

	// formatVersion is that of the cluster's record and of join files.
	formatVersion = 1
)

func hostPort(host string, port int) string { return fmt.Sprintf("%s:%d", host, port) }

func https(host string, port int) string { return "https://" + hostPort(host, port) }

// root is the absolute directory that stands for "/".
type root string

func newRoot(dir string) (root, error) {
	if dir == "" {
		return "/", nil
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return root(dir), checkText("--root", dir)
}

func (r root) path(names ...string) string {
	return filepath.Join(append([]string{string(r)}, names...)...)
}

// writeAll writes files by their names under the root, and returns their paths. Only a CA's certificate is for all to read.
func (r root) writeAll(files map[string][]byte) (paths []string, _ error) {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		mode := fs.FileMode(0o600)
		if name == caFile {
			mode = 0o644
		}
		if err := writeFile(r.path(name), files[name], mode); err != nil {
			return nil, err
		}
		paths = append(paths, r.path(name))
	}
	return paths, nil
}

// writeFile replaces a file, and makes its directory if need be.
func writeFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(path, data, mode)
}

func writeRecord(path string, record any) error {
	data, err := json.MarshalIndent(record, "", "  ")
	if err != nil {
		return err
	}
	return writeFile(path, append(data, '\n'), 0o600)
}

// readRecord reads a file of writeRecord, which must be of the given kind.
func readRecord(path, kind string, record any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var head struct {
		Version int    `json:"version"`
		Kind    string `json:"kind"`
	}
	if err := json.Unmarshal(data, &head); err != nil || head.Kind != kind {
		return fmt.Errorf("%s is damaged, or is no %s file", path, kind)
	}
	if head.Version != formatVersion {
		return fmt.Errorf("%s has version %d, and this program reads version %d: upgrade it", path, head.Version, formatVersion)
	}
	if err := json.Unmarshal(data, record); err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

// inQuotes escapes what a shell and systemd both give a meaning to between double quotes.
var inQuotes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "$", `\$`, "`", "\\`")

// envFile writes each variable on a line that starts with prefix: "export " for a shell, nothing for systemd.
func envFile(prefix string, variables map[string]string) []byte {
	var file bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		fmt.Fprintf(&file, "%s%s=\"%s\"\n", prefix, name, inQuotes.Replace(variables[name]))
	}
	return file.Bytes()
}
