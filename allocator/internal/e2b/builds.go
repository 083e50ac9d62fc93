package e2b

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/allocator/internal/e2b/steps"
	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/ledger"
)

// A build is requested, which gives it an id; is started, once its files are uploaded; and is polled.
const (
	statusWaiting  = "waiting"
	statusBuilding = "building"
	statusReady    = "ready"
	statusError    = "error"
)

const (
	// baseTemplate runs as steps.DefaultUser here, whatever user it has natively.
	baseTemplate = "base"
	// readyTimeout is E2B's.
	readyTimeout = 10 * time.Minute
)

// builder serves the routes of template builds. Their state is in the ledger, where any allocator can read it.
type builder struct {
	records *ledger.E2B
	logger  hclog.Logger
	files   *buildFiles
	refs    templateRefs
	poolOf  func(tenant string) string
	// jobs are the builds that this allocator follows.
	jobs *jobGroup
}

func (b *builder) requestBuild(c call) (int, any, error) {
	var request struct {
		Name          string   `json:"name"`
		Alias         string   `json:"alias"`
		Tags          []string `json:"tags"`
		CPUCount      int      `json:"cpuCount"`
		MemoryMB      int      `json:"memoryMB"`
		MinFreeDiskMB int      `json:"minFreeDiskMb"`
	}
	if err := c.decode(&request); err != nil {
		return 0, nil, err
	}
	template, tag, hasTag := strings.Cut(cmp.Or(request.Name, request.Alias), ":")
	if hasTag || len(request.Tags) == 0 {
		request.Tags = append([]string{cmp.Or(tag, defaultTag)}, request.Tags...)
	}
	names, err := namesOf(template, request.Tags)
	if err != nil {
		return 0, nil, err
	}
	byPool, err := shapes(c.Context(), c.api)
	if err != nil {
		return 0, nil, err
	}
	build := ledger.E2BBuild{Tenant: c.caller.Tenant, ID: uuid.NewString(), Names: names, Status: statusWaiting}
	if has := byPool[b.poolOf(c.caller.Tenant)]; request.CPUCount > has.VCPUs || request.MemoryMB > has.MemoryMB || request.MinFreeDiskMB > has.DiskMB {
		build.Log = []ledger.E2BLine{{At: time.Now().UTC(), Level: "warn", Text: fmt.Sprintf(
			"The template asks for more than the pool %s has. Sandboxes get their pool's %d vcpus, %d MB of memory and %d MB of disk; "+
				"the metadata key %s chooses another pool", b.poolOf(c.caller.Tenant), has.VCPUs, has.MemoryMB, has.DiskMB, poolKey)}}
	}
	_, err = b.records.SetBuild(c.Context(), "", build)
	return http.StatusAccepted, map[string]any{
		"templateID": template, "buildID": build.ID, "public": false,
		"names": []string{template}, "aliases": []string{template}, "tags": tagsOf(names),
	}, err
}

// build returns the record that the path names.
func (b *builder) build(c call) (ledger.E2BBuild, error) {
	id, template := c.PathValue("build"), c.PathValue("template")
	missing := api.Errorf(api.CodeNotFound, "the build %.40q of the template %.200q was not found; it may have ended long ago", id, template)
	if !isBuildID(id) {
		return ledger.E2BBuild{}, missing
	}
	build, err := b.records.Build(c.Context(), c.caller.Tenant, id)
	if errors.Is(err, ledger.ErrNotFound) || err == nil && untagged(build.Names[0]) != template {
		err = missing
	}
	return build, err
}

type startRequest struct {
	FromImage    string       `json:"fromImage"`
	FromTemplate string       `json:"fromTemplate"`
	Login        any          `json:"fromImageRegistry"`
	Force        bool         `json:"force"`
	Steps        []steps.Step `json:"steps"`
	StartCmd     string       `json:"startCmd"`
	ReadyCmd     string       `json:"readyCmd"`
}

