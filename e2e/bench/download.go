package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strconv"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
)

const (
	downloadPool = "download"
	downloadHost = "files.test"
)

// download has curl fetch a file from a server on loopback, from a sandbox and from the host.
func download(ctx context.Context, r *rig) (rows []report.Row, err error) {
	size := r.size(500, 4) * 1e6
	server := httptest.NewServer(randomFile(size))
	defer server.Close()
	addr := server.Listener.Addr().(*net.TCPAddr)
	host := net.JoinHostPort(downloadHost, strconv.Itoa(addr.Port))

	stop, err := r.runPool(ctx, downloadPool, map[string]any{"egress": []map[string]any{{
		"allow": []string{host}, "resolve": []string{downloadHost + "=" + addr.IP.String()},
	}}})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, stop()) }()

	err = r.withLease(ctx, api.LeaseRequest{Pool: downloadPool}, func(lease string) error {
		rows, err = comparison{
			samples: r.size(5, 1),
			before:  r.settle,
			ours: func(ctx context.Context) (float64, error) {
				out, err := r.exec(ctx, lease, curl("http://"+host)...)
				if err != nil {
					return 0, err
				}
				return curlRate(out, size)
			},
			baseline: func(ctx context.Context) (float64, error) {
				argv := curl(server.URL)
				out, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput()
				if err != nil {
					return 0, fmt.Errorf("curl on the host: %w: %q", err, out)
				}
				return curlRate(string(out), size)
			},
		}.fill(ctx, report.Row{
			Name: "Download through the proxy", Unit: report.MegabytesPerSecond, Against: "curl on the host",
			Target: report.Target{Kind: report.AtLeast, Limit: 100},
		})
		return err
	})
	return rows, err
}

// randomFile serves size bytes, a whole number of megabytes, from memory.
func randomFile(size int) http.HandlerFunc {
	block := make([]byte, 1e6)
	_, _ = rand.Read(block) // it never fails
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(size))
		for range size / len(block) {
			if _, err := w.Write(block); err != nil {
				return
			}
		}
	}
}

func curl(url string) []string {
	return []string{"curl", "-q", "-fsS", "--noproxy", "*", "-o", "/dev/null", "-w", "%{size_download} %{time_total}", url}
}

// curlRate goes by curl's own clock, which covers the lookup and the connection but not curl's start.
func curlRate(out string, size int) (float64, error) {
	var got int
	var seconds float64
	if _, err := fmt.Sscan(out, &got, &seconds); err != nil || got != size || seconds <= 0 {
		return 0, fmt.Errorf("curl should have printed %d bytes and a time, and printed %q", size, out)
	}
	return float64(size) / 1e6 / seconds, nil
}
