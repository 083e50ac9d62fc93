package agent

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// maxArg is the longest argument that Linux takes.
	maxArg = 128<<10 - 1
)

var posixShells = []string{"bash", "sh", "dash", "ash", "ksh", "mksh", "zsh"}

var errNoProgram = errors.New("command not found")

// program is a Command with its user, environment and executable looked up.
type program struct {
	path      string
	argv, env []string
	dir       string
	user      account
	// script says that the last of argv is a script for the shell before it.
	script bool
	// secret says that the script is to reach the shell by another way.
	secret  bool
	ambient []uintptr
}

func resolveProgram(spec guest.Command) (*program, error) {
	who, err := lookUpUser(spec.User)
	if err != nil {
		return nil, err
	}
	p := &program{argv: spec.Argv, dir: filepath.Join("/", spec.Dir), user: who}
	env := []string{"PATH=" + defaultPath, "HOME=" + who.home, "USER=" + who.name}
	if spec.TTY != nil {
		env = append(env, "TERM=xterm")
	}
	if spec.Login {
		env = append(env, "LOGNAME="+who.name)
		if info, err := os.Stat(who.home); spec.Dir == "" && err == nil && info.IsDir() {
			p.dir = who.home
		}
	}
	var search string
	p.env, search = mergeEnv(append(env, spec.Env...))
	if spec.Script != "" || len(spec.Argv) == 0 {
		shell := spec.Shell
		if len(shell) == 0 {
			p.path, shell, err = defaultShell(search, p.dir)
		}
		p.argv, p.script = append(slices.Clone(shell), spec.Script), true
		p.secret = spec.Secret && slices.Contains(posixShells, filepath.Base(p.argv[0]))
	}
	if p.path == "" && err == nil {
		p.path, err = lookPath(p.argv[0], search, p.dir)
	}
	return p, err
}

// mergeEnv keeps the last entry of each key, and also returns the value of PATH.
func mergeEnv(entries []string) (env []string, path string) {
	at := make(map[string]int, len(entries))
	for _, entry := range entries {
		key, value, _ := strings.Cut(entry, "=")
		if key == "PATH" {
			path = value
		}
		if i, seen := at[key]; seen {
			env[i] = entry
		} else {
			at[key] = len(env)
			env = append(env, entry)
		}
	}
	return env, path
}

// defaultShell also looks beyond the command's PATH, which is meant for the script.
func defaultShell(search, dir string) (path string, argv []string, err error) {
	for _, name := range []string{"bash", "sh"} {
		if path, err = lookPath(name, search+":/usr/bin:/bin", dir); err == nil {
			return path, []string{name, "-c"}, nil
		}
	}
	return "", nil, fmt.Errorf("no bash or sh to run the script; give argv instead: %w", errNoProgram)
}

// lookPath finds name as a shell in dir would. It prefers an executable, and otherwise settles for
// a file that will fail with a better message than "not found".
func lookPath(name, search, dir string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	var fallback string
	for entry := range strings.SplitSeq(search, ":") {
		if !filepath.IsAbs(entry) {
			entry = dir + "/" + entry
		}
		path := entry + "/" + name
		var info syscall.Stat_t
		if syscall.Stat(path, &info) != nil || info.Mode&syscall.S_IFMT != syscall.S_IFREG {
			continue
		}
		if info.Mode&0o111 != 0 {
			return path, nil
		}
		fallback = cmp.Or(fallback, path)
	}
	if fallback == "" {
		return "", fmt.Errorf("%s: %w", name, errNoProgram)
	}
	return fallback, nil
}

// start forks the program as the leader of a new session, with files as its first descriptors.
func (p *program) start(group *cgroup, files []uintptr, terminal bool) (int, error) {
	attr := &syscall.ProcAttr{Dir: p.dir, Env: p.env, Files: files, Sys: &syscall.SysProcAttr{
		Setsid:      true,
		Setctty:     terminal,
		Credential:  &syscall.Credential{Uid: uint32(p.user.uid), Gid: uint32(p.user.gid), Groups: p.user.groups},
		AmbientCaps: p.ambient,
	}}
	argv := p.argv
	if p.secret {
		argv, attr.Env = hideScript(p.argv, p.env)
	}
	pid, err := group.forkExec(p.path, argv, attr)
	// gVisor calls a long argument a long name.
	if errors.Is(err, syscall.E2BIG) || errors.Is(err, syscall.ENAMETOOLONG) {
		if err := p.checkLengths(); err != nil {
			return 0, err
		}
		if p.script && !p.secret {
			pid, err = group.forkExec(p.path, splitScript(p.argv), attr)
		}
	}
	if err == nil {
		return pid, nil
	}
	// The child does not say which of its steps failed.
	if _, dirErr := os.Stat(p.dir + "/."); dirErr != nil {
		return 0, fmt.Errorf("cannot enter the directory %s: %s", p.dir, errors.Unwrap(dirErr).Error())
	}
	return 0, fmt.Errorf("%s: %w", p.argv[0], err)
}

