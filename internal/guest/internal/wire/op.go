package wire

// Op names a call.
type Op string

// The calls that the host makes, with what it sends and what it gets. Types that are not declared
// here are those of package guest.
const (
	OpRun          Op = "run"           // Command, body → output, Outcome
	OpWait         Op = "wait"          // Target → output, Outcome
	OpStart        Op = "start"         // Command, body → Process
	OpOutput       Op = "output"        // Target → output, Exit
	OpInput        Op = "input"         // Target, body
	OpResize       Op = "resize"        // Target
	OpSignal       Op = "signal"        // Target
	OpKill         Op = "kill"          // Target
	OpKillAll      Op = "kill-all"      // nothing
	OpForget       Op = "forget"        // a list of ids
	OpProcesses    Op = "processes"     // nothing → a count, and a value for each Process
	OpBusy         Op = "busy"          // nothing → a boolean
	OpEndSession   Op = "end-session"   // a name
	OpWriteFile    Op = "write-file"    // File, body
	OpReadFile     Op = "read-file"     // File → the size, body
	OpRemove       Op = "remove"        // File
	OpWriteArchive Op = "write-archive" // File, body
	OpReadArchive  Op = "read-archive"  // File → -1, body
)

// OpStartWith is OpStart for a Command that has Transient, Timeout, Login or Note. An agent from before
// those fields refuses it, where it would ignore them.
const OpStartWith Op = "start-with"

// OpGiveBack takes a duration, and adds it to the Timeout of every command that is running with one.
const OpGiveBack Op = "give-back"

// MaxOp bounds the name of an Op.
const MaxOp = 64

// Bounds on the answer to OpProcesses.
const (
	// MaxRunning is how many commands may run at once, and MaxFinished how many that have ended
	// are remembered.
	MaxRunning  = 1024
	MaxFinished = 1024
	// MaxListedArgv is how many bytes of a command's arguments are listed, counting one more for each.
	MaxListedArgv = 4 << 10
	// MaxID bounds the name of a command or a session.
	MaxID = 512
	// MaxNote bounds the note of a command.
	MaxNote = 4 << 10
)

// Target names a command, with whatever else the op needs.
type Target struct {
	ID         string `json:"id"`
	MaxOutput  int    `json:"max_output,omitempty"`
	Stdout     int64  `json:"stdout,omitempty"`
	Stderr     int64  `json:"stderr,omitempty"`
	CloseAfter bool   `json:"close_after,omitempty"`
	Rows       uint16 `json:"rows,omitempty"`
	Cols       uint16 `json:"cols,omitempty"`
	Signal     int    `json:"signal,omitempty"`
}

// Outcome ends the answer to OpRun and OpWait.
type Outcome[Exit any] struct {
	Exit      Exit `json:"exit"`
	Truncated bool `json:"truncated,omitempty"`
	// An earlier agent leaves these out.
	OOMVictims   []string `json:"oom_victims,omitempty"`
	SessionEnded bool     `json:"session_ended,omitempty"`
}

// Bounds on an Outcome's OOMVictims: how many there are, and the bytes of each.
const (
	MaxVictims    = 64
	MaxVictimName = 64
)

// File names a file. Its paths are bytes, since JSON would spoil names that are not UTF-8.
type File struct {
	Path  []byte `json:"path"`
	Dir   []byte `json:"dir,omitempty"`
	User  string `json:"user,omitempty"`
	Mode  uint32 `json:"mode,omitempty"`
	Limit int64  `json:"limit,omitempty"`
}

// Error is a refusal as it travels.
type Error struct {
	Kind    string `json:"kind"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }
