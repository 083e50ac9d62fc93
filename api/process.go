package api

// ProcessRequest starts a program and returns at once.
type ProcessRequest struct {
	Program
	// OpenStdin keeps stdin open for writes. Without it or a TTY, the process reads end of input.
	OpenStdin bool `json:"open_stdin,omitempty"`
	// TTY runs the process on a terminal of this size. All its output is then stdout.
	TTY *TerminalSize `json:"tty,omitempty"`
	// Backpressure makes the process wait when its output is not being read, so that none is lost.
	// Without it, output older than ProcessOutputBytes is dropped.
	Backpressure bool `json:"backpressure,omitempty"`
	// Transient is for a process that is followed like a command. It has Backpressure until its last reader
	// leaves, and again while it has one. Once it has exited and was read, later commands make the sandbox forget it.
	Transient bool `json:"transient,omitempty"`
	// TimeoutSeconds kills the process and all that it started, if it is still running by then.
	TimeoutSeconds *float64 `json:"timeout_seconds,omitempty"`
	// Login sets LOGNAME, and starts the process in its user's home unless Cwd or the template names a directory.
	Login bool `json:"login,omitempty"`
	// Note is up to MaxNoteBytes of text that the Process shows.
	Note string `json:"note,omitempty"`
}

// MaxNoteBytes bounds the note of a process.
const MaxNoteBytes = 4096

// TerminalSize is the size of a terminal in characters.
type TerminalSize struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Process is a program started in the background.
type Process struct {
	ID   string   `json:"id"`
	PID  int      `json:"pid"`
	Argv []string `json:"argv"`
	// Exit is nil while the process runs.
	Exit *ProcessExit `json:"exit"`
	Note string       `json:"note,omitempty"`
	// StdoutBytes and StderrBytes are the offsets at which its next output will start.
	StdoutBytes int64 `json:"stdout_bytes,omitempty"`
	StderrBytes int64 `json:"stderr_bytes,omitempty"`
}

// ProcessExit is how a process ended.
type ProcessExit struct {
	// ExitCode is 128 plus the signal after a signal.
	ExitCode  int  `json:"exit_code"`
	Signal    *int `json:"signal"`
	OOMKilled bool `json:"oom_killed"`
	TimedOut  bool `json:"timed_out,omitempty"`
	// Disturbed lists what went wrong on our side while the process ran.
	Disturbed []string `json:"disturbed,omitempty"`
}

// ProcessList is the reply of GET /v1/leases/{id}/processes.
type ProcessList struct {
	Processes []Process `json:"processes"`
}

// SignalRequest sends a signal, named like "SIGINT", to a process's group.
type SignalRequest struct {
	Signal string `json:"signal"`
}

// OutputEvent is one line of a process's output stream. The last line has Exit or Error.
type OutputEvent struct {
	// Stream is "stdout" or "stderr".
	Stream string `json:"stream,omitempty"`
	// Offset is where Data starts in its stream. A gap means that output was dropped.
	Offset int64        `json:"offset"`
	Data   []byte       `json:"data,omitempty"`
	Exit   *ProcessExit `json:"exit,omitempty"`
	Error  *Error       `json:"error,omitempty"`
}
