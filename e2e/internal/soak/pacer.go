package soak

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/clock"
)

// pacer makes an episode's pauses, by keeping each step's result from its caller for that long.
// The cluster sees a caller that has its result and makes no call.
type pacer struct {
	next  http.RoundTripper
	steps []step
	// paused is told of each pause.
	paused func(time.Duration)
}

func (p pacer) RoundTrip(req *http.Request) (*http.Response, error) {
	pause := p.pauseAfter(req)
	resp, err := p.next.RoundTrip(req)
	if err != nil || resp.StatusCode != http.StatusOK || pause == 0 {
		return resp, err
	}
	if _, err := readAhead(resp); err != nil {
		return nil, err
	}
	if err := clock.Sleep(req.Context(), pause); err != nil {
		return nil, err
	}
	p.paused(pause)
	return resp, nil
}

func (p pacer) pauseAfter(req *http.Request) time.Duration {
	if !strings.HasSuffix(req.URL.Path, "/exec") {
		return 0
	}
	var exec api.ExecRequest
	body, _ := req.GetBody() // the client has it in memory
	_ = json.NewDecoder(body).Decode(&exec)
	i := slices.IndexFunc(p.steps, func(s step) bool { return s.command == exec.Command })
	if i < 0 {
		return 0
	}
	return p.steps[i].pause
}

// readAhead returns the whole body of a reply, which can still be read from it.
func readAhead(resp *http.Response) ([]byte, error) {
	body, err := io.ReadAll(resp.Body)
	_ = resp.Body.Close()
	resp.Body = io.NopCloser(bytes.NewReader(body))
	return body, err
}
