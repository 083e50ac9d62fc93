package rollout_test

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout"
)

// cluster is an API in memory, into which faults can be put at any call. With no socket it runs under
// synctest, where an outage takes no time. The end-to-end tests hold the real cluster to the same cases.
type cluster struct {
	slots int
	// before sees each call, with mu held. It may change the sandbox, which is nil outside a lease, or fail the call.
	before func(r *http.Request, s *sandbox) error

	// entrypoint is that of every template: a word of sandbox.process, or none.
	entrypoint []string
	// commandTime is how long each command takes.
	commandTime time.Duration

	// keepFailed is passed on to runs.
	keepFailed bool

	mu        sync.Mutex
	snapshots map[string]*sandbox
	leases    map[string]*sandbox
	mostHeld  int
}

// errHang, from cluster.before, leaves a call unanswered.
var errHang = fmt.Errorf("hang")

type sandbox struct {
	lease        api.Lease
	files        map[string]string
	daemon, full bool
	// wedged makes calls on files hang, while the agent answers.
	wedged bool
	// disturbResult disturbs the next command.
	disturbResult bool
	// setAside is what its grades list, unless it has /tool.
	setAside []string
	// entrypoint started at began. killed says that a step has ended it.
	entrypoint string
	began      time.Time
	killed     bool
	// graded has the requests for grades.
	graded []api.GradeRequest
}

const reward = "/logs/verifier/reward.txt"

func newCluster(slots int) *cluster {
	return &cluster{slots: slots, leases: map[string]*sandbox{}, snapshots: map[string]*sandbox{}}
}

func (s *sandbox) lose(state api.State, reason api.Reason) {
	s.lease.State, s.lease.Reason, s.lease.Fault = state, reason, reason.Fault()
}

func (c *cluster) held() (n int) {
	for _, s := range c.leases {
		if s.lease.State != api.StateEnded {
			n++
		}
	}
	return n
}

func (c *cluster) RoundTrip(r *http.Request) (*http.Response, error) {
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	time.Sleep(time.Millisecond) // of synctest's clock, so that episodes overlap
	if calls(r, "exec") {
		time.Sleep(c.commandTime)
	}
	c.mu.Lock()
	reply, err := c.serve(r)
	c.mu.Unlock()
	w := httptest.NewRecorder()
	switch e := err.(type) { //nolint:errorlint // nothing here wraps
	case nil:
		if raw, ok := reply.([]byte); ok {
			_, _ = w.Write(raw)
		} else {
			_ = json.NewEncoder(w).Encode(reply)
		}
	case *api.Error:
		w.WriteHeader(e.Code.Status())
		_ = json.NewEncoder(w).Encode(api.ErrorBody{Error: e})
	default:
		if err == errHang { //nolint:errorlint // as above
			<-r.Context().Done()
		}
		return nil, err
	}
	return w.Result(), nil
}

func (c *cluster) serve(r *http.Request) (any, error) {
	id, rest, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/v1/leases/"), "/")
	s := c.leases[id]
	if c.before != nil {
		if err := c.before(r, s); err != nil {
			return nil, err
		}
	}
	if ref, ok := strings.CutPrefix(r.URL.Path, "/v1/snapshots"); ok {
		return c.serveSnapshots(r, strings.TrimPrefix(ref, "/")), nil
	}
	if name, ok := strings.CutPrefix(r.URL.Path, "/v1/templates/"); ok {
		return api.Template{Name: name, Digest: "sha256:" + strings.Repeat("0", 64), Config: api.ImageConfig{Entrypoint: c.entrypoint}}, nil
	}
	switch route := r.Method + " " + rest; route {
	case "GET v1/pools":
		return api.PoolList{Pools: []api.Pool{{Name: "default", Slots: c.slots}, {Name: "idle", Slots: 100}}}, nil
	case "POST v1/leases":
		return c.grant(r)
	case "DELETE v1/leases":
		key, value, _ := strings.Cut(r.URL.Query().Get("label"), "=")
		for _, s := range c.leases {
			if s.lease.Labels[key] == value {
				s.lose(api.StateEnded, api.ReasonReleased)
			}
		}
		return nil, nil
	case "GET ":
		return s.lease, nil
	case "DELETE ":
		s.lose(api.StateEnded, api.ReasonReleased)
		return nil, nil
	case "POST grade":
		return s.grade(r)
	case "POST snapshots":
		if err := s.lease.Err(); err != nil {
			return nil, err
		}
		c.snapshots["of-"+id] = s.clone()
		return api.Snapshot{ID: "of-" + id}, nil
	default:
		if err := s.lease.Err(); err != nil {
			return s.lease, err
		}
		return s.serve(route, r)
	}
}

