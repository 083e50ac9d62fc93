package lease

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/statefile"
	"github.com/paddock-rl/paddock/internal/sandbox"
	"github.com/paddock-rl/paddock/internal/telemetry"
)

// How much a lease remembers of its commands. The keyLog keeps one that is dropped from running twice.
const (
	rememberedCommands = 1024
	rememberedBytes    = 64 << 20
)

var (
	errNeverStarted  = api.Errorf(api.CodeUnavailable, "the node's driver restarted before the command began; repeat the call")
	errResultDropped = errors.New("the result is no longer kept")
)

// start is what is written down before a command is sent to the agent.
type start struct {
	Seq int    `json:"seq"`
	ID  string `json:"id"`
	Key string `json:"key,omitempty"`
	// Unnamed says that the node made the ID up, so no repeat will come with it.
	Unnamed bool `json:"unnamed,omitempty"`
	// Request is a fingerprint.
	Request string `json:"request"`
	Episode string `json:"episode"`
	// Token is the agent's name for the command.
	Token     string        `json:"token"`
	At        time.Time     `json:"at"`
	Timeout   time.Duration `json:"timeout"`
	MaxOutput int           `json:"max_output"`
	Encoding  api.Encoding  `json:"encoding,omitempty"`
	Usage     sandbox.Usage `json:"usage"`
	Grading   bool          `json:"grading,omitempty"`
	// Left is what remains of Timeout, and Waited is how long the command has waited for the CPU. Both are written
	// again as it runs, so time in which no driver watched does not count. An earlier release wrote neither.
	Left   *time.Duration `json:"left,omitempty"`
	Waited time.Duration  `json:"waited,omitempty"`
	// Trace lets the next driver give the command its span.
	Trace telemetry.Parent `json:"trace,omitempty"`
}

// outcome has one of its fields set.
type outcome struct {
	Result *api.ExecResult `json:"result,omitempty"`
	Error  *api.Error      `json:"error,omitempty"`
}

// command is one entry of a history. Its fields below done are guarded by the history's mutex.
type command struct {
	start
	done     chan struct{}
	finished bool
	// unsaved holds an outcome that is not on disk, where all others are read from.
	unsaved *outcome
	bytes   int
}

// history is the commands that a lease remembers, so that a repeat joins the first run. Each has the file
// SEQ.start from before it runs, and SEQ.end once it has an outcome.
type history struct {
	dir  string
	keys *keyLog
	log  hclog.Logger

	mu                   sync.Mutex
	all                  []*command // oldest first
	byID, byKey          map[string]*command
	next, running, bytes int
}

// readStarts returns the commands that a lease's directory has, oldest first. It passes over only those
// that are damaged: one that was left out for a passing error would run again at its repeat.
func readStarts(dir string, log hclog.Logger) ([]start, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var starts []start
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".start" {
			continue
		}
		var s start
		switch err := statefile.Read(filepath.Join(dir, entry.Name()), recordVersion, &s); {
		case err == nil:
			starts = append(starts, s)
		case statefile.Lost(err):
			log.Error("a command's record is damaged", "error", err)
		default:
			return nil, err
		}
	}
	slices.SortFunc(starts, func(a, b start) int { return a.Seq - b.Seq })
	return starts, nil
}

// loadHistory returns a history of starts. Those that have no outcome in dir count as running.
func loadHistory(dir string, keys *keyLog, log hclog.Logger, starts []start) *history {
	h := &history{dir: dir, keys: keys, log: log, byID: map[string]*command{}, byKey: map[string]*command{}}
	for _, s := range starts {
		cmd := h.addLocked(s)
		if info, err := os.Stat(h.path(s, ".end")); err == nil {
			h.finishLocked(cmd, int(info.Size()))
		}
	}
	return h
}

// lastStep returns the highest step of the latest results. The lease's record is not written at each step.
func (h *history) lastStep() (step int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, cmd := range h.all[max(0, len(h.all)-api.MaxRunning):] {
		var out outcome
		if err := statefile.Read(h.path(cmd.start, ".end"), recordVersion, &out); err == nil && out.Result != nil {
			step = max(step, out.Result.Step)
		}
	}
	return step
}

// unfinished returns the commands that have no outcome.
func (h *history) unfinished() []*command {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(h.all), func(cmd *command) bool { return cmd.finished })
}

// busy reports whether any command has no outcome.
func (h *history) busy() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.running > 0
}

// latest returns the last command that had id, or nil.
func (h *history) latest(id string) *command {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.byID[id]
}

// idScope is the scope, in the keyLog, of the ids that callers give to the commands of an episode.
func idScope(episode string) string { return "id in " + episode }

