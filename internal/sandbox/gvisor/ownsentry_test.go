package gvisor_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance"
	"github.com/paddock-rl/paddock/tools"
)

// unpack makes a layer as another node would: the same files and times, with inodes and change times of their own.
func unpack(t *testing.T) string {
	layer := t.TempDir()
	out, err := exec.Command("sh", "-ec", `cd "$0"; mkdir -p repo/dir; cd repo
		for i in $(seq 50); do echo $i >dir/$i; done
		echo linked >a; ln a b; ln a dir/c; ln -s a link
		find . -exec touch -h -d @1700000000.5 {} +`, layer).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return layer
}

func TestImageFilesKeepTheirIdentityOnAnotherNode(t *testing.T) {
	t.Parallel()
	here, there := conformance.NewHost(t, open), conformance.NewHost(t, open)
	const listing = `cd /repo; find . -path ./.git -prune -o -mindepth 1 -printf '%p %D %i\n' | sort; stat -c '%n %i %z' a dir/*`
	g := here.Boot(here.Spec(unpack(t)))
	g.Sh(`cd /repo; stat b; git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm first
		sleep 900 <dir/7 >/dev/null 2>&1 &`)
	before := g.Sh(listing)
	require.Equal(t, "1", g.Sh("cd /repo; stat -c %i a b dir/c | sort -u | wc -l"), "hard links are one file")
	require.Equal(t, "52", g.Sh("cd /repo; stat -c %i a link dir/* | sort -u | wc -l"), "no others are")

	spec := there.Spec(unpack(t))
	for range 2 {
		g = there.Restore(spec, g.Save())
		g.Sh("cd /repo; stat dir/c; git diff-index --exit-code HEAD")
		require.Equal(t, before, g.Sh(listing))
	}
	g.Sh(`cd /repo; python3 -c 'import os; assert all(e.inode() == e.stat().st_ino for e in os.scandir("dir") if e.name != "c")'`)
	require.Equal(t, "dir/9", g.Sh("cd /repo; echo 0 >dir/9; git diff-index --name-only HEAD"))
}

func TestChangedDirectoriesKeepNumbersOfTheirOwn(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	spec := h.Spec(unpack(t))
	g := h.Boot(spec)
	const numbers = "stat -c %i /repo /repo/dir /usr /usr/local"
	before := g.Sh("touch /repo/dir/new /usr/local/new; " + numbers)
	// A restored guest looks each of them up again, and finds it in both layers.
	g = h.Restore(spec, g.Save())
	require.Equal(t, before, g.Sh(numbers))
	g.Sh("rm -r /repo")
}

func TestThreadsAreCountedApartFromProcesses(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	spec := h.Spec()
	spec.Shape.MemoryMB, spec.Shape.Processes = 512, 256
	g := h.Boot(spec)
	require.Regexp(t, `^40\d\d threads$`, g.Sh(`python3 -c '
import threading
threading.stack_size(1 << 16)
done, count = threading.Event(), 0
try:
    while count < 10000:
        threading.Thread(target=done.wait).start()
        count += 1
except RuntimeError:
    print(count, "threads")
done.set()'`))
	require.Equal(t, "alive", g.Sh("echo alive"))
}

func TestStackFollowsItsLimit(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	spec := h.Spec()
	spec.Shape.MemoryMB = 1024
	g := h.Boot(spec)
	g.Sh(`cat >/deep.py <<END
import functools, resource, sys
if len(sys.argv) > 2:
    resource.setrlimit(resource.RLIMIT_STACK, (int(sys.argv[2]), -1))
sys.setrecursionlimit(10**7)
@functools.lru_cache(None)
def depth(n):
    return n and depth(n - 1) + 1
print(depth(int(sys.argv[1])))
END`)
	require.Equal(t, 139, g.Run(conformance.Command("python3 /deep.py 50000")).Exit.Code, "the usual 8 MiB do not hold it")
	require.Equal(t, "50000", g.Sh("python3 /deep.py 50000 268435456"))
	require.Equal(t, "50000", g.Sh("python3 /deep.py 50000 -1"))
	require.Equal(t, "400000", g.Sh("ulimit -s 524288; python3 /deep.py 400000"))
}

func TestPauseAndResumeAreSafeToRepeat(t *testing.T) {
	t.Parallel()
	h := conformance.NewHost(t, open)
	g := h.Boot(h.Spec())
	// Each adoption resumes a guest that no driver has paused.
	for range 2 {
		require.NoError(t, g.Client.Close())
		h.Reopen()
		g = h.Adopt(g.Spec)
	}
	require.Equal(t, "alive", g.Sh("echo alive"))
}

func TestRunscAndTheSentryHaveOnePin(t *testing.T) {
	pin := regexp.MustCompile(`gvisor\.dev/gvisor v\S+`)
	main, err := os.ReadFile(filepath.Join("..", "..", "..", "go.mod"))
	require.NoError(t, err)
	require.NotEmpty(t, pin.Find(main))
	require.Equal(t, string(pin.Find(main)), pin.FindString(tools.RunscMod))
}