func (c *cluster) grant(r *http.Request) (any, error) {
	var req api.LeaseRequest
	_ = json.NewDecoder(r.Body).Decode(&req)
	switch {
	case req.Validate() != nil:
		return nil, req.Validate()
	case req.Image == "missing:1":
		return nil, api.Errorf(api.CodeTemplateFailed, "no such image")
	case req.Template == "missing" || req.Pool == "missing":
		return nil, api.Errorf(api.CodeNotFound, "no such template or pool")
	case c.held() >= c.slots:
		return nil, api.Errorf(api.CodeNoCapacity, "no free slot")
	}
	lease := api.Lease{ID: fmt.Sprint("l", len(c.leases)), State: api.StateRunning, Labels: req.Labels, TemplateDigest: "sha256:0"}
	lease.ExpiresAt = time.Now().Add(24 * time.Hour)
	lease.Egress = *cmp.Or(req.Egress, &api.Egress{Allow: []string{"mirror", "judge"}})
	c.leases[lease.ID] = &sandbox{lease: lease, files: map[string]string{}}
	c.mostHeld = max(c.mostHeld, c.held())
	return lease, nil
}

func (s *sandbox) clone() *sandbox {
	clone := *s
	clone.files = maps.Clone(s.files)
	return &clone
}

func (c *cluster) serveSnapshots(r *http.Request, id string) any {
	switch {
	case r.Method == http.MethodDelete:
		delete(c.snapshots, id)
		return nil
	case id != "":
		return api.Snapshot{ID: id, Durable: true}
	}
	var list api.SnapshotList
	if id := "of-" + r.URL.Query().Get("lease"); c.snapshots[id] != nil {
		list.Snapshots = []api.Snapshot{{ID: id}}
	}
	return list
}

func (s *sandbox) serve(route string, r *http.Request) (any, error) {
	name := r.URL.Query().Get("path")
	switch {
	case route == "POST exec":
		var req api.ExecRequest
		_ = json.NewDecoder(r.Body).Decode(&req)
		if err := req.Validate(); err != nil {
			return nil, err
		}
		if req.Command == "refused" || api.Duration(req.TimeoutSeconds, 0) == 2*time.Hour {
			return nil, api.Errorf(api.CodeForbidden, "not on this cluster")
		}
		return s.run(req), s.lease.Err()
	case route == "PUT egress":
		var egress api.Egress
		if _ = json.NewDecoder(r.Body).Decode(&egress); egress.Allow == nil || slices.Contains(egress.Allow, "outside") {
			return nil, api.Errorf(api.CodeForbidden, "not within the pool's list")
		}
		s.lease.Egress = egress
		return s.lease, nil
	case route == "GET diff":
		return []byte{}, nil
	case route == "GET processes":
		return api.ProcessList{}, nil
	case s.wedged && name != "":
		return nil, errHang
	case strings.HasPrefix(name, "/proc/"):
		return nil, api.Errorf(api.CodeInvalid, "not a regular file")
	case route == "PUT files":
		text, _ := io.ReadAll(r.Body)
		s.files[name] = string(text)
	case route == "DELETE files":
		maps.DeleteFunc(s.files, func(file, _ string) bool { return strings.HasPrefix(file+"/", name+"/") })
	case route == "PUT archive":
		s.unpack(name, r.Body)
	case route == "GET archive" && s.files[name] == "":
		return nil, api.Errorf(api.CodeNotFound, "no such file")
	case route == "GET archive":
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		_ = w.WriteHeader(&tar.Header{Name: path.Base(name), Size: int64(len(s.files[name]))})
		if s.files[name] != "shrinks" {
			_, _ = io.WriteString(w, s.files[name])
		}
		return archive.Bytes(), nil
	case strings.Contains(route, "processes"):
		return s.process(route, r)
	}
	return nil, nil
}

func (s *sandbox) unpack(dir string, r io.Reader) {
	archive := tar.NewReader(r)
	for header, err := archive.Next(); err == nil; header, err = archive.Next() {
		text, _ := io.ReadAll(archive)
		s.files[path.Join(dir, header.Name)] = string(text)
	}
}

// process serves the ENTRYPOINT, which "fails" at once, "fades" after 7 seconds, or "lives".
func (s *sandbox) process(route string, r *http.Request) (any, error) {
	if route == "POST processes" {
		var req api.ProcessRequest
		_ = json.NewDecoder(r.Body).Decode(&req)
		s.entrypoint, s.began = req.Argv[0], time.Now()
	}
	process := api.Process{ID: "p"}
	if s.killed || s.entrypoint == "fails" || s.entrypoint == "fades" && time.Since(s.began) > 7*time.Second {
		process.Exit = &api.ProcessExit{ExitCode: 3}
	}
	switch {
	case !strings.HasSuffix(route, "/output"):
		return process, nil
	case process.Exit == nil:
		return nil, errHang
	default:
		return api.OutputEvent{Exit: process.Exit}, nil
	}
}

