package toolchain

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// bootstrap installs the host's release of Debian, with basePackages, in root.
// It returns errNoDebian before it has touched root.
func (c Cache) bootstrap(ctx context.Context, root, scratch, aptConf string) error {
	codename, err := hostCodename()
	if err != nil {
		return err
	}
	c.say("Bootstrapping the base root (Debian %s) from this host's apt sources (about a minute)", codename)

	apt := privateApt{dir: scratch}
	sources, err := apt.debianSources(ctx, codename)
	if err != nil {
		return err
	}
	mmdebstrap, err := apt.mmdebstrap(ctx)
	if err != nil {
		return err
	}
	// These go in files because they may hold passwords, which every user could read in arguments.
	aptConf += `Dir::Etc::netrc "/etc/apt/auth.conf";
Dir::Etc::netrcparts "/etc/apt/auth.conf.d";
APT::Sandbox::User "root";
`
	confFile, sourcesFile := filepath.Join(scratch, "apt.conf"), filepath.Join(scratch, "debian.list")
	if err := errors.Join(os.WriteFile(confFile, []byte(aptConf), 0o600), os.WriteFile(sourcesFile, []byte(sources), 0o600)); err != nil {
		return err
	}
	cmd := isolated(ctx, mmdebstrap, "--mode=root", "--variant=apt", "--format=directory", "--aptopt="+confFile,
		"--include="+strings.Join(basePackages, ","), codename, root, sourcesFile)
	cmd.Env = installEnv()
	return run(ctx, cmd)
}

// mmdebstrap returns the host's copy of that Perl script, or else unpacks one without installing it.
func (a privateApt) mmdebstrap(ctx context.Context) (string, error) {
	if path, err := exec.LookPath("mmdebstrap"); err == nil {
		return path, nil
	}
	if _, err := a.get(ctx, "download", "mmdebstrap"); err != nil {
		return "", err
	}
	if _, err := a.run(ctx, "/bin/sh", "-c", "dpkg-deb --extract mmdebstrap_*.deb mmdebstrap"); err != nil {
		return "", err
	}
	path := filepath.Join(a.dir, "mmdebstrap/usr/bin/mmdebstrap")
	if run(ctx, command(ctx, path, "--version")) == nil {
		return path, nil
	}
	// The smallest hosts have perl-base alone, which lacks modules that the script needs.
	if _, err := a.get(ctx, "install", "--yes", "--no-install-recommends", "perl"); err != nil {
		return "", fmt.Errorf("install perl, which mmdebstrap needs: %w", err)
	}
	return path, nil
}