// checkLengths names an argument or a variable that is too long for the kernel. A script can be split.
func (p *program) checkLengths() error {
	const tooLong = "%s has %d bytes, and Linux takes at most %d in one; pass it in a file or on stdin"
	for i, arg := range p.argv {
		if len(arg) > maxArg && (!p.script || i < len(p.argv)-1) {
			return fmt.Errorf(tooLong, fmt.Sprintf("the argument argv[%d]", i), len(arg), maxArg)
		}
	}
	for _, entry := range p.env {
		if name, _, _ := strings.Cut(entry, "="); len(entry) > maxArg {
			return fmt.Errorf(tooLong, fmt.Sprintf("the variable %.60q", name), len(entry), maxArg)
		}
	}
	return nil
}

// splitScript hands a POSIX shell its script in pieces, which needs neither a file nor stdin.
func splitScript(argv []string) []string {
	shell, script := argv[:len(argv)-1], argv[len(argv)-1]
	var join strings.Builder
	var pieces []string
	for at := 0; at < len(script); at += maxArg {
		pieces = append(pieces, script[at:min(at+maxArg, len(script))])
		fmt.Fprintf(&join, "${%d}", len(pieces))
	}
	return slices.Concat(shell, []string{`eval "set --; ` + join.String() + `"`, shell[0]}, pieces)
}

// hideScript moves a POSIX shell's script from its arguments into variables, which are unset before it runs. That takes
// no file, which the guest could swap, and no other program. A shell that has lost a variable fails, and runs nothing.
func hideScript(argv, env []string) (hiddenArgv, hiddenEnv []string) {
	const pieceSize = maxArg - 64
	shell, script := argv[:len(argv)-1], argv[len(argv)-1]
	hiddenEnv = slices.Clone(env)
	var names, values strings.Builder
	for at := 0; at == 0 || at < len(script); at += pieceSize {
		name := "PADDOCK_SCRIPT_" + strconv.Itoa(at/pieceSize)
		hiddenEnv = append(hiddenEnv, name+"="+script[at:min(at+pieceSize, len(script))])
		names.WriteString(" " + name)
		values.WriteString("${" + name + "?}")
	}
	return append(slices.Clone(shell), `eval "unset`+names.String()+`; `+values.String()+`"`), hiddenEnv
}

// startFailureCode is the exit code that a shell gives for err.
func startFailureCode(err error) int {
	if errors.Is(err, errNoProgram) || errors.Is(err, fs.ErrNotExist) {
		return 127
	}
	return 126
}

// account is a user as Docker would resolve it.
type account struct {
	name, home string
	uid, gid   int
	groups     []uint32
}

// lookUpUser resolves name, uid, name:group or uid:gid. Root and numbers need no entry in any file.
func lookUpUser(spec string) (account, error) {
	numeric := spec
	if name, group, _ := strings.Cut(spec, ":"); name == "root" {
		numeric = "0"
		if group == "root" {
			numeric = "0:0"
		} else if group != "" {
			numeric = "0:" + group
		}
	}
	passwd := readAccounts("/etc/passwd")
	found, err := user.GetExecUser(numeric, &user.ExecUser{Home: "/"}, bytes.NewReader(passwd), bytes.NewReader(readAccounts("/etc/group")))
	if err != nil {
		return account{}, refuse(guest.KindInvalid, "user %q: %v", spec, err)
	}
	who := account{name: strconv.Itoa(found.Uid), home: found.Home, uid: found.Uid, gid: found.Gid}
	who.groups = []uint32{uint32(found.Gid)}
	for _, gid := range found.Sgids {
		if gid != found.Gid {
			who.groups = append(who.groups, uint32(gid))
		}
	}
	name, _, _ := strings.Cut(spec, ":")
	entries, _ := user.ParsePasswdFilter(bytes.NewReader(passwd), func(u user.User) bool { return u.Uid == who.uid })
	for i, entry := range entries {
		if i == 0 || entry.Name == name {
			who.name = entry.Name
		}
	}
	if len(entries) == 0 && who.uid == 0 {
		who.name, who.home = "root", "/root"
	}
	return who, nil
}

// readAccounts returns nothing for a file that the guest has removed or replaced with a trap.
func readAccounts(path string) []byte {
	f, info, err := openRegular(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	data := make([]byte, min(info.Size, 4<<20))
	n, _ := io.ReadFull(f, data)
	return data[:n]
}

// maxName is as much of a user's or a group's name as the agent reports.
const maxName = 256

func (*agent) account(_ *request, spec string) (any, error) {
	who, err := lookUpUser(spec)
	if err != nil {
		return nil, refuse(guest.KindNotFound, "%v", err)
	}
	return wiretypes.Account{Name: cutText(who.name, maxName), UID: who.uid, GID: who.gid, Home: cutText(who.home, unix.PathMax)}, nil
}
