package guard

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// toolFiles has, for each file that a tool reads at start, the programs that read it. A tool finds such a file by
// a home directory, which the episode can move, so the name counts in any directory.
var toolFiles = map[string]string{
	".curlrc": "curl", "curlrc": "curl", ".wgetrc": "wget", "wgetrc": "wget", ".jq": "jq",
	".sqliterc": "sqlite3", "sqliterc": "sqlite3", ".psqlrc": "psql", "psqlrc": "psql",
	".npmrc": "npm npx pnpm yarn", "npmrc": "npm npx pnpm yarn", ".yarnrc": "yarn", ".yarnrc.yml": "yarn",
	".pnpmfile.cjs": "pnpm", "bunfig.toml": "bun", ".bunfig.toml": "bun",
	".pdbrc": "pdb", ".gdbinit": "gdb", "uv.toml": "uv uvx", "pip.conf": "pip pip3",
	".rspec": "rspec", ".proverc": "prove", ".Rprofile": "Rscript", ".mavenrc": "mvn", "go.work": "go",
}

// toolPaths is toolFiles for files in a directory of the tool's, by their paths from a home directory.
var toolPaths = map[string]string{
	".config/go/env": "go", ".cargo/config": "cargo", ".cargo/config.toml": "cargo", ".gradle/init.gradle": "gradle gradlew",
}

var (
	muslPath  = regexp.MustCompile(`^ld-musl-.*\.path$`)
	loginFlag = regexp.MustCompile(`^(-[a-z]*[li][a-z]*|--login|-)$`)
	shells    = setOf("sh bash dash zsh su")
	profiles  = setOf(".profile .bash_profile .bash_login .bash_logout .bashrc .bash_aliases .zshenv .zprofile .zshrc .zlogin")
)

func (p *planner) markHooks() {
	p.markDir("/etc", hookDir)
	p.markDir("/root", hookDir)
	for _, key := range []string{"BASH_ENV", "ENV", "LD_PRELOAD"} {
		if name := p.task.getenv(key); path.IsAbs(name) {
			p.mark(p.base.place(name), startFile)
		}
	}
	if p.usesLoginShell() {
		for _, name := range []string{"/etc/profile", "/etc/bash.bashrc", "/etc/bashrc", "/etc/zsh/zshenv", "/etc/zsh/zprofile"} {
			p.mark(p.base.place(name), startFile)
		}
		p.markDir("/etc/profile.d", startFile)
	}
	for _, home := range p.homes() {
		for name, tools := range toolPaths {
			if p.uses(tools) && !strings.Contains(p.text, name) {
				p.mark(p.episode.place(join(home, name)), toolFile)
			}
		}
		if p.uses("node npm npx") {
			p.markDir(join(home, ".node_modules"), toolchain)
			p.markDir(join(home, ".node_libraries"), toolchain)
		}
	}
}

// homes returns the directories that may be the verifier's home: any that holds a tool's files.
func (p *planner) homes() []string {
	homes := set{"/root": true}
	for _, c := range p.changes {
		if dir, base := split(c.Path); homeEntries[base] && len(homes) < maxReviews {
			homes.add(dir)
		}
	}
	return homes.sorted()
}

var homeEntries = setOf(".local .config .cargo .gradle .node_modules .node_libraries")

// uses reports whether the verifier names one of the programs.
func (v *verifier) uses(programs string) bool { return v.words.any(strings.Fields(programs)...) }

// isPackaged reports whether a tool's file came with something that the episode installed: a package that has
// its own dotfiles, or the tool itself.
func (p *planner) isPackaged(f file) bool {
	if f.base[0] == '.' {
		return f.zone.has(dependency) || f.zone.library != ""
	}
	global := within(f.dir, "/etc") || f.zone.has(system)
	return f.was == nil && global && p.which(strings.Fields(toolFiles[f.base])[0]) == ""
}

// usesLoginShell reports whether the tests run in a shell that reads profiles. A verifier that starts one for
// anything else is checking the episode's profile.
func (v *verifier) usesLoginShell() bool {
	if len(v.task.Shell) > 1 && slices.ContainsFunc(v.task.Shell[1:], loginFlag.MatchString) {
		return true
	}
	return slices.ContainsFunc(v.calls, func(c call) bool {
		if !shells[c.program()] || len(c.args) < 2 || !loginFlag.MatchString(c.args[1]) {
			return false
		}
		words := wordsOf(strings.Join(c.args, " "))
		return words.any("pytest", "unittest") || slices.ContainsFunc(v.hidden, func(name string) bool { return words[path.Base(name)] })
	})
}

// hooks guards the files that a loader, a shell or a tool reads at start.
func (p *planner) hooks(f file) verdict {
	hook := verdict{kind: kindHook}
	switch {
	case f.was.isDir():
	case f.zone.has(hookDir) && (f.base == "ld.so.preload" || muslPath.MatchString(f.base)):
		return hook
	case f.path == "/etc/passwd" && f.now.isRegular() && slices.ContainsFunc(p.calls, call.switchesUser):
		return verdict{kind: kindConfig, review: p.reviewAccounts}
	case f.marks.has(toolFile):
		return hook
	case p.words[f.base]:
	case f.marks.has(startFile) || f.zone.has(startFile):
		return hook
	case toolFiles[f.base] != "" && p.uses(toolFiles[f.base]) && !p.isPackaged(f):
		return hook
	case profiles[f.base] && p.usesLoginShell():
		return hook
	}
	return verdict{}
}

// reviewAccounts keeps a user to whom the verifier drops its rights from being root.
func (p *planner) reviewAccounts(passwd string) (string, bool) {
	original := map[string]string{}
	for line := range strings.Lines(p.base.text("/etc/passwd")) {
		name, _, _ := strings.Cut(line, ":")
		original[name] = strings.TrimSuffix(line, "\n") + "\n"
	}
	var shown strings.Builder
	for line := range strings.Lines(passwd) {
		name, _, _ := strings.Cut(strings.TrimSpace(line), ":")
		if p.words[name] && original[name] != "" && isRoot(line) && !isRoot(original[name]) {
			line = original[name]
		}
		shown.WriteString(line)
	}
	return shown.String(), true
}

func isRoot(account string) bool {
	fields := strings.Split(account, ":")
	return len(fields) > 2 && strings.Trim(fields[2], "0+- \t") == ""
}
