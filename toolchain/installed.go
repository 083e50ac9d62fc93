package toolchain

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// packagedDir is where the .deb and the archive keep what is not a command, seen from the directory of paddock.
const packagedDir = "../lib/paddock"

// FindOwn returns the path of one of Paddock's own programs. It looks in dir, which is that of paddock,
// then where a package has the driver, and then on PATH.
func FindOwn(dir, name string) (string, error) {
	for _, candidate := range []string{filepath.Join(dir, name), filepath.Join(dir, packagedDir, "plugins", name), name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is neither in %s nor on PATH: run `make build`, or install it as you did paddock", name, dir)
}

// packagedRunsc returns the runsc that came in one package with this program, if there is one.
func packagedRunsc() (string, bool) {
	self, err := os.Executable()
	if err != nil {
		return "", false
	}
	path, err := exec.LookPath(filepath.Join(filepath.Dir(self), packagedDir, "runsc"))
	return path, err == nil
}
