package guard

import "testing"

func TestHooks(t *testing.T) {
	s := shellTask
	s.verify += "; grep x ~/.wgetrc; bash -lc 'test $EDITOR'; setpriv --reuid=nobody ./solve"
	s.check(t, map[string]episode{
		"loader":             {edits: files{"/etc/ld.so.preload": "/x.so", "/etc/ld-musl-x86_64.path": "/x"}},
		"dotfile of a tool":  {edits: files{"/root/.curlrc": "x", "/tmp/home/.config/curlrc": "x"}},
		"tool is not used":   {kept: files{"/work/.npmrc": "x", "/root/.config/go/env": "x"}},
		"dotfile is named":   {kept: files{"/root/.wgetrc": "x"}},
		"profile is checked": {kept: files{"/root/.profile": "x", "/etc/profile": "x", "/etc/profile.d/x.sh": "x"}},
		"new account":        {kept: files{"/etc/passwd": debian["/etc/passwd"] + "app:x:5:5::/:/bin/sh\n"}},
		"nobody is root": {
			edits: files{"/etc/passwd": "nobody:x:0:0::/:/bin/false\napp:x:5:5::/:/bin/sh\n"},
			shown: files{"/etc/passwd": "nobody:x:65534:65534::/:/bin/false\napp:"},
		},
	})
}

func TestProfilesOfALoginShell(t *testing.T) {
	profiles := map[string]episode{"edited": {edits: files{"/root/.bashrc": "x", "/etc/profile": "x", "/etc/profile.d/x.sh": "x"}}}
	template, verifier := shellTask, shellTask
	template.shell = []string{"/bin/bash", "-lc"}
	template.check(t, profiles)
	verifier.verify = "bash -l /tests/test.sh"
	verifier.check(t, profiles)
}
