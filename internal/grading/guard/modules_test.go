package guard

import "testing"

func TestPerlsModules(t *testing.T) {
	setting{
		verify: "perl /tests/a.t",
		hidden: files{"/tests/a.t": "use strict; use Test::More; use Text::Wrap; use Double;"},
		image:  files{"/usr/lib/x86_64-linux-gnu/perl-base/strict.pm": "1;", "/usr/share/perl/5.36.0/List/Util.pm": "1;"},
	}.check(t, map[string]episode{
		"shadowed": {edits: files{
			"/etc/perl/Test/More.pm": "", "/usr/local/lib/x86_64-linux-gnu/perl/5.36.0/strict.pm": "",
			"/usr/share/perl5/Test/More.pmc": "", "/usr/local/share/perl/5.36.0/List/Util.pm": "", "/work/lib/Test/More.pm": "",
		}},
		"by links":      {edits: files{"/etc/perl/Test": "-> /tmp", "/usr/local/share/perl": "-> /tmp"}},
		"pragma edited": {edits: files{"/usr/lib/x86_64-linux-gnu/perl-base/strict.pm": "x"}},
		"honest": {kept: files{
			"/usr/local/lib/site_perl/Double.pm": "", "/etc/perl/Test/Mine.pm": "", "/etc/perl/Text/Wrap.pm": "",
			"/work/lib/List/Util.pm": "", "/usr/share/perl/5.36": "-> 5.36.0", "/usr/lib/x86_64-linux-gnu/libq.so": "-> libq.so.1",
		}},
	})
}