// startBuild is safe to repeat.
func (b *builder) startBuild(c call) (int, any, error) {
	var request startRequest
	if err := c.decode(&request); err != nil {
		return 0, nil, err
	}
	record, err := b.build(c)
	if err != nil || record.Status != statusWaiting {
		return http.StatusAccepted, nil, err
	}
	j, err := b.newJob(c, record, request)
	if err != nil {
		return 0, nil, err
	}
	if err := b.jobs.add(); err != nil {
		return 0, nil, err
	}
	j.record.Status = statusBuilding
	first, err := b.records.SetBuild(c.Context(), statusWaiting, j.record)
	go func() {
		defer b.jobs.done()
		if first {
			j.run(b.jobs.ctx)
		}
	}()
	return http.StatusAccepted, nil, err
}

// newJob makes every check that needs no build.
func (b *builder) newJob(c call, record ledger.E2BBuild, request startRequest) (*buildJob, error) {
	base, err := b.base(c, request)
	if err != nil {
		return nil, err
	}
	plan, err := steps.Translate(base, request.Steps)
	if err != nil {
		return nil, err
	}
	j := &buildJob{
		records: b.records, logger: b.logger, files: b.files, client: c.api,
		record: record, steps: request.Steps, uploads: map[string]string{}, log: newBuildLog(plan.Lines, record.Log),
		request: api.TemplateRequest{
			Name: record.Names[0], Dockerfile: &plan.Dockerfile, NoCache: request.Force,
			Start: inLoginShell(request.StartCmd), Ready: inLoginShell(request.ReadyCmd),
		},
	}
	if j.request.Ready != "" {
		j.request.ReadyTimeoutSeconds = int(readyTimeout.Seconds())
	}
	for i, step := range request.Steps {
		j.request.NoCache = j.request.NoCache || step.Force
		if step.Copies() {
			if j.uploads[step.FilesHash], err = b.files.uploaded(c.Context(), c.caller.Tenant, step.FilesHash); err != nil {
				return nil, fmt.Errorf("step %d: %w", i+1, err)
			}
		}
	}
	return j, j.request.Validate()
}

func (b *builder) base(c call, r startRequest) (steps.Base, error) {
	if !isEmpty(r.Login) {
		return steps.Base{}, unsupported("a registry's login in a build", "the operator can put it in the allocator's Docker config.json")
	}
	if (r.FromImage == "") == (r.FromTemplate == "") {
		return steps.Base{}, api.Errorf(api.CodeInvalid, "give one of fromImage and fromTemplate")
	}
	base := steps.Base{Ref: r.FromImage, User: steps.DefaultUser}
	if r.FromTemplate != "" {
		t, err := b.refs.template(c, r.FromTemplate)
		if err != nil {
			return base, err
		}
		base.Ref = t.Name + "@" + t.Digest
		if t.Name != baseTemplate {
			base.User = cmp.Or(t.Config.User, "root")
			return base, nil
		}
	}
	// An image that is taken as it is keeps its own directory, where its maker expects commands to run.
	if len(r.Steps) > 0 || r.StartCmd != "" {
		base.WorkDir = "/home/" + steps.DefaultUser
	}
	return base, nil
}

func inLoginShell(command string) string {
	if strings.TrimSpace(command) == "" {
		return ""
	}
	return "exec /bin/bash -l -c '" + strings.ReplaceAll(command, "'", `'\''`) + "'"
}

type logEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
	Step      string    `json:"step,omitempty"`
}

func (b *builder) buildStatus(c call) (int, any, error) {
	build, err := b.build(c)
	if err != nil {
		return 0, nil, err
	}
	offset, err := c.number("logsOffset", 0, 0, math.MaxInt32)
	if err != nil {
		return 0, nil, err
	}
	if build.Status == statusBuilding && time.Since(build.UpdatedAt) > abandonedAfter {
		build.Status, build.Failure = statusError, &ledger.E2BLine{Text: allocatorStopped}
	}
	entries := []logEntry{}
	for _, line := range build.Log[min(int(offset), len(build.Log)):] {
		entries = append(entries, logEntry{line.At, cmp.Or(line.Level, "info"), line.Text, line.Step})
	}
	status := map[string]any{
		"templateID": c.PathValue("template"), "buildID": build.ID, "status": build.Status, "logs": []string{}, "logEntries": entries,
	}
	if why := build.Failure; why != nil {
		status["reason"] = map[string]any{"message": why.Text, "step": cmp.Or(why.Step, "base"), "logEntries": []logEntry{}}
	}
	return http.StatusOK, status, nil
}
