package egress_test

import (
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/internal/egress"
	"github.com/paddock-rl/paddock/internal/guest"
)

// proxyURL is the HTTP proxy inside every sandbox, at the address that users are told.
const proxyURL = "http://127.0.0.2:15128"

// ownServer answers on a port of the guest's, in the background, with what it has read.
const ownServer = `python3 - <<'END'
import os, socket
s = socket.socket(socket.%s)
s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, %d)
s.bind(("", %d))
s.listen()
if os.fork():
    os._exit(0)
while True:
    c, _ = s.accept()
    c.sendall(b"own " + c.makefile("rb").read())
    c.close()
END`

const plainClient = `python3 - <<'END'
import socket
c = socket.create_connection(("%s", 7000))
c.sendall(b"a" * 5_000_000)
c.shutdown(socket.SHUT_WR)
print(c.makefile().read())
END`

func TestProgramsInASandbox(t *testing.T) {
	w, b := newWorld(t), boot(t)
	files, streaming := b.site(t), make(chan struct{})
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		switch {
		case r.Host == "api.test" && password != token && r.Header.Get("Authorization") != "Bearer "+token:
			w.Header().Set("WWW-Authenticate", `Basic realm="a"`)
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/":
			fmt.Fprint(w, strings.TrimSpace(r.Host+" "+r.Header.Get("Authorization")))
		default:
			files.ServeHTTP(w, r)
		}
	})
	w.options.Dial = standIn(map[uint16]uint16{
		80: servePlain(t, handler), 443: w.serveTLS(t, handler),
		7000: serveTCP(t, func(conn *net.TCPConn) {
			n, _ := io.Copy(io.Discard, conn)
			fmt.Fprint(conn, n)
		}),
		7001: serveTCP(t, func(conn *net.TCPConn) {
			conn.Read(make([]byte, 1))
			close(streaming)
			io.Copy(io.Discard, conn)
		}),
	})
	policy := w.policy(80, 443, 7000, 7001)
	policy.Egress.Allow = append(policy.Egress.Allow, "192.0.2.0/24", "*.wild.test:7002")
	g := newGate(t, policy, w.options, w.tokenFile)
	const bearer = `curl -fsS -H "Authorization: Bearer $API_TOKEN" `
	answer := "api.test Bearer " + stars
	own := func(t *testing.T, port uint16) {
		conn, err := b.Dial(t.Context(), port)
		require.NoError(t, err)
		defer conn.Close()
		text := strings.Repeat("a", 3<<20)
		_, err = io.WriteString(conn, text)
		require.NoError(t, err)
		require.NoError(t, conn.CloseWrite())
		reply, err := io.ReadAll(conn)
		require.NoError(t, err)
		require.True(t, string(reply) == "own "+text)
	}

	t.Run("no network by default", func(t *testing.T) {
		_, code := b.try(t, "curl -s http://other.test")
		require.Equal(t, 6, code)
		require.Contains(t, b.sh(t, "curl -s -x "+proxyURL+" http://192.0.2.1"), "no egress")
		_, err := b.Dial(t.Context(), 81)
		var refusal *guest.Error
		require.ErrorAs(t, err, &refusal)
		require.Equal(t, guest.KindNotFound, refusal.Kind)
	})

	b.ServeEgress(g)
	for range 2 {
		require.NoError(t, b.Trust(t.Context(), w.options.Authority.Root()))
	}

	t.Run("the guest's own servers", func(t *testing.T) {
		b.sh(t, fmt.Sprintf(ownServer, "AF_INET", 1, 80))
		require.Equal(t, "other.test", b.sh(t, "curl -fsS http://other.test"))
		b.sh(t, fmt.Sprintf(ownServer, "AF_INET6", 1, 443))
		require.Equal(t, answer, b.sh(t, bearer+"https://api.test"))
		own(t, 80)
		own(t, 443)

		b.sh(t, fmt.Sprintf(ownServer, "AF_INET", 0, 7002))
		_, code := b.try(t, "getent hosts a.wild.test")
		require.NotZero(t, code, "a server that will not share its port must not get egress traffic")
	})

	for _, c := range [][3]string{
		{"curl", bearer + "-4 --http2 -w ' %{http_version}' https://api.test", answer + " 2"},
		{"git", `git clone -q https://me:$API_TOKEN@api.test/repo.git /clone; git -C /clone log --format=%s`, "from git"},
		{"pip", `pip -qq install --disable-pip-version-check -t /lib2 -i https://me:$API_TOKEN@api.test/simple hello; python3 /lib2/hello.py`, "from pip"},
		{"apt", `rm -f /etc/apt/sources.list.d/*
			echo "deb [trusted=yes] http://other.test/apt ./
			deb [trusted=yes] https://me:$API_TOKEN@api.test/apt ./" >/etc/apt/sources.list
			apt-get update --error-on=any >/log 2>&1 && apt-get install -y hello >>/log 2>&1 || cat /log; cat /opt/hello`, "from apt"},
		{"Python in strict mode", `python3 -c 'import os, ssl, urllib.request as u
c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT
assert len(c.get_ca_certs()) > 50
print(u.urlopen(u.Request("https://api.test", headers={"Authorization": "Bearer " + os.environ["API_TOKEN"]}), context=c).read().decode())'`, answer},
		{"requests", `python3 -c 'import os; from pip._vendor import requests
print(requests.get("https://api.test", headers={"Authorization": "Bearer " + os.environ["API_TOKEN"]}).text)'`, answer},
		{"plain TCP", fmt.Sprintf(plainClient, "other.test"), "5000000"},
		{"plain TCP to a secret's host", fmt.Sprintf(plainClient, "api.test"), "5000000"},
		{"the proxy by URL", "curl -fsS -x " + proxyURL + " http://192.0.2.1 http://other.test?a", "192.0.2.1other.test"},
		{"the proxy by CONNECT", bearer + "-x " + proxyURL + " https://api.test", answer},
		{"the proxy refuses", "curl -s -o /dev/null -w '%{http_code}' -x " + proxyURL + " http://198.51.100.1", "403"},
	} {
		t.Run(c[0], func(t *testing.T) { require.Equal(t, c[2], b.sh(t, c[1])) })
	}

	t.Run("narrowing", func(t *testing.T) {
		go func() {
			<-streaming
			g.SetAllow(list(t, "api.test"))
		}()
		out, _ := b.try(t, `python3 -c 'import socket; c = socket.create_connection(("other.test", 7001)); c.send(b"a"); c.recv(1)'`)
		require.Contains(t, out, "ConnectionResetError")
		_, code := b.try(t, "curl -s http://other.test")
		require.Equal(t, 6, code)
		_, code = b.try(t, "curl -s http://api.test:7000")
		require.NotZero(t, code)
		records, _ := g.seen()
		for _, want := range []string{"other.test:7001 cut", "other.test:0 refused", "api.test:7000 refused"} {
			require.True(t, slices.ContainsFunc(records, func(r egress.Record) bool { return at(r.Host, r.Port)+" "+string(r.Verdict) == want }), want)
		}
	})

	t.Run("a reconnect and a snapshot keep addresses", func(t *testing.T) {
		address := strings.Fields(b.sh(t, "getent ahostsv4 api.test"))[0]
		for _, interrupt := range []func(){func() { b.Close(); b.connect(t) }, func() { b.restore(t) }} {
			interrupt()
			b.ServeEgress(g)
			require.Equal(t, answer, b.sh(t, bearer+"--resolve api.test:443:"+address+" https://api.test"))
			require.Equal(t, address, strings.Fields(b.sh(t, "getent ahostsv4 api.test"))[0])
			own(t, 80)
		}
	})

	t.Run("an image without a bundle", func(t *testing.T) {
		b.sh(t, "rm -rf /etc/ssl/certs /usr/local/share")
		require.NoError(t, b.Trust(t.Context(), w.options.Authority.Root()))
		require.Equal(t, answer, b.sh(t, bearer+"https://api.test"))
		bundle := b.sh(t, "cat $SSL_CERT_FILE")
		require.True(t, x509.NewCertPool().AppendCertsFromPEM([]byte(bundle)))
		require.Greater(t, strings.Count(bundle, "BEGIN"), 50)
	})
}
