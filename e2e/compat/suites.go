package main

import (
	"fmt"
	"time"
)

const (
	// filesDir has a directory for each suite, as packages/fetch.sh lays them out.
	filesDir = "/opt/compat"
	// A suite's command leaves these two files behind.
	resultsFile = "/var/tmp/results"
	logFile     = "/var/tmp/log"
	// patience bounds one run of one suite.
	patience = 10 * time.Minute
)

// suite is the tests of one project.
type suite struct {
	name string
	// command runs in the suite's directory, and writes resultsFile.
	command string
	parse   func([]byte) (results, error)
}

const (
	// pytestFlags drop the project's own options, which call for plugins and may turn the report off.
	pytestFlags = " -o addopts= -p no:cacheprovider --junitxml=" + resultsFile
	pytest      = "python3 -m pytest" + pytestFlags
	// tornadoPytest silences the access log, as Tornado's own runner does and its tests expect.
	// It also gives each test more than the default of five seconds.
	tornadoPytest = `ASYNC_TEST_TIMEOUT=30 python3 -c 'import logging, pytest; logging.getLogger("tornado.access").setLevel("CRITICAL"); pytest.main()'` + pytestFlags
)

var suites = []suite{
	// The tests for leaks measure psutil and not the kernel. The project's verbosity_subtests has a type that pytest refuses.
	{"psutil", pytest + " -o verbosity_subtests=0 tests --ignore tests/test_memleaks.py", parseJUnit},
	// The tests that interrupt a socket's read can wait for ever, on either kernel.
	{"pexpect", pytest + " tests -k 'not (socket and interrupt)'", parseJUnit},
	{"tornado", tornadoPytest + " tornado/test", parseJUnit},
	{"click", pytest + " tests -m 'not stress'", parseJUnit},
	// Its fourth file, with one assertion, needs the real tap.
	{"lockfile", "for file in basic retry-time stale-contention; do node test/$file.js; done >" + resultsFile, parseTape},
	{"fsnotify", "./fsnotify.test -test.v -test.parallel 4 >" + resultsFile, parseGoTest},
}

// script is what both sides run. Tests may fail, so its exit code means nothing. At the time limit a suite
// gets SIGINT, on which pytest still writes its report.
const script = `export PYTHONPATH=%[1]s/python PATH=$PATH:%[1]s/bin
cd %[1]s/"$0" && : >%[2]s && timeout --signal INT --kill-after 20 %.0[4]f sh -c "$1" </dev/null >%[3]s 2>&1
exit 0`

func (s suite) argv() []string {
	return []string{"sh", "-c", fmt.Sprintf(script, filesDir, resultsFile, logFile, patience.Seconds()), s.name, s.command}
}

// output is what a suite left on one side.
type output struct{ results, log []byte }

// collect gets a suite's output through read, which takes a path in the suite's root.
func collect(read func(path string) ([]byte, error)) (out output, err error) {
	if out.results, err = read(resultsFile); err != nil {
		return out, err
	}
	out.log, err = read(logFile)
	return out, err
}
