package agent_test

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOpenedFiles(t *testing.T) {
	t.Parallel()
	everywhere(t, func(t *testing.T, b *box) {
		files := []string{"/tests/a", "/tests/b", "/single"}
		opens := func(b *box, script string) bool {
			b.sh("mkdir -p /tests; for f in /tests/a /tests/b /single; do echo 1 >$f; done")
			require.NoError(t, b.WatchOpens(b.ctx, files))
			b.sh(script)
			opened, err := b.Opened(b.ctx)
			require.NoError(t, err)
			return opened
		}
		check := func(b *box) {
			require.False(t, opens(b, "ls -l /tests /single; rm /tests/a"))
			require.True(t, opens(b, "rm /tests/a; mv /tests/b /tests/c; cat /tests/c"))
			require.True(t, opens(b, "cat /single"))
		}
		check(b)
		check(b.private([]string{"/tests"}, []string{"/single"}))

		require.Error(t, b.WatchOpens(b.ctx, []string{"/absent"}))
		_, err := b.Opened(b.ctx)
		require.Error(t, err)
	})
}
