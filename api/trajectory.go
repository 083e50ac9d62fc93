package api

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net/url"
	"time"

	"github.com/paddock-rl/paddock/internal/routes"
)

// TrajectoryVersion is the format of the records that this release writes.
const TrajectoryVersion = 1

// RecordKind says what a Record describes, and so which of its fields are set.
type RecordKind string

// The kinds, with their fields. A later release may add more.
const (
	// KindStart has Start. It opens each placement on a node, so one with an Epoch over 1 is a resume.
	KindStart RecordKind = "start"
	// KindCommand has Command. A KindResult follows with the same ID, and Result or Error.
	KindCommand RecordKind = "command"
	KindResult  RecordKind = "result"
	// KindProcess has Process. Each KindOutput with the same ID has what one reader got of it as Result,
	// from the offsets in Call's route.
	KindProcess RecordKind = "process"
	KindOutput  RecordKind = "output"
	// KindWrite, KindRead and KindCall have Call: an upload, a download, or another call that reached the sandbox.
	KindWrite RecordKind = "write"
	KindRead  RecordKind = "read"
	KindCall  RecordKind = "call"
	// KindReset has Snapshot if the reset named one.
	KindReset RecordKind = "reset"
	// KindSnapshot and KindFork have Snapshot. A KindChildren has that of a fork, and its Children.
	KindSnapshot RecordKind = "snapshot"
	KindFork     RecordKind = "fork"
	KindChildren RecordKind = "children"
	// KindEgress has the new list as Egress, and KindConnection has Connection.
	KindEgress     RecordKind = "egress"
	KindConnection RecordKind = "connection"
	// KindState has State: the lease failed, was paused or ended. With the last two it has the placement's Usage.
	KindState RecordKind = "state"
	// KindGrade has Grade, and Command with the verifier's command. It has none of the hidden tests.
	KindGrade RecordKind = "grade"
	// KindAnnotation has Annotation.
	KindAnnotation RecordKind = "annotation"
)

// Record is one line of a trajectory.
type Record struct {
	Version int    `json:"version"`
	Tenant  string `json:"tenant"`
	Lease   string `json:"lease"`
	// Epoch numbers the lease's placements on nodes, and Seq the records of a placement, both from 1.
	// They are 0 in what an allocator adds.
	Epoch uint64     `json:"epoch"`
	Seq   int        `json:"seq"`
	At    time.Time  `json:"at"`
	Kind  RecordKind `json:"kind"`
	// Dropped counts the records just before this one that were not kept.
	Dropped int `json:"dropped,omitempty"`
	// ID is that of a command or a process.
	ID string `json:"id,omitempty"`
	// TraceID is the OpenTelemetry trace of the call that began a command or a process, if it had one.
	TraceID string `json:"trace_id,omitempty"`

	Start      *Start          `json:"start,omitempty"`
	Command    *ExecRequest    `json:"command,omitempty"`
	Process    *ProcessRequest `json:"process,omitempty"`
	Result     *ExecResult     `json:"result,omitempty"`
	Call       *Call           `json:"call,omitempty"`
	Snapshot   string          `json:"snapshot,omitempty"`
	Children   []string        `json:"children,omitempty"`
	Egress     *Egress         `json:"egress,omitempty"`
	Connection *Connection     `json:"connection,omitempty"`
	State      *StateChange    `json:"state,omitempty"`
	Usage      *Consumption    `json:"usage,omitempty"`
	Annotation *Annotation     `json:"annotation,omitempty"`
	Grade      *Grade          `json:"grade,omitempty"`
	Error      *Error          `json:"error,omitempty"`
}

// Start is what a lease began from, and where.
type Start struct {
	// Request has Pool and Template, as a bare name, filled in.
	Request        LeaseRequest `json:"request"`
	TemplateDigest string       `json:"template_digest"`
	// Snapshot is set for a lease that began from one, as a fork's child does. Parent is the lease that it was taken of.
	Snapshot string `json:"snapshot,omitempty"`
	Parent   string `json:"parent,omitempty"`
	// Step is the lease's count of steps so far. After a rollback, it is less than the last placement reached.
	Step   int    `json:"step"`
	Node   string `json:"node"`
	Shape  Shape  `json:"shape"`
	Egress Egress `json:"egress"`
}