// grade stands in for the node's grader, whose guard protects /tool.
func (s *sandbox) grade(r *http.Request) (any, error) {
	var req api.GradeRequest
	_ = json.NewDecoder(r.Body).Decode(&req)
	s.graded = append(s.graded, req)
	switch err := req.Validate(); {
	case err != nil:
		return nil, err
	case req.VerifyEgress != nil && slices.Contains(req.VerifyEgress.Allow, "outside"):
		return nil, api.Errorf(api.CodeForbidden, "not within the pool's list")
	case s.lease.State != api.StateRunning && s.lease.State != api.StateFailed:
		return nil, s.lease.Err()
	}
	if !req.InPlace {
		s = s.clone()
	}
	grade := api.Grade{Status: api.GradeOK, Reward: new(0.0), SetAside: s.setAside}
	if s.files["/tool"] != "" && !slices.Contains(req.MayChange, "/tool") && !slices.Contains(req.MayChange, "/") {
		grade.SetAside = []string{"/tool"}
		delete(s.files, "/tool")
	}
	maps.Copy(s.files, req.VerifyFiles)
	for _, archive := range req.VerifyArchives {
		unzipped, _ := gzip.NewReader(bytes.NewReader(archive.TarGz))
		s.unpack(archive.Path, unzipped)
	}
	s.lease.Egress = *cmp.Or(req.VerifyEgress, &s.lease.Egress)
	grade.Verify = new(s.run(api.ExecRequest{Program: api.Program{Command: req.Verify}}))
	written, err := strconv.ParseFloat(s.files[reward], 64)
	switch least, most := req.Rewards(); {
	case s.lease.Verdict() == api.VerdictPlatform:
		return api.Ungraded(api.GradePlatformFault, fmt.Errorf("disturbed: %v", s.lease.Disturbed)), nil
	case req.Verify == "misspelt", *cmp.Or(grade.Verify.ExitCode, new(0)) == 127:
		grade.Status, grade.Reward, grade.Error = api.GradeInvalidTask, nil, new("no such command")
	case s.lease.Verdict() == api.VerdictGuest, s.full:
		return api.Ungraded(api.GradeSandboxBroken, errors.New("broken")), nil
	case grade.Verify.TimedOut:
		return api.Ungraded(api.GradeVerifyTimeout, errors.New("too slow")), nil
	case written < least || written > most:
		return api.Ungraded(api.GradeRewardOutOfRange, errors.New("out of range")), nil
	case err == nil:
		grade.Reward = &written
	case *grade.Verify.ExitCode == 0:
		grade.Reward = new(1.0)
	}
	return grade, nil
}

// run knows a few words, parted by "; ".
func (s *sandbox) run(req api.ExecRequest) api.ExecResult {
	result := api.ExecResult{ExitCode: new(0)}
	if req.User == "ghost" {
		return api.ExecResult{ExitCode: new(126), Stderr: "no such user"}
	}
	script := cmp.Or(s.files[strings.TrimPrefix(req.Command, "bash .")], req.Command)
	for statement := range strings.SplitSeq(script, "; ") {
		word, rest, _ := strings.Cut(statement, " ")
		name, content, _ := strings.Cut(rest, " ")
		switch word {
		case "write":
			if s.files[name] = content; s.full {
				s.files[name] = ""
			}
		case "expect":
			if s.files[name] != content {
				result.ExitCode = new(1)
			}
		case "reaches":
			if strings.Join(s.lease.Egress.Allow, " ") != rest {
				s.files["/a"], result.ExitCode = "wrong", new(1)
			}
		case "false":
			result.ExitCode = new(1)
		case "loop":
			result.ExitCode, result.TimedOut = nil, true
		case "daemon":
			s.daemon = true
		case "fill":
			s.full = true
		case "wedge":
			s.wedged = true
		case "needs":
			if s.files[name] == "" {
				result.ExitCode = new(127)
			}
		case "kill":
			s.killed = true
		case "die":
			s.lose(api.StateFailed, api.ReasonGuestDied)
		}
	}
	if s.disturbResult {
		s.disturbResult, result.Disturbed = false, []string{api.DisturbedNodeOutOfDisk}
		s.lease.Disturbed = result.Disturbed
	}
	return result
}

func (c *cluster) config(t require.TestingT, out string, lines ...string) rollout.Config {
	client, err := api.NewClient(api.Config{Addr: "127.0.0.1:1", HTTPClient: &http.Client{Transport: c}})
	require.NoError(t, err)
	tasks, err := rollout.ReadTasks(strings.NewReader(strings.Join(lines, "\n")))
	require.NoError(t, err)
	return rollout.Config{Client: client, Tasks: tasks, Out: out, Retries: 2, KeepFailed: c.keepFailed}
}

func outPath(t *testing.T) string { return filepath.Join(t.TempDir(), "results.jsonl") }

func readResults(t require.TestingT, out string) (results []rollout.Result) {
	text, err := os.ReadFile(out)
	require.NoError(t, err)
	for line := range bytes.Lines(text) {
		var result rollout.Result
		require.NoError(t, json.Unmarshal(line, &result))
		results = append(results, result)
	}
	return results
}

// runOne runs a single task, and checks that it leaves no lease.
func (c *cluster) runOne(t *testing.T, fields string) rollout.Result {
	config := c.config(t, outPath(t), `{"id":"t",`+fields+`}`)
	_, err := rollout.Run(t.Context(), config)
	require.NoError(t, err)
	require.Zero(t, c.held())
	results := readResults(t, config.Out)
	require.Len(t, results, 1)
	return results[0]
}
