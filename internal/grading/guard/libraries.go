package guard

import (
	"encoding/binary"
	"path"
	"regexp"
	"slices"
	"strings"
)

const loaderCache = "/etc/ld.so.cache"

var (
	sharedLibrary = regexp.MustCompile(`\.so(\.[\d.]+)?$`)
	codeSuffixes  = setOf(".pm .pl .rb .js .cjs .mjs .node .sh .bash .bats .py .jar .class .a .o .rlib .lua .php .tcl .awk .jq .mk .cmake .wasm")
	// judgingCode is in the paths of code that stays guarded though the verifier names it, such as Perl's pragmas.
	judgingCode = regexp.MustCompile(`(?i)test|assert|expect|spec|mocha|chai|jest|bats|junit|/npm/|/yarn|conda|nvm|/libc[.-]|/ld-|/exporter|/carp|(?-i:/[a-z]\w*\.pm$)`)
)

// libraryDirs returns where a dynamic loader looks without its cache.
func (v *verifier) libraryDirs() []string {
	dirs := v.searchPath("LD_LIBRARY_PATH")
	for _, prefix := range []string{"", "/usr", "/usr/local"} {
		dirs = append(dirs, prefix+"/lib", prefix+"/lib64", prefix+"/lib/x86_64-linux-gnu", prefix+"/lib/aarch64-linux-gnu")
	}
	return dirs
}

// libraries guards what the template's programs load.
func (p *planner) libraries(f file) verdict {
	switch {
	case f.path == loaderCache:
		return verdict{kind: kindLibrary, review: p.reviewLoaderCache}
	case f.zone.has(toolchain) && !f.was.isDir():
		return verdict{kind: kindLibrary}
	case f.was == nil && f.zone.has(libraryDir) && !isLinkerName(f) && p.shadowsLibrary(f.base):
		return verdict{kind: kindLibrary}
	case f.was != nil && f.zone.has(system) && p.isCode(f) && !p.isSubject(f):
		return verdict{kind: kindLibrary}
	}
	return verdict{}
}

// isLinkerName reports whether f is a link such as libz.so, which only a compiler looks for.
func isLinkerName(f file) bool { return f.now.isLink() && path.Ext(f.base) == ".so" }

func (p *planner) shadowsLibrary(base string) bool {
	if !strings.Contains(base, ".so") || !sharedLibrary.MatchString(base) || p.isSubject(file{path: "/" + base, base: base}) {
		return false
	}
	return slices.ContainsFunc(p.libraryDirs(), func(dir string) bool { return p.base.at(join(dir, base)) != nil })
}

func (p *planner) isCode(f file) bool {
	if codeSuffixes[path.Ext(f.base)] || sharedLibrary.MatchString(f.base) || f.base == "package.json" {
		return true
	}
	if !f.was.isRegular() || f.was.mode&0o111 == 0 {
		return false
	}
	start := p.base.read(f.was, 4)
	return start == "\x7fELF" || strings.HasPrefix(start, "#!")
}

// isSubject reports whether the task is about a library, and does not just use it.
func (p *planner) isSubject(f file) bool {
	if judgingCode.MatchString(f.path) {
		return false
	}
	if name := nodePackage(f.dir); name != "" {
		return p.words[path.Base(name)]
	}
	return p.named(f.base)
}

// The layout of glibc's cache, since 2.2.
const (
	cacheMagic       = "glibc-ld.so.cache1.1"
	cacheHeaderBytes = 48
	cacheEntryBytes  = 24
	// A cache may start with a table in an older form, which the loader skips.
	oldCacheMagic       = "ld.so-1.7.0"
	oldCacheHeaderBytes = 16
	oldCacheEntryBytes  = 12
)

// cacheEntry maps a library's name to a file. Its flags are the four bytes at offset in the cache.
type cacheEntry struct {
	name, file string
	// flags has the library's architecture.
	flags, offset int
}

var leadingZeros = regexp.MustCompile(`(^|\D)0+(\d)`)

// parseLoaderCache returns false for what is not a whole cache.
func parseLoaderCache(cache string) ([]cacheEntry, bool) {
	number := func(at int) int { return int(binary.NativeEndian.Uint32([]byte(cache[at : at+4]))) }
	start := 0
	if strings.HasPrefix(cache, oldCacheMagic) && len(cache) >= oldCacheHeaderBytes {
		start = (oldCacheHeaderBytes + number(oldCacheHeaderBytes-4)*oldCacheEntryBytes + 7) &^ 7
	}
	if len(cache) < start+cacheHeaderBytes || !strings.HasPrefix(cache[start:], cacheMagic) {
		return nil, false
	}
	count := number(start + len(cacheMagic))
	if len(cache) < start+cacheHeaderBytes+count*cacheEntryBytes {
		return nil, false
	}
	text := func(at int) (string, bool) {
		const maxPath = 4096
		from := min(start+number(at), len(cache))
		s, _, ended := strings.Cut(cache[from:min(from+maxPath, len(cache))], "\x00")
		return s, ended
	}
	entries := make([]cacheEntry, count)
	for i := range entries {
		offset := start + cacheHeaderBytes + i*cacheEntryBytes
		name, hasName := text(offset + 4)
		file, hasFile := text(offset + 8)
		if !hasName || !hasFile {
			return nil, false
		}
		// The loader compares the numbers in a name by their values.
		if strings.Contains(name, "0") {
			name = leadingZeros.ReplaceAllString(name, "$1$2")
		}
		entries[i] = cacheEntry{name: name, file: file, flags: number(offset), offset: offset}
	}
	return entries, true
}

// reviewLoaderCache disables the entries that map one of the template's libraries to another file. The loader skips
// an entry without flags, and the others keep the episode's own libraries working.
func (p *planner) reviewLoaderCache(cache string) (string, bool) {
	entries, ok := parseLoaderCache(cache)
	if !ok {
		return "", false
	}
	known, _ := parseLoaderCache(p.base.read(p.base.at(loaderCache), 16*maxTextBytes))
	files := map[cacheEntry][]string{}
	for _, e := range known {
		library := cacheEntry{name: e.name, flags: e.flags}
		files[library] = append(files[library], e.file)
	}
	shown := []byte(cache)
	for _, e := range entries {
		originals := files[cacheEntry{name: e.name, flags: e.flags}]
		if slices.Contains(originals, e.file) {
			continue
		}
		guarded := originals != nil && !p.isSubject(file{path: "/" + e.name, base: e.name}) || known == nil && p.shadowsLibrary(e.name)
		if guarded && !p.mayLoad(e) {
			clear(shown[e.offset : e.offset+4])
		}
	}
	return string(shown), true
}

// mayLoad reports whether an entry's file is the template's library of that name, or one that may change.
func (p *planner) mayLoad(e cacheEntry) bool {
	if !path.IsAbs(e.file) || e.file != path.Clean(e.file) {
		return false
	}
	f := p.file(p.base.place(e.file), nil)
	return f.marks.has(lifted) || f.zone.has(lifted) || f.base == e.name && f.was != nil && f.zone.has(system)
}
