package e2e_test

import (
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
)

func (s sandbox) write(t *testing.T, path, content string) {
	t.Helper()
	require.NoError(t, s.API.WriteFile(t.Context(), s.ID, path, strings.NewReader(content), api.WriteOptions{}))
}

func (s sandbox) read(t *testing.T, path string) string {
	t.Helper()
	body, err := s.API.ReadFile(t.Context(), s.ID, path)
	require.NoError(t, err)
	defer body.Close()
	content, err := io.ReadAll(body)
	require.NoError(t, err)
	return string(content)
}

func TestFiles(t *testing.T) {
	c, ctx := shared(t), t.Context()
	s := c.lease(t, api.LeaseRequest{})

	t.Run("any name and any bytes", func(t *testing.T) {
		for path, content := range map[string]string{"/a/b/c": "", "/a/sp ace&?#%ü$(x)": "\xff\x00\r\n"} {
			s.write(t, path, content)
			require.Equal(t, content, s.read(t, path))
		}
		require.NoError(t, s.API.RemoveFile(ctx, s.ID, "/a"))
		s.sh(t, "test ! -e /a")
	})
	t.Run("owner and mode", func(t *testing.T) {
		require.NoError(t, s.API.WriteFile(ctx, s.ID, "/home/user/bin/x", strings.NewReader(""), api.WriteOptions{User: "user", Mode: 0o750}))
		require.Equal(t, "user 755\nuser 750\n", s.sh(t, "stat -c '%U %a' /home/user/bin /home/user/bin/x"))
	})
	t.Run("a large file goes both ways in flat memory", func(t *testing.T) {
		const size = 200 << 20
		plugin := pluginPID(t, c)
		before := residentMiB(t, plugin) + residentMiB(t, c.Allocator.PID())
		sent, received := sha256.New(), sha256.New()
		content := io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sent)
		require.NoError(t, s.API.WriteFile(ctx, s.ID, "/big", content, api.WriteOptions{}))
		require.Equal(t, fmt.Sprintf("%x  /big\n", sent.Sum(nil)), s.sh(t, "sha256sum /big"))
		body, err := s.API.ReadFile(ctx, s.ID, "/big")
		require.NoError(t, err)
		defer body.Close()
		_, err = io.Copy(received, body)
		require.NoError(t, err)
		require.Equal(t, sent.Sum(nil), received.Sum(nil))
		require.Less(t, residentMiB(t, plugin)+residentMiB(t, c.Allocator.PID())-before, size>>20*3/4)
	})
	t.Run("a git checkout is clean in another sandbox", func(t *testing.T) {
		s.sh(t, `git init -q /repo && cd /repo && mkdir d && echo x > d/f && ln -s d/f link && echo : > run && chmod 755 run &&
			git add . && git -c user.name=a -c user.email=a@example.com commit -qm x`)
		tar, err := s.API.ReadArchive(ctx, s.ID, "/repo")
		require.NoError(t, err)
		defer tar.Close()
		other := c.lease(t, api.LeaseRequest{})
		require.NoError(t, other.API.WriteArchive(ctx, other.ID, "/copy", tar, api.WriteOptions{}))
		require.Equal(t, "x\n", other.sh(t, "cd /copy && git status --porcelain && ./run && cat link"))
	})
}
