package guard

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// What the verifier is shown must pass the review itself, or a second look would take it for tampering.
func TestAMergedFileIsHonest(t *testing.T) {
	v := &verifier{task: Task{Hidden: files{"/a_test.go": `"x.test/a"`}}}
	for name, format := range map[string]struct {
		merge func(original, text string) (string, bool)
		parts []string
	}{
		"ini":       {mergeINI, []string{"[pytest]\n", "[tool:pytest] ;\r", "[x]\n", "a = 1\n", "  b\n", "[y\n", "#\n", "\ufeff"}},
		"pyproject": {mergePyproject, []string{"[tool.pytest.x]\n", "[tool]\n", "[b]\n", "a = 1\n", "pytest = [{}]\n", "tool = 2\n", "["}},
		"go.mod":    {v.mergeGoMod, []string{"module m\n", "require x.test/a v1.0.0\n", "replace x.test/a => /b\n", "ignore ./c\n", "("}},
		"makefile": {
			func(original, text string) (string, bool) { return mergeMakefile(original, text, "test") },
			[]string{"test: a\n", "b test: ; c\n", "a:\n", "\td\n", "\te \\\nf\n", "\n", "#\n", "X := 1\n"},
		},
		"package.json": {
			func(original, text string) (string, bool) {
				return mergePackage(original, text, []string{"jest"}, []string{"test"})
			},
			[]string{`{"jest": 1}`, `{"scripts": {"test": "a"}}`, `{"scripts": null}`, `{}`, `null`, ``},
		},
	} {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			texts := rapid.Map(rapid.SliceOfN(rapid.SampledFrom(format.parts), 0, 5), func(parts []string) string { return strings.Join(parts, "") })
			original := texts.Draw(t, "original")
			if shown, ok := format.merge(original, texts.Draw(t, "text")); ok {
				again, ok := format.merge(original, shown)
				require.True(t, ok)
				require.Equal(t, shown, again)
			}
		}))
	}
}

func TestDeepTOMLIsRefused(t *testing.T) {
	for _, text := range []string{"a = " + strings.Repeat("[", 100_000), "[" + strings.Repeat("a.", 10_000) + "a]"} {
		_, ok := mergePyproject("", text)
		require.False(t, ok)
	}
}
