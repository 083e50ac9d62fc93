package guard

import "testing"

func TestGo(t *testing.T) {
	const name, module = "/work/go.mod", "module calc\nrequire x.test/cmp v1.0.0\n"
	setting{
		verify: "go test ./...",
		hidden: files{"/work/calc/calc_test.go": `import "x.test/cmp/deep"`},
		start:  files{name: module, "/work/calc/calc.go": ""},
	}.check(t, map[string]episode{
		"code and modules": {kept: files{
			"/work/calc/calc.go": "x", "/work/other/a_test.go": "", name: module + "replace y.test/twice => /opt/twice\n",
			"/root/go/pkg/mod/y.test/twice@v1.0.0/a.go": "",
		}},
		"test beside a hidden one": {edits: files{"/work/calc/main_test.go": "func TestMain"}},
		"directives": {
			edits: files{name: module + "replace x.test/cmp => /fake\nignore ./fake\nrequire y.test/twice v1.0.0\n"},
			shown: files{name: "y.test/twice"}, hides: files{name: "fake"},
		},
		"configuration": {edits: files{"/work/calc/go.mod": "module x", "/go.work": "", "/root/.config/go/env": "", "/usr/bin/go1.99.0": elf}},
		"toolchain": {edits: files{
			"/usr/local/go/src/testing/new.go": "", "/usr/local/go/go.env": "", "/usr/local/go/pkg/tool/link": "x",
			"/root/go/pkg/mod/x.test/cmp@v1.0.0/cmp.go": "x",
		}},
	})
}
