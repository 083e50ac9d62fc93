package grading

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/grading/guard"
	"github.com/paddock-rl/paddock/internal/grading/witness"
	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

const (
	// rootUser needs no /etc/passwd.
	rootUser = "0:0"
	// maxLogs bounds the files of api.VerifierDir that are read, and logDepth how deep they may lie.
	maxLogs  = 100
	logDepth = 3
)

// Sandbox is where a verifier runs.
type Sandbox struct {
	guard.Sandbox
	// OpenNetwork gives the sandbox the verifier's network.
	OpenNetwork func()
	// Run runs a command through agent within a time limit, and then kills all that it has left running.
	Run func(agent *guest.Client, command guest.Command, limit time.Duration) (api.ExecResult, error)
}

// verifier is a task's verifier in one sandbox.
type verifier struct {
	task    *Task
	sandbox Sandbox
	// agent reaches the files and runs the commands that are the verifier's. With private set, no other process can see those.
	agent   *guest.Client
	private bool
	// env starts the witnesses.
	env []string
}

// newVerifier puts the hidden tests and an empty api.VerifierDir in a sandbox, and opens its network.
// With a guard, it does so in the private view.
func newVerifier(ctx context.Context, sb Sandbox, task *Task, private *guard.Guard) (*verifier, error) {
	v := &verifier{task: task, sandbox: sb, agent: sb.Agent, private: private != nil}
	if v.private {
		if err := v.enterPrivateView(ctx); err != nil {
			return nil, fmt.Errorf("hiding the tests from the sandbox's processes: %w", err)
		}
		if err := private.RenewTestDirs(ctx, v.agent); err != nil {
			return nil, fmt.Errorf("emptying the tests' directories: %w", err)
		}
	}
	// This comes second, since a private directory starts as a copy of one that other processes can write.
	if err := v.renewDirs(ctx); err != nil {
		return nil, fmt.Errorf("making %s: %w", api.VerifierDir, err)
	}
	if err := v.writeTests(ctx); err != nil {
		return nil, fmt.Errorf("writing the hidden tests: %w", err)
	}
	sb.OpenNetwork()
	return v, nil
}

// renewDirs leaves an empty api.VerifierDir that only the verifier's user can write, in a parent that only root can.
// The rest of that parent stays, for a verifier that reads what the steps logged.
func (v *verifier) renewDirs(ctx context.Context) error {
	for _, dir := range []string{api.VerifierDir, witness.Dir} {
		if err := v.agent.Remove(ctx, guest.File{Path: dir}); err != nil {
			return err
		}
	}
	var dirs tarball
	dirs.addDir(path.Dir(api.VerifierDir), 0o755)
	dirs.addDir(witness.Dir, 0o1777)
	if err := dirs.unpack(ctx, v.agent, rootUser); err != nil {
		return err
	}
	var own tarball
	own.addDir(api.VerifierDir, 0o755)
	return own.unpack(ctx, v.agent, v.task.command.User)
}

func (v *verifier) enterPrivateView(ctx context.Context) (err error) {
	testDirs := guard.TestDirs(v.task.guarded)
	files := slices.DeleteFunc(v.task.hidden(), func(name string) bool {
		return slices.ContainsFunc(testDirs, func(dir string) bool { return within(name, dir) })
	})
	v.agent, err = v.sandbox.Agent.Private(ctx, slices.Concat(testDirs, []string{api.VerifierDir, witness.Dir}), files)
	if refusal, ok := errors.AsType[*guest.Error](err); ok && refusal.Kind == guest.KindInvalid {
		return fmt.Errorf("the sandbox's agent or kernel is too old: %s", refusal.Message) // not wrapped: no guest can cause this
	}
	return err
}

func (v *verifier) writeTests(ctx context.Context) error {
	t := v.task
	for _, archive := range t.request.VerifyArchives {
		unpacked, err := gzip.NewReader(bytes.NewReader(archive.TarGz))
		if err == nil {
			err = v.agent.WriteArchive(ctx, guest.File{Path: t.resolve(archive.Path), User: rootUser}, unpacked)
		}
		if err != nil {
			return err
		}
	}
	var files tarball
	files.addFiles(t, t.request.VerifyFiles)
	for _, name := range guard.Answers(t.guarded) {
		if text := t.guarded.Hidden[name]; text != "" && !t.trustsEpisode() {
			files.addFile(name, text, 0o600)
		}
	}
	return files.unpack(ctx, v.agent, t.command.User)
}