// find returns the command that s repeats, or nil if s is new. An id counts only in the episode of s.
// It is a conflict if the command was dropped, or if the key or id came with another request.
func (h *history) find(s start) (*command, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	cmd, what := h.byKey[s.Key], "Idempotency-Key"
	if named := h.byID[s.ID]; cmd == nil && named != nil && named.Episode == s.Episode {
		cmd, what = named, "id "+strconv.Quote(s.ID)
	}
	if cmd != nil && cmd.Request != s.Request {
		return nil, api.Errorf(api.CodeConflict, "the %s was already used for another command", what)
	}
	if cmd != nil {
		return cmd, nil
	}
	dropped, err := h.keys.repeatsKey(commandKeys, s.Key, s.Request)
	if err == nil && !dropped && s.ID != "" {
		mismatch := "the id " + strconv.Quote(s.ID) + " was already used for another command"
		dropped, err = h.keys.repeats(useOf(idScope(s.Episode), s.ID, s.Request), mismatch)
	}
	if dropped {
		return nil, api.Errorf(api.CodeConflict, "the command has run, but its result is no longer kept")
	}
	return nil, err
}

// add writes down a command that find did not know. The caller lets no other add come in between.
func (h *history) add(s start) (*command, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.running >= api.MaxRunning {
		return nil, api.Errorf(api.CodeConflict, "the lease is running %d commands, which is the limit", api.MaxRunning)
	}
	if s.ID == "" {
		s.ID, s.Unnamed = newID(), true
	}
	s.Seq = h.next
	if err := h.saveStart(s); err != nil { // a repeat after a restart would run it a second time
		return nil, fmt.Errorf("the node cannot record the command: %w", err)
	}
	return h.addLocked(s), nil
}

func (h *history) addLocked(s start) *command {
	cmd := &command{start: s, done: make(chan struct{})}
	h.all = append(h.all, cmd)
	h.byID[s.ID] = cmd
	if s.Key != "" {
		h.byKey[s.Key] = cmd
	}
	h.next = s.Seq + 1
	h.running++
	return cmd
}

func (h *history) path(s start, suffix string) string {
	return filepath.Join(h.dir, strconv.Itoa(s.Seq)+suffix)
}

func (h *history) saveStart(s start) error {
	return statefile.Write(h.path(s, ".start"), recordVersion, s)
}

// saveOutcome reports whether the outcome is safely on disk.
func (h *history) saveOutcome(cmd *command, out outcome) bool {
	err := statefile.Write(h.path(cmd.start, ".end"), recordVersion, out)
	if err != nil {
		h.log.Error("a result would not survive a restart of the driver", "error", err)
	}
	return err == nil
}

// finish gives a command's outcome to all who wait for it. saved is what saveOutcome returned, if it was called.
func (h *history) finish(cmd *command, out outcome, saved bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !saved {
		cmd.unsaved = &out
	}
	bytes := 0
	if out.Result != nil {
		bytes = len(out.Result.Stdout) + len(out.Result.Stderr)
	}
	h.finishLocked(cmd, bytes)
	if errors.Is(out.Error, errNeverStarted) {
		h.forgetLocked(cmd)
	}
	h.trimLocked(cmd)
}

func (h *history) finishLocked(cmd *command, bytes int) {
	cmd.finished, cmd.bytes = true, bytes
	h.running--
	h.bytes += bytes
	close(cmd.done)
}

// trimLocked drops the oldest results and commands that are past the limits. It spares latest.
func (h *history) trimLocked(latest *command) {
	for i := 0; i < len(h.all) && (len(h.all) > rememberedCommands || h.bytes > rememberedBytes); i++ {
		switch cmd := h.all[i]; {
		case !cmd.finished || cmd == latest:
		case len(h.all) > rememberedCommands:
			if err := h.retireLocked(cmd.start); err != nil {
				return // the next command tries again
			}
			h.forgetLocked(cmd)
			i--
		case cmd.bytes > 0:
			h.bytes -= cmd.bytes
			cmd.bytes, cmd.unsaved = 0, nil
			_ = os.Truncate(h.path(cmd.start, ".end"), 0) // it goes with the lease at the latest
		}
	}
}

// retireLocked enters a command's key in the keyLog, and its id unless a later episode has begun.
// Until it has succeeded, the history must keep the command.
func (h *history) retireLocked(s start) error {
	var uses []keyUse
	if s.Key != "" {
		uses = append(uses, useOf(commandKeys, s.Key, s.Request))
	}
	if !s.Unnamed && s.Episode == h.all[len(h.all)-1].Episode {
		uses = append(uses, useOf(idScope(s.Episode), s.ID, s.Request))
	}
	return h.keys.add(uses...)
}

func (h *history) forgetLocked(cmd *command) {
	h.all = slices.DeleteFunc(h.all, func(other *command) bool { return other == cmd })
	if h.byID[cmd.ID] == cmd {
		delete(h.byID, cmd.ID)
	}
	delete(h.byKey, cmd.Key)
	h.bytes -= cmd.bytes
	_ = os.Remove(h.path(cmd.start, ".start")) // they go with the lease at the latest
	_ = os.Remove(h.path(cmd.start, ".end"))
}

// await waits for a command's outcome. The error is that of ctx, or errResultDropped.
func (h *history) await(ctx context.Context, cmd *command) (*outcome, error) {
	select {
	case <-cmd.done:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	h.mu.Lock()
	unsaved := cmd.unsaved
	h.mu.Unlock()
	if unsaved != nil {
		return unsaved, nil
	}
	var out outcome
	if err := statefile.Read(h.path(cmd.start, ".end"), recordVersion, &out); err != nil {
		return nil, errResultDropped
	}
	return &out, nil
}
