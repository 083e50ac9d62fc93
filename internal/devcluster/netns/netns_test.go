package netns_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/devcluster/netns"
)

const patience = 2 * time.Minute

func network(t *testing.T, names ...string) (*netns.Network, []*netns.Namespace) {
	t.Helper()
	n, err := netns.New()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, n.Close()) })
	members := make([]*netns.Namespace, len(names))
	for i, name := range names {
		members[i], err = n.Add(name)
		require.NoError(t, err)
	}
	return n, members
}

type dialer func(context.Context, string, string) (net.Conn, error)

func reaches(dial dialer, listener net.Listener) bool {
	ctx, cancel := context.WithTimeout(context.Background(), 300*time.Millisecond)
	defer cancel()
	conn, err := dial(ctx, "tcp", listener.Addr().String())
	return err == nil && conn.Close() == nil
}

func hostHas(addr netip.Addr) bool {
	addrs, _ := net.InterfaceAddrs()
	return slices.ContainsFunc(addrs, func(a net.Addr) bool { return a.String() == addr.String()+"/24" })
}

func TestCutAndHeal(t *testing.T) {
	n, members := network(t, "a", "b")
	a, b, host := members[0], members[1], new(net.Dialer).DialContext
	onHost, err := net.Listen("tcp", n.HostAddr.String()+":0")
	require.NoError(t, err)
	defer onHost.Close()
	var inA net.Listener
	require.NoError(t, a.Do(func() (err error) {
		inA, err = net.Listen("tcp", a.Addr.String()+":80")
		return err
	}))
	defer inA.Close()
	whole := func() bool {
		return reaches(host, inA) && reaches(b.DialContext, inA) && reaches(a.DialContext, onHost)
	}
	require.Eventually(t, whole, patience, 10*time.Millisecond)

	require.NoError(t, a.Cut())
	require.False(t, reaches(host, inA) || reaches(b.DialContext, inA) || reaches(a.DialContext, onHost))
	require.Eventually(t, func() bool { return reaches(b.DialContext, onHost) }, patience, 10*time.Millisecond)

	require.NoError(t, a.Heal())
	require.Eventually(t, whole, patience, 10*time.Millisecond)
}

func TestCloseLeavesNothing(t *testing.T) {
	n, members := network(t, "a")
	cmd := members[0].Command(t.Context(), "sh", "-c", "ip -brief address show eth0; exec sleep 1000")
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	require.Contains(t, line, members[0].Addr.String())

	other, _ := network(t)
	require.False(t, n.Prefix.Overlaps(other.Prefix))
	require.True(t, hostHas(n.HostAddr))

	require.NoError(t, n.Close())
	require.ErrorContains(t, cmd.Wait(), "killed")
	require.False(t, hostHas(n.HostAddr))
	_, err = n.Add("late")
	require.ErrorContains(t, err, "closed")
}

func TestOwnerIsKilled(t *testing.T) {
	const role = "NETNS_TEST_OWNER"
	if os.Getenv(role) != "" {
		n, members := network(t, "a")
		cmd := members[0].Command(t.Context(), "sh", "-c", fmt.Sprintf("echo %s; exec sleep 1000", n.HostAddr))
		cmd.Stdout = os.Stdout
		require.NoError(t, cmd.Run())
	}
	owner := exec.Command(os.Args[0], "-test.run=^TestOwnerIsKilled$")
	owner.Env = append(os.Environ(), role+"=1")
	out, w, err := os.Pipe()
	require.NoError(t, err)
	defer out.Close()
	owner.Stdout = w
	require.NoError(t, owner.Start())
	require.NoError(t, w.Close())
	line, _ := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, owner.Process.Kill())
	require.Error(t, owner.Wait())
	addr, err := netip.ParseAddr(strings.TrimSpace(line))
	require.NoError(t, err)
	require.Eventually(t, func() bool { return !hostHas(addr) }, patience, 20*time.Millisecond)

	network(t)
	require.NoError(t, out.SetReadDeadline(time.Now().Add(patience)))
	_, err = io.ReadAll(out)
	require.NoError(t, err, "the orphan still holds the pipe")
}