func (v *verifier) installWitnesses(ctx context.Context, baseline witness.Report) (err error) {
	t := v.task
	v.env, err = witness.Install(ctx, v.agent, witness.Task{
		Hidden: t.hidden(), SiteDirs: guard.SiteDirs(v.sandbox.Layers, t.guarded), Text: t.guarded.Text,
		Env: t.command.Env, Cwd: t.command.Dir, User: t.command.User, Baseline: baseline,
	})
	return err
}

// run runs the task's command once.
func (v *verifier) run(stdin string, maxOutput int, limit time.Duration) (api.ExecResult, error) {
	command := v.task.command
	command.Env = slices.Concat(command.Env, v.env)
	command.Stdin, command.MaxOutput, command.Secret = []byte(stdin), maxOutput, true
	return v.sandbox.Run(v.agent, command, limit)
}

// verify runs the verifier, and reads what it has left.
func (v *verifier) verify(ctx context.Context) (outcome, error) {
	if err := witness.Begin(ctx, v.agent, v.task.hidden()); err != nil {
		return outcome{}, err
	}
	result, err := v.run("", api.DefaultOutputBytes, api.Duration(v.task.request.VerifyTimeoutSeconds, api.DefaultTimeout))
	if err != nil {
		return outcome{}, err
	}
	o := outcome{result: result, logs: map[string]string{}}
	entries, err := v.agent.List(ctx, guest.File{Path: api.VerifierDir}, logDepth)
	if err != nil {
		return o, unlessRefused(err) // the verifier may have removed the directory
	}
	// The reward files come first, so that no other can use up their room.
	rank := func(f wiretypes.FileInfo) int { return slices.Index(rewardFiles, logName(f)) }
	slices.SortStableFunc(entries, func(a, b wiretypes.FileInfo) int { return rank(b) - rank(a) })
	room := int64(api.MaxLogsBytes)
	for _, entry := range entries[:min(len(entries), maxLogs)] {
		text, readable, err := v.readLog(ctx, entry, min(room, api.MaxLogBytes))
		switch {
		case err != nil:
			return o, err
		case readable:
			o.logs[logName(entry)] = strings.ToValidUTF8(text, "\uFFFD")
			room -= int64(len(text))
		default:
			o.unreadable = append(o.unreadable, logName(entry))
		}
	}
	return o, nil
}

func logName(entry wiretypes.FileInfo) string {
	return strings.TrimPrefix(entry.Path, api.VerifierDir+"/")
}

// readLog follows no link, since one could lead to a file that the verifier is unable to overwrite.
func (v *verifier) readLog(ctx context.Context, entry wiretypes.FileInfo, limit int64) (text string, readable bool, err error) {
	if entry.Type != wiretypes.FileRegular || entry.Size > limit {
		return "", false, nil
	}
	return v.read(ctx, entry.Path, limit)
}

// read finds a file unreadable if it is missing, over limit, or no regular file.
func (v *verifier) read(ctx context.Context, name string, limit int64) (text string, readable bool, err error) {
	file, _, err := v.agent.ReadFile(ctx, guest.File{Path: name}, limit)
	if err != nil {
		return "", false, unlessRefused(err)
	}
	defer file.Close()
	data, err := io.ReadAll(file)
	return string(data), err == nil, unlessRefused(err)
}

func unlessRefused(err error) error {
	if guest.IsRefusal(err) {
		return nil
	}
	return err
}

// tarball collects files in memory, so that the agent can write them all in one call.
type tarball struct {
	data   bytes.Buffer
	writer *tar.Writer
}

func (b *tarball) add(header tar.Header, content string) {
	if b.writer == nil {
		b.writer = tar.NewWriter(&b.data)
	}
	header.Name, header.Size, header.ModTime = header.Name[1:], int64(len(content)), time.Now().Truncate(time.Second)
	_ = b.writer.WriteHeader(&header) // unpack finds a failure
	_, _ = io.WriteString(b.writer, content)
}

func (b *tarball) addDir(name string, mode int64) {
	b.add(tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: mode}, "")
}

func (b *tarball) addFile(name, content string, mode int64) {
	b.add(tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode}, content)
}

// addFiles adds files of a task. One that starts with #! is executable.
func (b *tarball) addFiles(t *Task, files map[string]string) {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		mode := int64(0o644)
		if strings.HasPrefix(files[name], "#!") {
			mode = 0o755
		}
		b.addFile(t.resolve(name), files[name], mode)
	}
}

// unpack replaces whatever is at the files' paths, and gives them to user.
func (b *tarball) unpack(ctx context.Context, agent *guest.Client, user string) error {
	if b.writer == nil {
		return nil
	}
	if err := b.writer.Close(); err != nil {
		return err
	}
	return agent.WriteArchive(ctx, guest.File{Path: "/", User: user}, &b.data)
}
