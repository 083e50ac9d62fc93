package rollout

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/paddock-rl/paddock/internal/jsonl"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

// taskLine is a line of a task file.
type taskLine struct {
	Task
	// Harbor is the path of a task directory, which gives the other fields their defaults.
	Harbor string `json:"harbor"`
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
	err := line.Decode(&read)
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
	err = line.Decode(&read)
	// A null leaves a field out.
	read.TimeoutSeconds = cmp.Or(read.TimeoutSeconds, defaults.TimeoutSeconds)
	read.VerifyTimeoutSeconds = cmp.Or(read.VerifyTimeoutSeconds, defaults.VerifyTimeoutSeconds)
	return read.Task, cmp.Or(err, read.checkHarbor())
}
