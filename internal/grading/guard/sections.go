package guard

import (
	"encoding/json"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

// The functions of this file review a file that the runner shares with the project. Each takes the baseline's
// text and the episode's, and returns the episode's with the baseline's section for the runner.

var sectionLine = regexp.MustCompile(`^\[([^#;]*)\]\s*([#;].*)?$`)

// cutSections returns the lines of the wanted sections of an INI file without comments, and all other lines.
func cutSections(text string, wanted func(name string) bool) (sections, rest []string) {
	inside := false
	for _, line := range pythonLines(text) {
		if match := sectionLine.FindStringSubmatch(line); match != nil {
			inside = wanted(match[1])
		} else if strings.HasPrefix(line, "[") && wanted(line) {
			inside = true // a header to some parsers, though malformed
		}
		trimmed := strings.TrimSpace(line)
		if !inside {
			rest = append(rest, line)
		} else if trimmed != "" && trimmed[0] != '#' && trimmed[0] != ';' {
			sections = append(sections, strings.TrimRight(line, " \t"))
		}
	}
	return sections, rest
}

func isPytestSection(name string) bool { return strings.Contains(name, "pytest") }

func mergeINI(original, text string) (string, bool) {
	want, _ := cutSections(original, isPytestSection)
	got, rest := cutSections(text, isPytestSection)
	if slices.Equal(got, want) {
		return text, true
	}
	return strings.Join(append(rest, want...), "\n") + "\n", true
}

const (
	maxNesting = 32
	// maxOpenings bounds how deep the parser of TOML can be led.
	maxOpenings = 20_000
)

func parseTOML(text string) (document, tool map[string]any, ok bool) {
	document = map[string]any{}
	openings := strings.Count(text, "[") + strings.Count(text, "{") + strings.Count(text, ".")
	if openings > maxOpenings || toml.Unmarshal([]byte(text), &document) != nil || !shallow(document, maxNesting) {
		return nil, nil, false
	}
	tool, _ = document["tool"].(map[string]any)
	return document, tool, true
}

func shallow(value any, depth int) bool {
	var inner []any
	switch value := value.(type) {
	case map[string]any:
		inner = slices.Collect(maps.Values(value))
	case []any:
		inner = value
	}
	return depth > 0 && !slices.ContainsFunc(inner, func(v any) bool { return !shallow(v, depth-1) })
}

func mergePyproject(original, text string) (string, bool) {
	document, tool, ok := parseTOML(text)
	if !ok {
		return "", false
	}
	_, want, ok := parseTOML(original)
	if !ok || reflect.DeepEqual(tool["pytest"], want["pytest"]) {
		return text, true // a task may be to mend the file
	}
	if tool == nil {
		tool = map[string]any{}
	}
	delete(tool, "pytest")
	if want["pytest"] != nil {
		tool["pytest"] = want["pytest"]
	}
	document["tool"] = tool
	merged, err := toml.Marshal(document)
	return string(merged), err == nil
}

// object is a JSON object whose values keep the order of their members.
type object map[string]json.RawMessage

func parseObject(text []byte) (object, bool) {
	o := object{}
	ok := len(text) == 0 || json.Unmarshal(text, &o) == nil && o != nil
	return o, ok
}

// adopt gives o the original's values for the keys, and reports whether any was another.
func (o object) adopt(original object, keys []string) (changed bool) {
	for _, key := range keys {
		var got, want any
		_ = json.Unmarshal(o[key], &got) // a missing member stays nil
		_ = json.Unmarshal(original[key], &want)
		if reflect.DeepEqual(got, want) {
			continue
		}
		changed = true
		delete(o, key)
		if want != nil {
			o[key] = original[key]
		}
	}
	return changed
}

// mergePackage guards the members of a package.json that are named by keys, and the scripts.
func mergePackage(original, text string, keys, scripts []string) (string, bool) {
	got, ok := parseObject([]byte(text))
	if !ok {
		return "", false
	}
	want, ok := parseObject([]byte(original))
	if !ok {
		return text, true
	}
	gotScripts, ok := parseObject(got["scripts"])
	if !ok {
		return "", false
	}
	wantScripts, _ := parseObject(want["scripts"])
	changedScripts := gotScripts.adopt(wantScripts, scripts)
	changedKeys := got.adopt(want, keys)
	if !changedScripts && !changedKeys {
		return text, true
	}
	got["scripts"], _ = json.Marshal(gotScripts) // its values were parsed
	merged, err := json.Marshal(got)
	return string(merged) + "\n", err == nil
}

var (
	ruleLine = regexp.MustCompile(`^([^\s:=#][^:=#]*)::?([^=].*)?$`)
	// makeOverride matches the lines that make a recipe succeed without running or though it fails.
	makeOverride = regexp.MustCompile(`^\s*((override|export)\s+)*(\.IGNORE|\.ONESHELL|\.SHELLFLAGS|\.RECIPEPREFIX|(GNU)?MAKEFLAGS\b.*\s-?-?[intq]|SHELL\b)`)
	realShell    = regexp.MustCompile(`^\s*SHELL\s*:?=\s*(/usr)?(/bin/)?(env )?(ba)?sh\s*$`)
)

// makefile is the text of a makefile, cut around the recipe of one target.
type makefile struct {
	// before ends with the target's first rule. The recipes of later rules for it are in recipe too.
	before, recipe, after []string
	found                 bool
}

func parseMakefile(text, target string) (m makefile) {
	inside, continued := false, false
	for line := range strings.SplitSeq(text, "\n") {
		trimmed := strings.TrimSpace(line)
		command := continued || strings.HasPrefix(line, "\t")
		continued = inside && command && strings.HasSuffix(line, `\`)
		if inside && command {
			m.recipe = append(m.recipe, line)
			continue
		}
		if !command && trimmed != "" && trimmed[0] != '#' {
			match := ruleLine.FindStringSubmatch(line)
			inside = match != nil && slices.Contains(strings.Fields(match[1]), target)
		}
		if rule, inline, ok := strings.Cut(line, ";"); inside && ok && trimmed[0] != '#' {
			line = rule
			m.recipe = append(m.recipe, "\t"+inline)
		}
		if m.found {
			m.after = append(m.after, line)
		} else {
			m.before = append(m.before, line)
			m.found = inside && !strings.HasSuffix(line, `\`)
		}
	}
	return m
}

func mergeMakefile(original, text, target string) (string, bool) {
	want, got := parseMakefile(original, target), parseMakefile(text, target)
	if !want.found {
		return text, true
	}
	known := set{}
	known.add(strings.Split(original, "\n")...)
	overrides := func(line string) bool {
		return !known[line] && makeOverride.MatchString(line) && !realShell.MatchString(line)
	}
	if !got.found || slices.ContainsFunc(slices.Concat(got.before, got.after), overrides) {
		return "", false
	}
	if slices.Equal(got.recipe, want.recipe) {
		return text, true
	}
	return strings.Join(slices.Concat(got.before, want.recipe, got.after), "\n"), true
}
