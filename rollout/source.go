package rollout

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/jsonl"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// taskLine is a line of a task file.
type taskLine struct {
	Task
	// These take the place of the Task's, since decodeSteps accepts text that no other field may have.
	Steps       json.RawMessage `json:"steps"`
	HarborSteps json.RawMessage `json:"harbor_steps"`
	// Harbor is the path of a task directory, which gives the other fields their defaults.
	Harbor string `json:"harbor"`
}

func (l *taskLine) decode(line jsonl.Line) (err error) {
	if err := line.Decode(l); err != nil {
		return err
	}
	if l.Task.Steps, err = decodeSteps(l.Steps); err != nil {
		return fmt.Errorf(`field "steps" %w`, err)
	}
	if l.Task.HarborSteps, err = decodeNamedSteps(l.HarborSteps); err != nil {
		return fmt.Errorf(`field "harbor_steps" %w`, err)
	}
	return nil
}

// ReadTasks reads a file with one task a line. A bad line becomes a Task with Err set, and does
// not disturb the others. The error is for a file that cannot be read at all, or holds no task.
func ReadTasks(r io.Reader) ([]Task, error) { return Source{}.ReadTasks(r) }

// ReadTasks is the function of that name, for lines whose directories are found through s.
func (s Source) ReadTasks(r io.Reader) ([]Task, error) {
	lines, err := jsonl.Read(r)
	if err != nil {
		return nil, err
	}
	if len(lines) == 0 {
		return nil, errors.New("the file holds no task")
	}
	var tasks []Task
	taken, dirs := map[string]int{}, map[string]*harbor.Task{}
	for _, line := range lines {
		task, err := s.decode(line, dirs)
		if err == nil {
			err = task.check()
		}
		if first, ok := taken[task.ID.String()]; ok {
			err = fmt.Errorf(`field "id": %q is taken by line %d`, task.ID, first)
			task.ID = ID{}
		} else if task.ID != (ID{}) {
			taken[task.ID.String()] = line.Number
		}
		if err != nil {
			task = Task{ID: task.ID, Err: fmt.Errorf("line %d: %w", line.Number, err)}
		}
		task.Line = line.Number
		tasks = append(tasks, task)
	}
	return tasks, nil
}

// decode keeps in dirs the directories that it has read, since many lines may name one.
func (s Source) decode(line jsonl.Line, dirs map[string]*harbor.Task) (Task, error) {
	var read taskLine
	err := read.decode(line)
	if err != nil || read.Harbor == "" {
		return read.Task, err
	}
	if dirs[read.Harbor] == nil {
		if dirs[read.Harbor], err = s.readHarbor(read.Harbor); err != nil {
			return read.Task, fmt.Errorf(`field "harbor": %w`, err)
		}
	}
	defaults := fromHarbor(dirs[read.Harbor])
	read.Task = fromHarbor(defaults.harbor)
	err = read.decode(line)
	if read.Run != "" && read.Verify == defaults.Verify {
		read.Verify = ""
	}
	// A null leaves a field out.
	read.TimeoutSeconds = cmp.Or(read.TimeoutSeconds, defaults.TimeoutSeconds)
	read.VerifyTimeoutSeconds = cmp.Or(read.VerifyTimeoutSeconds, defaults.VerifyTimeoutSeconds)
	return read.Task, cmp.Or(err, read.checkHarbor())
}

// Agent says what stands in for a policy in a task directory.
type Agent string

// The agents have Harbor's names. The oracle runs the task's solution, and the other does nothing.
const (
	AgentOracle Agent = "oracle"
	AgentNop    Agent = "nop"
)

// readsAtOnce is for directories, which are read whole for their digests.
const readsAtOnce = 8

// Source says where tasks lie, and what of this machine they may see.
type Source struct {
	// Dir is where relative paths start. The default is the working directory.
	Dir string
	// LookupEnv gives the variables that a Harbor task names. By default it has none.
	LookupEnv harbor.LookupEnv
}

// ReadDirs makes a task of each Harbor task directory under s.Dir, with its path from there as
// its id. As in ReadTasks, a bad one becomes a Task with Err set.
func (s Source) ReadDirs(agent Agent) ([]Task, error) {
	if agent != AgentOracle && agent != AgentNop {
		return nil, fmt.Errorf("the agent must be %s or %s, not %.40q", AgentOracle, AgentNop, agent)
	}
	root, err := filepath.Abs(s.Dir)
	if err != nil {
		return nil, err
	}
	names, err := harbor.Find(root)
	if err != nil {
		return nil, err
	}
	tasks := make([]Task, len(names))
	var reads errgroup.Group
	reads.SetLimit(readsAtOnce)
	for i, name := range names {
		reads.Go(func() error {
			task, err := s.readDir(name, agent)
			if err != nil {
				task = Task{Err: err}
			}
			if name == "." {
				name = filepath.Base(root)
			}
			task.ID = ID{text: strings.ToValidUTF8(name, "?")}
			tasks[i] = task
			return nil
		})
	}
	return tasks, reads.Wait()
}

func (s Source) readDir(name string, agent Agent) (Task, error) {
	dir, err := s.readHarbor(name)
	if err != nil {
		return Task{}, err
	}
	task := fromHarbor(dir)
	if agent == AgentOracle {
		oracle, err := task.oracle()
		if err != nil {
			return Task{}, err
		}
		task = *oracle
	}
	return task, task.checkContent()
}

func (s Source) readHarbor(path string) (*harbor.Task, error) {
	if !filepath.IsAbs(path) {
		path = filepath.Join(s.Dir, path)
	}
	if s.LookupEnv == nil {
		s.LookupEnv = func(string) (string, bool) { return "", false }
	}
	return harbor.Read(path, s.LookupEnv)
}

// fromHarbor sets the defaults of a line. The rest stays in dir, and its variables, which
// may be secrets that change, stay out of the digest.
func fromHarbor(dir *harbor.Task) Task {
	// Many tasks ask for a server that is still running.
	task := Task{harbor: dir, Cwd: dir.WorkDir, KeepProcesses: true, Verify: harbor.TestScript}
	if !dir.MultiStep() { // otherwise each stage has its own
		task.User, task.TimeoutSeconds = dir.Agent.User, timeLimit(dir.Agent.Timeout)
		task.VerifyUser, task.VerifyTimeoutSeconds = dir.Verifier.User, timeLimit(dir.Verifier.Timeout)
	}
	return task
}

// checkHarbor refuses a line that sets a field which its task directory decides.
func (t *Task) checkHarbor() error {
	if t.Template != "" || t.Image != "" || t.Egress != nil || t.VerifyEgress != nil {
		return errors.New(`field "harbor" does not go with "template", "image", "egress" or "verify_egress": the directory says those`)
	}
	return nil
}
