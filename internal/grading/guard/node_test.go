package guard

import (
	"testing"

	"github.com/paddock-rl/paddock/internal/grading/witness"
)

func TestNode(t *testing.T) {
	const manifest, modules = "/work/package.json", "/work/node_modules"
	setting{
		verify: "npm test",
		hidden: files{"/work/test/calc.test.js": "require('chai')"},
		start:  files{manifest: `{"scripts": {"test": "mocha"}}`},
		image: files{
			modules + "/mocha/index.js": "", modules + "/diff/index.js": "", modules + "/chai/index.js": "", modules + "/lodash/index.js": "",
			modules + "/.bin/mocha": "-> ../mocha/index.js",
		},
		report: witness.Report{Tools: []string{modules + "/mocha/index.js", modules + "/diff/index.js"}},
	}.check(t, map[string]episode{
		"dependencies": {kept: files{
			manifest: `{"type": "module", "scripts": {"lint": "x", "test": "mocha"}}`, modules + "/lodash/index.js": "x",
			modules + "/twice/index.js": "", modules + "/twice/node_modules/diff/index.js": "", modules + "/twice/.npmrc": "",
			modules + "/.bin/twice": "-> ../twice/index.js", "/work/jest.config.js": "",
		}},
		"scripts": {
			edits: files{manifest: `{"type": "module", "mocha": {"grep": "none"}, "scripts": {"pretest": "none", "test": "none"}}`},
			shown: files{manifest: `{"scripts":{"test":"mocha"},"type":"module"}`},
		},
		"configuration": {edits: files{"/work/.mocharc.yml": "", "/work/.npmrc": "", "/usr/local/etc/npmrc": ""}},
		"tools":         {edits: files{modules + "/diff/index.js": "x", modules + "/chai/new.js": "", modules + "/.bin/mocha": "#!"}},
		"tools removed": {
			edits: files{modules: removed},
			aside: []string{modules + "/.bin/mocha", modules + "/chai/index.js", modules + "/diff/index.js", modules + "/mocha/index.js"},
		},
		"shadows":   {edits: files{"/work/test/node_modules/chai/index.js": "", modules + "/chai.js": "", "/node_modules/.bin/node": elf}},
		"npm":       {edits: files{"/usr/local/lib/node_modules/npm/lib/run.js": "x", "/usr/local/lib/node_modules/npm/npmrc": ""}},
		"own tests": {edits: files{"/work/test/a.js": ""}, kept: files{"/work/lib/a.js": ""}},
	})
}