// Call is a request on one of a lease's routes.
type Call struct {
	Method string `json:"method"`
	// Route follows /v1/leases/{id}, and has the query. Path is the file that it names, if any.
	Route string `json:"route"`
	Path  string `json:"path,omitempty"`
	// Bytes is the size of the request's body, or for a download of the reply's. Content is that body
	// in Encoding, unless it is Omitted for its size.
	Bytes    int64    `json:"bytes"`
	Content  string   `json:"content,omitempty"`
	Encoding Encoding `json:"encoding,omitempty"`
	Omitted  bool     `json:"omitted,omitempty"`
	// SHA256 is that of the body, in hex. It is left out past MaxRecordedBytes.
	SHA256 string `json:"sha256,omitempty"`
	// BeganAt is set if the call was recorded at its end.
	BeganAt time.Time `json:"began_at,omitzero"`
}

// MaxRecordedBytes is the largest upload whose content a trajectory keeps.
const MaxRecordedBytes = 8 << 20

// StateChange is the state that a lease entered, with the fields of a Lease that go with it.
type StateChange struct {
	State     State    `json:"state"`
	Reason    Reason   `json:"reason,omitempty"`
	Fault     Fault    `json:"fault,omitempty"`
	Detail    string   `json:"detail,omitempty"`
	Disturbed []string `json:"disturbed,omitempty"`
}

// Annotation is what a trainer says of an episode.
type Annotation struct {
	Reward *float64          `json:"reward,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
}

// Validate returns an *Error that names the first bad field.
func (a Annotation) Validate() error {
	switch {
	case a.Reward == nil && len(a.Labels) == 0:
		return Errorf(CodeInvalid, "give reward, labels or both")
	case a.Reward != nil && (math.IsNaN(*a.Reward) || math.IsInf(*a.Reward, 0)):
		return Errorf(CodeInvalid, "reward must be finite")
	}
	return CheckLabels("labels", a.Labels)
}

// Annotate adds a reward or labels to a lease's trajectory, also after its end.
func (c *Client) Annotate(ctx context.Context, lease string, annotation Annotation) error {
	return c.do(ctx, to(routes.AnnotateLease, lease).withJSON(annotation))
}

// OpenTrajectory opens a lease's records, as JSON Lines.
func (c *Client) OpenTrajectory(ctx context.Context, lease string) (io.ReadCloser, error) {
	return c.open(ctx, to(routes.GetTrajectory, lease))
}

// Trajectory returns a lease's records: those of its placements in their order, and then what allocators added.
func (c *Client) Trajectory(ctx context.Context, lease string) ([]Record, error) {
	lines, err := c.OpenTrajectory(ctx, lease)
	if err != nil {
		return nil, err
	}
	defer lines.Close()
	return ReadTrajectory(lines)
}

// Repeat makes a recorded call on a lease, and opens the reply.
func (c *Client) Repeat(ctx context.Context, lease string, recorded Call) (io.ReadCloser, error) {
	target, err := url.ParseRequestURI(recorded.Route)
	if err != nil {
		return nil, Errorf(CodeInvalid, "the recorded route: %v", err)
	}
	route, args := routes.MatchLease(recorded.Method, recorded.Route)
	if route == nil || route == routes.CallPort {
		return nil, Errorf(CodeInvalid, "the recorded call %.10q %.200q is on no route of a lease", recorded.Method, recorded.Route)
	}
	req := to(route, append([]string{lease}, args...)...).withQuery(target.Query())
	body := []byte(recorded.Content)
	if recorded.Encoding == EncodingBase64 {
		if body, err = base64.StdEncoding.DecodeString(recorded.Content); err != nil {
			return nil, Errorf(CodeInvalid, "the recorded content: %v", err)
		}
	}
	if route.Body == routes.JSON && json.Valid(body) {
		req.json = json.RawMessage(body)
	} else if route.Body != "" {
		req.raw = bytes.NewReader(body)
	}
	return c.open(ctx, req)
}

// ReadTrajectory decodes JSON Lines of records, and refuses those of a later format.
func ReadTrajectory(lines io.Reader) (records []Record, _ error) {
	for decoder := json.NewDecoder(lines); ; {
		var record Record
		switch err := decoder.Decode(&record); {
		case errors.Is(err, io.EOF):
			return records, nil
		case record.Version > TrajectoryVersion:
			return nil, fmt.Errorf("record %d has format %d, and this program reads only %d; upgrade it", len(records)+1, record.Version, TrajectoryVersion)
		case err != nil:
			return nil, fmt.Errorf("record %d of the trajectory: %w", len(records)+1, err)
		case record.Version < 1 || record.Kind == "":
			return nil, fmt.Errorf("record %d has no version or no kind, so this is no trajectory", len(records)+1)
		}
		records = append(records, record)
	}
}
