package guard

import (
	"encoding/json"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
)

var (
	// nodeRunners are also the keys of their configuration in a package.json.
	nodeRunners    = []string{"jest", "mocha", "vitest", "ava", "jasmine", "tap"}
	nodeAssertions = setOf("chai expect should sinon supertest assert tape")
	nodeConfigFile = regexp.MustCompile(`^(?:(jest|vitest|vite|ava)\.(?:config|workspace|setup)\.\w+|\.(mocha|tap)rc(?:\.\w+)?)$`)
)

func (v *verifier) usesPackageScripts() bool { return v.words.any("npm", "npx", "yarn", "pnpm") }

// scriptNames returns the scripts of the baseline's package.json that run the verifier's tests.
func (v *verifier) scriptNames(scripts object) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(scripts)) {
		words := tokens(name)
		called := !slices.ContainsFunc(strings.Split(name, ":"), func(part string) bool { return !v.words[part] })
		if v.usesPackageScripts() && called && (testWords.any(words...) || checkWords.any(words...)) {
			names = append(names, "pre"+name, name, "post"+name)
		}
	}
	return names
}

func scriptsOf(text string) object {
	manifest, _ := parseObject([]byte(text))
	scripts, _ := parseObject(manifest["scripts"])
	return scripts
}

// packageScripts returns the commands of those scripts.
func (v *verifier) packageScripts() (commands []string) {
	for _, dir := range v.workDirs() {
		scripts := scriptsOf(v.base.text(join(dir, "package.json")))
		for _, name := range v.scriptNames(scripts) {
			var command string
			if json.Unmarshal(scripts[name], &command) == nil {
				commands = append(commands, command)
			}
		}
	}
	return commands
}

func (p *planner) markNode() {
	if npm := p.which("npm"); strings.Contains(npm, "/npm/bin/") && p.usesPackageScripts() {
		p.mark(parent(parent(npm)), toolchain)
	}
	p.markAbove(p.testFiles(nodeSuffixes...), nodeDir)
	if p.usesPackageScripts() || p.words.any(nodeRunners...) {
		for _, dir := range p.workDirs() {
			p.markAbove([]string{join(p.base.resolve(dir), "package.json")}, nodeDir)
		}
	}
	for _, name := range p.hidden {
		if nodeTest.MatchString(name) && !p.isArgument(name) {
			p.mark(p.collectionRoot(name), collectsNode)
		}
	}
}

// nodeConfig guards what npm and the runners read to find out what to run.
func (p *planner) nodeConfig(f file) verdict {
	if !f.zone.has(nodeDir) || f.was.isDir() {
		return verdict{}
	}
	if f.base == "package.json" {
		runners := slices.DeleteFunc(slices.Clone(nodeRunners), func(name string) bool { return !p.usesNodeRunner(name) })
		scripts := p.scriptNames(scriptsOf(p.base.text(f.path)))
		if len(runners)+len(scripts) == 0 {
			return keep
		}
		return p.merging(f, func(original, text string) (string, bool) { return mergePackage(original, text, runners, scripts) })
	}
	match := nodeConfigFile.FindStringSubmatch(f.base)
	switch {
	case match == nil:
	case match[1] == "vite" && p.usesNodeRunner("vitest"):
		// The file is the project's, unless it has settings for the tests.
		return p.merging(f, func(original, text string) (string, bool) {
			return text, !wordsOf(original)["test"] && !wordsOf(text)["test"]
		})
	case p.usesNodeRunner(match[1] + match[2]):
		return verdict{kind: kindConfig}
	}
	return verdict{}
}

func (v *verifier) usesNodeRunner(name string) bool {
	return v.words[name] || v.baseline.nodeTools[name]
}

// nodePackage returns the innermost package that a path lies in, or "".
func nodePackage(name string) string {
	_, below, found := strings.CutLast(name, "/node_modules/")
	if !found {
		return ""
	}
	parts := strings.SplitN(below, "/", 3)
	if strings.HasPrefix(parts[0], "@") && len(parts) > 1 {
		return parts[0] + "/" + parts[1]
	}
	return parts[0]
}

func (v *verifier) isNodeTool(name string) bool {
	return v.baseline.nodeTools[name] || v.words[name] && (nodeAssertions[name] || slices.Contains(nodeRunners, name))
}

// nodeModules guards the template's packages that a runner loaded or that the tests assert with, and their names.
func (p *planner) nodeModules(f file) verdict {
	if !f.zone.has(dependency) || f.was.isDir() && f.now == nil {
		return verdict{}
	}
	name := nodePackage(f.path)
	if suffix := path.Ext(name); name == f.base && (suffix == ".js" || suffix == ".json" || suffix == ".node") {
		name = strings.TrimSuffix(name, suffix)
	}
	if !p.isNodeTool(name) {
		return verdict{}
	}
	holder := f.path[:strings.LastIndex(f.path, "/node_modules/")+1]
	for _, dir := range upward(path.Clean(holder)) {
		if p.base.template.lookup(path.Join(dir, "node_modules", name)) == nil {
			continue
		}
		// A package's own copy of a tool's dependency shadows nothing for the tool.
		owner := nodePackage(path.Clean(holder))
		if dir == path.Clean(holder) || owner == "" || p.isNodeTool(owner) {
			return verdict{kind: kindLibrary}
		}
	}
	return verdict{}
}
