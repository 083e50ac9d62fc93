// Package replay runs a trajectory again, on the public API alone, and finds the first step that differs.
package replay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/paddock-rl/paddock/api"
)

const (
	// Label marks a replay's leases with the id of the lease that they repeat.
	Label = "replay"
	// cleanUpLimit bounds each call that gives something back, also after an interrupt.
	cleanUpLimit = 15 * time.Second
)

// Config describes a replay.
type Config struct {
	Client *api.Client
	Lease  string
	// Records may hold those of Lease and of its ancestors. The cluster is asked for a lease that has none here.
	Records []api.Record
	// Pool takes the place of the recorded one.
	Pool string
	// RealTime keeps the time between calls also while no command or process is known to run.
	RealTime bool
	Comparer
}

// Report is how a replay went. The episode ran the same if it has neither Difference nor Obstacle.
type Report struct {
	Lease string `json:"lease"`
	// Replay is the last lease that the replay took, which has a trajectory of its own.
	Replay string `json:"replay,omitempty"`
	// Steps counts the steps that ran the same, and Calls the uploads, downloads, processes and other calls.
	Steps      int         `json:"steps"`
	Calls      int         `json:"calls"`
	Difference *Difference `json:"difference,omitempty"`
	Obstacle   *Obstacle   `json:"obstacle,omitempty"`
	// Open is that of the Plan.
	Open bool `json:"open,omitempty"`
	// SkippedGrades is the Plan's Grades.
	SkippedGrades int `json:"skipped_grades,omitempty"`
}

// Difference is the first thing that came out otherwise.
type Difference struct {
	// Lease is an ancestor if the difference came before a fork.
	Lease string `json:"lease"`
	// Step is as the lease counts steps. With After, What is no step and came after that one.
	Step       int        `json:"step"`
	After      bool       `json:"after,omitempty"`
	What       string     `json:"what"`
	Mismatches []Mismatch `json:"mismatches"`
}

func (d *Difference) Error() string {
	if d.After {
		return fmt.Sprintf("lease %s differs after step %d: %s", d.Lease, d.Step, d.What)
	}
	return fmt.Sprintf("lease %s differs at step %d: %s", d.Lease, d.Step, d.What)
}

// Obstacle is why an episode cannot be run again, or not to its end.
type Obstacle struct {
	Cause string `json:"cause"`
}

func (o *Obstacle) Error() string { return o.Cause }

func obstacle(format string, args ...any) error { return &Obstacle{fmt.Sprintf(format, args...)} }

var errWritable = obstacle("it had a writable volume, which a replay would change")

type replay struct {
	Config
	report Report
	// lineage has the leases that are being replayed, each the parent of the one before.
	lineage []string
	// taken has the snapshots that the replay must delete.
	taken []string
}

// Run replays a lease, and gives back all that it took for that. An error is no verdict on the episode:
// it is a fault of the platform, a refused call, or the cause of ctx.
func Run(ctx context.Context, config Config) (Report, error) {
	r := &replay{Config: config, report: Report{Lease: config.Lease}}
	_, err := r.play(ctx, config.Lease, "")
	for _, id := range r.taken {
		cleanUp(ctx, func(ctx context.Context) error { return r.Client.DeleteSnapshot(ctx, id) })
	}
	r.report.Difference, _ = errors.AsType[*Difference](err)
	r.report.Obstacle, _ = errors.AsType[*Obstacle](err)
	if r.report.Difference != nil || r.report.Obstacle != nil {
		err = nil
	}
	return r.report, err
}

func cleanUp(ctx context.Context, call func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpLimit)
	defer cancel()
	_ = call(ctx) // what is left expires
}

// play replays a lease. If until names one of its snapshots, it stops there and returns one that stands in for it.
func (r *replay) play(ctx context.Context, id, until string) (snapshot string, err error) {
	if slices.Contains(r.lineage, id) {
		return "", obstacle("lease %s is recorded as its own ancestor", id)
	}
	r.lineage = append(r.lineage, id)
	records := slices.DeleteFunc(slices.Clone(r.Records), func(record api.Record) bool { return record.Lease != id })
	if len(records) == 0 {
		if records, err = r.Client.Trajectory(ctx, id); api.CodeOf(err) == api.CodeNotFound && until != "" {
			return "", obstacle("snapshot %s is gone, and so is the trajectory of lease %s, which it was taken of", until, id)
		} else if err != nil {
			return "", asObstacle(err)
		}
	}
	plan, err := NewPlan(records, until)
	if err != nil {
		return "", err
	}
	lease, err := r.begin(ctx, plan)
	if err != nil {
		return "", err
	}
	defer cleanUp(ctx, func(ctx context.Context) error { return r.Client.Release(ctx, lease.ID) })
	r.report.Replay, r.report.Open, r.report.SkippedGrades = lease.ID, plan.Open, plan.Grades
	s := &runner{replay: r, lease: lease, snapshots: map[string]string{}, commands: map[string]*command{}, processes: map[string]*process{}}
	err = s.perform(ctx, plan)
	return s.snapshots[until], err
}

// begin leases a sandbox like the one that the plan started with.
func (r *replay) begin(ctx context.Context, plan Plan) (api.Lease, error) {
	start := plan.Start
	// The recorded labels are left out: whoever releases or sums up by them does not mean this lease.
	req := api.LeaseRequest{
		Pool: cmp.Or(r.Pool, start.Request.Pool), Env: start.Request.Env, Volumes: start.Request.Volumes,
		Egress: &api.Egress{Allow: append([]string{}, start.Egress.Allow...)}, Labels: map[string]string{Label: r.Lease},
	}
	if start.Snapshot == "" {
		req.Template = start.Request.Template + "@" + start.TemplateDigest
	} else {
		snapshot, err := r.Client.Snapshot(ctx, start.Snapshot)
		if api.CodeOf(err) == api.CodeNotFound && start.Parent != "" {
			snapshot.ID, err = r.play(ctx, start.Parent, start.Snapshot)
		}
		if err != nil {
			return api.Lease{}, asObstacle(err)
		}
		if api.Writes(snapshot.Volumes) {
			return api.Lease{}, errWritable
		}
		req.Snapshot = snapshot.ID
	}
	lease, err := r.Client.CreateLease(ctx, req)
	return lease, asObstacle(err)
}

// asObstacle makes an obstacle of a refusal which says that the cluster no longer has, or allows, what the episode had.
func asObstacle(err error) error {
	if api.IsEgressTooWide(err) || slices.Contains([]api.Code{api.CodeNotFound, api.CodeUnsatisfiable, api.CodeTemplateFailed}, api.CodeOf(err)) {
		return obstacle("%v", err)
	}
	return err
}
