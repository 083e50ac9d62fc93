package conformance

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-rl/paddock/internal/sandbox/conformance/internal/require"
)

// These checks are of behaviour that ordinary programs rely on, and whose lack has cost honest work its reward.

func (g *Guest) python(program string) string {
	g.host.Helper()
	return g.Sh("python3 - <<'END'\n" + program + "\nEND")
}

func terminals(h *Host) {
	require.Equal(h, "resized: 7\nraw: 3", h.Start(h.Spec()).python(`
import fcntl, os, pty, signal, struct, termios, tty

def on_terminal(child, parent):
    pid, master = pty.fork()
    if pid == 0:
        child()
    os.read(master, 1)
    parent(master)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def await_resize():
    signal.signal(signal.SIGWINCH, lambda *_: os._exit(7))
    os.write(1, b".")
    while True:
        signal.pause()

def read_raw():
    tty.setraw(0)
    os.write(1, b".")
    os._exit(os.read(0, 1)[0])

print("resized:", on_terminal(await_resize, lambda m: fcntl.ioctl(m, termios.TIOCSWINSZ, struct.pack("4H", 50, 100, 0, 0))))
print("raw:", on_terminal(read_raw, lambda m: os.write(m, b"\x03")))`))
}

// procFiles reads what psutil does to describe a process and the machine.
func procFiles(h *Host) {
	require.Equal(h, "[]", h.Start(h.Spec()).python(`
import socket, time
while time.process_time() < 0.1:
    pass
server = socket.create_server(("127.0.0.1", 4660))
stat, status = open("/proc/self/stat").read().split(), open("/proc/self/status").read()
found = {
    "CPU time": int(stat[13]) + int(stat[14]) > 0,
    "start time": stat[21] != "0",
    "the machine's CPU time": sum(map(int, open("/proc/stat").readline().split()[1:])) > 0,
    "memory": all(field in status for field in ("VmRSS:", "VmHWM:")),
    "context switches": "voluntary_ctxt_switches:" in status,
    "I/O": "read_bytes:" in open("/proc/self/io").read(),
    "listeners": any(":1234 " in line and line.split()[3] == "0A" for line in open("/proc/net/tcp")),
}
print([name for name, ok in found.items() if not ok])`))
}

func ownNameserver(h *Host) {
	require.Contains(h, h.Start(h.Spec()).python(`
import socket, subprocess
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.1", 53))
tcp = socket.create_server(("127.0.0.1", 53))
subprocess.run(["ss", "-ltn"], check=True)`), "127.0.0.1:53 ")
}

const (
	// readableByUser is an ACL that adds to mode 600 the right of user 1000 to read.
	readableByUser = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xe8\x03\x00\x00" +
		"\x04\x00\x00\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"
	// mayOverride is the file capability cap_dac_override=ep.
	mayOverride = "\x01\x00\x00\x02" + "\x02\x00\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
)

// attributes follows extended attributes from a guest through its diff, and from a layer into a guest.
func attributes(h *Host) {
	want := map[string]map[string]string{
		"w/shared": {"system.posix_acl_access": readableByUser, "user.note": "kept"},
		"w/cat":    {"security.capability": mayOverride},
	}
	// The shell is there because setpriv keeps its capabilities up to the exec.
	const asOthers = `cd /w; as() { setpriv --reuid $1 --regid $1 --clear-groups sh -c "$2 $3" 2>/dev/null || echo no; }; `

	g := h.Boot(h.Spec())
	g.Sh("mkdir /w; echo yes >/w/shared; chmod 600 /w/shared; cp /bin/cat /w/cat")
	for file, values := range want {
		for name, value := range values {
			g.write("/value", value)
			g.python(`import os; os.setxattr("/` + file + `", "` + name + `", open("/value", "rb").read())`)
		}
	}
	require.Equal(h, "yes\nno\nyes", g.Sh(asOthers+"as 1000 cat shared; as 1001 cat shared; as 1001 ./cat shared"))

	var diff bytes.Buffer
	require.NoError(h, g.Diff(h.ctx, &diff))
	layer, got := h.TempDir(), map[string]map[string]string{}
	require.NoError(h, os.Mkdir(filepath.Join(layer, "w"), 0o755))
	for r := tar.NewReader(&diff); ; {
		header, err := r.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(h, err)
		if want[header.Name] == nil {
			continue
		}
		body, err := io.ReadAll(r)
		path := filepath.Join(layer, header.Name)
		require.NoError(h, errors.Join(err, os.WriteFile(path, body, header.FileInfo().Mode())))
		got[header.Name] = map[string]string{}
		for record, value := range header.PAXRecords {
			if name, ok := strings.CutPrefix(record, "SCHILY.xattr."); ok {
				got[header.Name][name] = value
				if value != readableByUser { // The node's file system need not have ACLs.
					require.NoError(h, unix.Setxattr(path, name, []byte(value), 0))
				}
			}
		}
	}
	require.Equal(h, want, got)

	g = h.Boot(h.Spec(layer))
	for _, prepare := range []string{"true", "touch /w/shared /w/cat"} { // That copies them into the writable layer.
		g.Sh(prepare)
		require.Equal(h, "no\nyes", g.Sh(asOthers+"as 1001 cat shared; as 1001 ./cat shared"))
		require.Equal(h, "b'kept'", g.python(`import os; print(os.getxattr("/w/shared", "user.note"))`))
	}
}

// snapshotDuringTraffic has connections in every state while the guest is saved.
func snapshotDuringTraffic(h *Host) {
	g := h.Start(h.Spec())
	g.write("/traffic.py", `
import os, socket, threading
server = socket.create_server(("127.0.0.1", 0))
data = os.urandom(1 << 16)

def serve():
    while True:
        with server.accept()[0] as peer:
            peer.sendall(data * 4)

def fetch():
    while True:
        with socket.create_connection(server.getsockname()) as peer:
            if peer.makefile("rb").read() != data * 4:
                os._exit(1)
        with open("/rounds", "a") as rounds:
            rounds.write(".")

threading.excepthook = lambda _: os._exit(1)
for role in (serve, fetch, fetch):
    threading.Thread(target=role).start()
`)
	g.Sh("touch /rounds; python3 /traffic.py >/dev/null 2>&1 &")
	const goesOn = `: >/rounds; until test -s /rounds; do pgrep -x python3 >/dev/null || exit; sleep 0.05; done`
	for range scaled(h, 4, 1) {
		g.Sh(goesOn)
		child := h.Restore(g.Spec, g.Save())
		child.Sh(goesOn)
		require.NoError(h, child.Kill(h.ctx))
	}
	g.Sh(goesOn)
}
