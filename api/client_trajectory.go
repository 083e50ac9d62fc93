package api

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
)

// Annotate adds a reward or labels to a lease's trajectory, also after its end.
func (c *Client) Annotate(ctx context.Context, lease string, annotation Annotation) error {
	return c.do(ctx, call{method: http.MethodPost, path: leasePath(lease, "annotations"), json: annotation})
}

// OpenTrajectory opens a lease's records, as JSON Lines.
func (c *Client) OpenTrajectory(ctx context.Context, lease string) (io.ReadCloser, error) {
	return c.open(ctx, call{method: http.MethodGet, path: leasePath(lease, "trajectory")})
}

// Trajectory returns a lease's records: those of its stays in their order, and then what allocators added.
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
	route, err := url.ParseRequestURI(recorded.Route)
	if err != nil {
		return nil, Errorf(CodeInvalid, "the recorded route: %v", err)
	}
	again := call{method: recorded.Method, path: leasePath(lease, strings.Split(route.Path, "/")[1:]...), query: route.Query()}
	if len(again.path) == len(leasePath(lease)) {
		return nil, Errorf(CodeInvalid, "the recorded route %q has no path", recorded.Route)
	}
	body := []byte(recorded.Content)
	if recorded.Encoding == EncodingBase64 {
		if body, err = base64.StdEncoding.DecodeString(recorded.Content); err != nil {
			return nil, Errorf(CodeInvalid, "the recorded content: %v", err)
		}
	}
	last := again.path[len(again.path)-1]
	again.once = last == "stdin" || last == "move"
	switch {
	case again.method == http.MethodGet || again.method == http.MethodDelete || last == "directory":
	case last != "files" && last != "archive" && last != "stdin" && json.Valid(body):
		again.json = json.RawMessage(body)
	default:
		again.raw = bytes.NewReader(body)
	}
	return c.open(ctx, again)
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
