package api

import (
	"context"

	"github.com/paddock-rl/paddock/internal/routes"
)

// Encoding says how stdin, stdout and stderr are written in JSON.
type Encoding string

// The encodings. Text replaces bytes that are not UTF-8 with U+FFFD.
const (
	EncodingText   Encoding = "text"
	EncodingBase64 Encoding = "base64"
)

// Program is what a command and a background process have in common: what to run, and as whom.
type Program struct {
	// ID names the run within its lease. The node makes one up if it is empty.
	ID string `json:"id,omitempty"`
	// Command is a script for the template's shell. Exactly one of Command and Argv is set.
	Command     string            `json:"command,omitempty"`
	Argv        []string          `json:"argv,omitempty"`
	Cwd         string            `json:"cwd,omitempty"`
	Env         map[string]string `json:"env,omitempty"`
	User        string            `json:"user,omitempty"`
	MergeStderr bool              `json:"merge_stderr,omitempty"`
}

// ExecRequest runs a command to its end.
type ExecRequest struct {
	Program
	// Session names a shell that keeps its directory and variables from one command to the next.
	// The first command that names it starts it, with that command's user, cwd and env.
	Session string `json:"session,omitempty"`
	// Stdin is written in Encoding.
	Stdin          string   `json:"stdin,omitempty"`
	TimeoutSeconds *float64 `json:"timeout_seconds,omitempty"`
	MaxOutputBytes *int     `json:"max_output_bytes,omitempty"`
	Encoding       Encoding `json:"encoding,omitempty"`
	// Grading says that the command decides a reward. It gets the CPU before all other work on the node,
	// so that its own timers hold. It may wait for other grading commands first, which its timeout does not count.
	Grading bool `json:"grading,omitempty"`
}

// ExecResult is how a command ended. A command that fails is a result, not an error.
type ExecResult struct {
	ID string `json:"id"`
	// ExitCode is nil after a timeout, and 128 plus the signal after a signal.
	ExitCode   *int     `json:"exit_code"`
	Signal     *int     `json:"signal"`
	Stdout     string   `json:"stdout"`
	Stderr     string   `json:"stderr"`
	TimedOut   bool     `json:"timed_out"`
	OOMKilled  bool     `json:"oom_killed"`
	Truncated  bool     `json:"truncated"`
	DurationMS int64    `json:"duration_ms"`
	CPUMS      int64    `json:"cpu_ms"`
	CPUWaitMS  int64    `json:"cpu_wait_ms"`
	Disturbed  []string `json:"disturbed"`
	// OOMVictims names the processes outside this command, such as a daemon, that were killed for the
	// sandbox's memory since the last result.
	OOMVictims []string `json:"oom_victims,omitempty"`
	// SessionEnded says that the session's shell did not outlive this command, or had died since the one
	// before. The shell that takes its place lacks its directory and variables.
	SessionEnded bool `json:"session_ended,omitempty"`
	// Step is the command's number among the steps of its lease.
	Step int `json:"step"`
	// Encoding is that of the request, for a caller that fetches the result of another's command.
	Encoding Encoding `json:"encoding,omitempty"`
}

// Exec runs a command to its end. Cancelling ctx leaves it running; give it an ID to fetch the result later.
func (c *Client) Exec(ctx context.Context, lease string, req ExecRequest) (ExecResult, error) {
	return fetch[ExecResult](ctx, c, to(routes.Exec, lease).withJSON(req))
}

// ExecResult waits for the result of an earlier Exec.
func (c *Client) ExecResult(ctx context.Context, lease, exec string) (ExecResult, error) {
	return fetch[ExecResult](ctx, c, to(routes.GetExec, lease, exec))
}

// EndSession ends the shell that commands with this Session share.
func (c *Client) EndSession(ctx context.Context, lease, session string) error {
	return c.do(ctx, to(routes.EndSession, lease, session))
}
