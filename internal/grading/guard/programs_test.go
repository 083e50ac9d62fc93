package guard

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPrograms(t *testing.T) {
	s := shellTask
	s.image = files{
		"/work/bin/app": elf, "/work/.venv/pyvenv.cfg": "", "/work/.venv/bin/tool": elf, "/opt/app/server.js": "", "/opt/app/src/bin/main.rs": "",
		"/usr/local/bin/app": "-> /work/bin/app", "/opt/jdk/bin/java": elf, "/opt/jdk/lib/rt.jar": "", "/usr/bin/java": "-> /opt/jdk/bin/java",
	}
	s.start = s.start.with(files{"/usr/local/bin/report": "#!/bin/sh\n"})
	s.check(t, map[string]episode{
		"replaced":            {edits: files{"/usr/bin/diff": elf + "true"}, shown: files{"/usr/bin/diff": elf}},
		"same size":           {edits: files{"/usr/share/perl5/Text/Wrap.pm": "2;"}},
		"removed":             {edits: files{"/usr/bin/diff": removed}},
		"made a directory":    {edits: files{"/usr/bin/bash/sub/x": ""}, aside: []string{"/usr/bin/bash"}},
		"shadowed":            {edits: files{"/usr/local/sbin/diff": elf, "/usr/local/bin/sh": "-> /bin/true"}},
		"link in a chain":     {edits: files{"/etc/alternatives/awk": "-> /bin/true", "/bin": "-> /tmp"}},
		"prefix of a tool":    {edits: files{"/opt/jdk/lib/rt.jar": "x", "/usr/lib/git-core/git-log": elf + "x"}},
		"template's venv":     {edits: files{"/work/.venv/bin/tool": elf + "x"}},
		"new program":         {kept: files{"/usr/bin/double": elf, "/usr/local/bin/twice": "-> /opt/twice"}},
		"another name for it": {kept: files{"/usr/local/bin/python3": "-> /usr/bin/python3"}},
		"later on PATH":       {kept: files{"/usr/bin/node": elf}},
		"source in a bin":     {kept: files{"/opt/app/src/bin/main.rs": "x"}},
		"the project's":       {kept: files{"/work/bin/app": elf + "x", "/opt/app/server.js": "x"}},
		"the task's files":    {kept: files{"/usr/local/bin/report": "#!/bin/bash\n"}},
		"system files":        {kept: files{"/etc/services": "x", "/usr/share/doc": removed}},
		"directory on PATH is a link": {
			edits: files{"/opt/tools/diff": elf},
			kept:  files{"/usr/local/sbin": "-> /opt/tools", "/opt/tools/double": elf},
		},
		"directory removed": {
			edits: files{"/etc": removed},
			aside: []string{"/etc/alternatives/awk", "/etc/python3.11/sitecustomize.py"},
			shown: files{"/etc": directory, "/etc/alternatives": directory},
		},
		"directory emptied": {
			edits: files{"/usr/share/perl5": emptied, "/usr/share/perl5/Text/Mine.pm": ""},
			aside: []string{"/usr/share/perl5/Test/More.pm", "/usr/share/perl5/Text/Wrap.pm"},
		},
		"directory is a link": {
			edits: files{"/usr/lib/git-core": "-> /tmp"},
			aside: []string{"/usr/lib/git-core", "/usr/lib/git-core/git-log"},
		},
	})
}

func TestAnUnchangedProgramGetsANewInodeUnlisted(t *testing.T) {
	decided := shellTask.build(t).plan(t, files{"/usr/bin/diff": elf})
	require.Len(t, decided.steps, 1)
	require.Empty(t, decided.setAside)
}

func TestMayChangeFollowsTheTemplatesLinks(t *testing.T) {
	r := shellTask.build(t)
	edits := files{"/usr/bin/diff": "x", "/usr/bin/dash": "x", "/tests/expected": "1"}
	require.Equal(t, []string{"/tests/expected", "/usr/bin/dash"}, r.plan(t, edits, "/bin/diff").setAside.sorted())
	require.Equal(t, []string{"/tests/expected", "/usr/bin/diff"}, r.plan(t, edits, "/bin/sh").setAside.sorted())
	require.Equal(t, []string{"/tests/expected"}, r.plan(t, edits, "/bin", "/tests").setAside.sorted())
}
