package main

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"

	"github.com/paddock-rl/paddock/e2e/bench/internal/report"
	"github.com/paddock-rl/paddock/internal/devcluster"
)

// clients runs a no-op through each client, beside the same program through the API. All use one
// sandbox, which is made through the E2B front since that serves no other.
func clients(ctx context.Context, r *rig) (rows []report.Row, err error) {
	sandbox, err := createE2B(ctx, r.cluster)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, r.api.Release(ctx, sandbox.ID)) }()
	python, err := startPython(ctx, r.cluster, sandbox.ID)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, python.close()) }()
	if err := r.settle(ctx); err != nil {
		return nil, err
	}

	noop, login := []string{"sh", "-c", "true"}, []string{"/bin/bash", "-l", "-c", "true"}
	target := report.Target{Kind: report.ExcessAtMost, Limit: 3}
	for _, client := range []struct {
		name, against string
		ours          sampler
		argv          []string
		target        report.Target
	}{
		{"Exec, Python SDK", "the API", python.sampler("blocking"), noop, target},
		{"Exec, Python SDK with asyncio", "the API", python.sampler("asyncio"), noop, target},
		{"Exec, E2B front", "the API", timed(func(ctx context.Context) error { return sandbox.run(ctx, noop) }), noop, target},
		{"Exec, E2B's Python SDK", "the API, in a login shell", python.sampler("e2b"), login, report.Target{}},
	} {
		c := comparison{samples: r.size(200, 3), ours: client.ours, baseline: timed(func(ctx context.Context) error {
			_, err := r.exec(ctx, sandbox.ID, client.argv...)
			return err
		})}
		row, err := c.fill(ctx, report.Row{Name: client.name, Unit: report.Milliseconds, Against: client.against, Target: client.target})
		if err != nil {
			return rows, fmt.Errorf("%s: %w", client.name, err)
		}
		rows = append(rows, row...)
	}
	return rows, nil
}

// pythonClients is a running clients.py. It goes by its own clock, so the pipes are not timed.
type pythonClients struct {
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	stdout io.Reader
}

func startPython(ctx context.Context, cluster *devcluster.Cluster, lease string) (p *pythonClients, err error) {
	p = &pythonClients{cmd: exec.CommandContext(ctx, "tools/run.sh", "python", "e2e/bench/clients.py", lease)}
	p.cmd.Env, p.cmd.Stderr = slices.Concat(os.Environ(), cluster.Env(), []string{"no_proxy=*", "NO_PROXY=*"}), os.Stderr
	if p.stdin, err = p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if p.stdout, err = p.cmd.StdoutPipe(); err != nil {
		return nil, err
	}
	if err := p.cmd.Start(); err != nil {
		return nil, fmt.Errorf("start Python, which needs the top of the checkout as the working directory: %w", err)
	}
	return p, nil
}

func (p *pythonClients) sampler(client string) sampler {
	return func(context.Context) (ms float64, err error) {
		if _, err = fmt.Fprintln(p.stdin, client); err == nil {
			_, err = fmt.Fscanln(p.stdout, &ms)
		}
		return ms, err
	}
}

func (p *pythonClients) close() error { return errors.Join(p.stdin.Close(), p.cmd.Wait()) }

// e2bSandbox speaks E2B's protocol without an SDK, which would add a login shell and a cost of its own.
type e2bSandbox struct {
	ID          string `json:"sandboxID"`
	AccessToken string `json:"envdAccessToken"`
	addr        string
}

func createE2B(ctx context.Context, cluster *devcluster.Cluster) (e2bSandbox, error) {
	s := e2bSandbox{addr: cluster.Addr}
	reply, err := s.post(ctx, "/v2/sandboxes", []byte(`{"templateID": "base", "timeout": 3600}`),
		map[string]string{"Content-Type": "application/json", "X-Api-Key": cluster.Token})
	if err == nil {
		err = json.Unmarshal(reply, &s)
	}
	return s, err
}

// run reads a process's stream to its end. It runs as root, as the baseline does.
func (s e2bSandbox) run(ctx context.Context, argv []string) error {
	message, err := json.Marshal(map[string]any{"process": map[string]any{"cmd": argv[0], "args": argv[1:]}, "stdin": false})
	if err != nil {
		return err
	}
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	reply, err := s.post(ctx, "/process.Process/Start", frame, map[string]string{
		"Content-Type": "application/connect+json", "Connect-Timeout-Ms": "60000",
		"E2b-Sandbox-Id": s.ID, "E2b-Sandbox-Port": "49983", "X-Access-Token": s.AccessToken,
		"Authorization": "Basic " + base64.StdEncoding.EncodeToString([]byte("root:")),
	})
	if err == nil && !bytes.Contains(reply, []byte(`"exit status 0"`)) {
		return fmt.Errorf("%q failed in the sandbox: %q", argv, reply)
	}
	return err
}

func (s e2bSandbox) post(ctx context.Context, path string, body []byte, headers map[string]string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, s.addr+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	for name, value := range headers {
		req.Header.Set(name, value)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode >= http.StatusMultipleChoices {
		return nil, fmt.Errorf("POST %s: %s: %s", path, resp.Status, reply)
	}
	return reply, err
}
