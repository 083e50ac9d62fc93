package rollout

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/rollout/harbor"
)

const (
	logsDir     = "/logs"
	verifierDir = logsDir + "/verifier"
	// rootUser needs no /etc/passwd.
	rootUser = "0:0"
	// A disk without this much room is full, before grading and after it.
	roomBefore = 16 << 10
	roomAfter  = 1 << 20
)

var errEgressRefused = errors.New(`field "verify_egress"`)

// prepareGrading undoes whatever the steps could have done to forge a reward. It runs no program
// of the image, since the steps may have replaced any.
func (e *episode) prepareGrading(ctx context.Context) error {
	t := e.task
	if !t.KeepProcesses {
		err := e.watch(ctx, func(ctx context.Context) error { return e.client.KillProcesses(ctx, e.lease) })
		if err != nil {
			return fmt.Errorf("ending the steps' processes: %w", err)
		}
	}
	if t.VerifyEgress != nil {
		if err := e.setEgress(ctx, *t.VerifyEgress); api.CodeOf(err) == api.CodeForbidden {
			return fmt.Errorf("%w: %w", errEgressRefused, err)
		} else if err != nil {
			return err
		}
	}
	if t.harbor != nil {
		if err := e.upload(ctx, t.harbor.Tests, harbor.TestsDir); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(t.VerifyFiles)) {
		path, content, opts := t.resolve(name), t.VerifyFiles[name], api.WriteOptions{User: t.VerifyUser, Mode: 0o644}
		if strings.HasPrefix(content, "#!") {
			opts.Mode = 0o755
		}
		// Written through a planted link, a test could end up anywhere.
		if err := e.remove(ctx, path); err != nil {
			return err
		}
		if err := e.write(ctx, path, content, opts); err != nil {
			return err
		}
	}
	// This comes after the hidden files, so that a planted link cannot lead one of them into the verifier's directory.
	if err := e.renewVerifierDir(ctx); err != nil {
		return err
	}
	return e.checkRoom(ctx, roomBefore)
}

// checkRoom finds a full disk. On one, a verifier leaves reward.txt empty, which would mask the episode.
func (e *episode) checkRoom(ctx context.Context, size int) error {
	const probe = verifierDir + "/.room"
	if err := e.write(ctx, probe, strings.Repeat("x", size), api.WriteOptions{User: rootUser}); err != nil {
		return fmt.Errorf("checking that a reward can be written: %w", err)
	}
	return e.remove(ctx, probe)
}

// renewVerifierDir leaves an empty directory that only the verifier's user can write, in a parent
// that only root can. The rest of /logs stays, for a verifier that reads what the steps logged.
func (e *episode) renewVerifierDir(ctx context.Context) error {
	if err := e.watch(ctx, e.checkLogsDir); err != nil {
		return fmt.Errorf("checking %s: %w", logsDir, err)
	}
	if err := e.makeDir(ctx, "/", "logs", rootUser); err != nil {
		return err
	}
	if err := e.remove(ctx, verifierDir); err != nil {
		return err
	}
	return e.makeDir(ctx, logsDir, "verifier", e.task.VerifyUser)
}

// checkLogsDir refuses a /logs that is there and is no directory. A link could lead to a place
// that the steps' user controls. The first header of an archive describes the path itself.
func (e *episode) checkLogsDir(ctx context.Context) error {
	archive, err := e.client.ReadArchive(ctx, e.lease, logsDir)
	if absent(err) {
		return nil
	}
	if err != nil {
		return err
	}
	defer archive.Close()
	header, err := tar.NewReader(archive).Next()
	if _, ok := errors.AsType[*api.Error](err); ok || ctx.Err() != nil {
		return errors.Join(err, ctx.Err())
	}
	if err != nil || header.Typeflag != tar.TypeDir {
		return &api.Error{Code: api.CodeConflict, Message: "it is not a directory", Fault: api.FaultGuest}
	}
	return nil
}

func (e *episode) makeDir(ctx context.Context, parent, name, user string) error {
	if err := e.writeDirs(ctx, parent, user, 0o755, name); err != nil {
		return fmt.Errorf("making the directory %s in %s: %w", name, parent, err)
	}
	return nil
}

// writeDirs makes parent if it is missing, and in it the named directories, as user.
func (e *episode) writeDirs(ctx context.Context, parent, user string, mode int64, names ...string) error {
	return e.watch(ctx, func(ctx context.Context) error {
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for _, name := range names {
			_ = w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: mode, ModTime: time.Now()}) // into memory
		}
		_ = w.Close()
		return e.client.WriteArchive(ctx, e.lease, parent, bytes.NewReader(archive.Bytes()), api.WriteOptions{User: user})
	})
}

// absent reports a missing path. A missing lease looks the same, and confirm tells them apart.
func absent(err error) bool {
	return api.CodeOf(err) == api.CodeNotFound && refused(err)
}

// grade runs the verifier and reads its reward.
func (e *episode) grade(ctx context.Context) verdict {
	result, err := e.client.Exec(ctx, e.lease, e.task.verifyRequest())
	if err != nil {
		return e.blameCommand(fmt.Errorf("verify: %w", err))
	}
	e.verify = &result
	if result.TimedOut {
		limit := api.Duration(e.task.VerifyTimeoutSeconds, api.DefaultTimeout)
		return verdict{status: StatusVerifyTimeout, err: fmt.Errorf("verify did not finish in %s", limit)}
	}
	return e.readReward(ctx, result)
}

const rewardFile = verifierDir + "/reward.txt"

// rewardFormat is a file in which a verifier may leave its reward.
type rewardFormat struct {
	path  string
	limit int
	parse func(text []byte) (float64, error)
}

var (
	plainReward = rewardFormat{rewardFile, 1 << 10, parseNumber}
	namedReward = rewardFormat{verifierDir + "/reward.json", 1 << 20, parseNamed}
)

// readReward judges a verifier that has ended.
func (e *episode) readReward(ctx context.Context, result api.ExecResult) verdict {
	formats := []rewardFormat{plainReward}
	if e.task.harbor != nil {
		formats = []rewardFormat{namedReward, plainReward}
	}
	for _, format := range formats {
		text, err := e.read(ctx, format.path, format.limit+1)
		if absent(err) {
			continue
		} else if err != nil {
			return blameSteps(fmt.Errorf("reading %s: %w", format.path, err))
		}
		reward, err := format.parse(bytes.TrimPrefix(text, []byte("\ufeff")))
		if len(text) > format.limit {
			err = fmt.Errorf("holds more than %d KiB", format.limit>>10)
		}
		if err != nil {
			return e.noReward(ctx, fmt.Errorf("%s %w", format.path, err))
		}
		return verdict{status: StatusOK, reward: reward}
	}
	switch {
	case result.ExitCode == nil || *result.ExitCode != 0:
		return verdict{status: StatusOK, reward: 0}
	case e.task.harbor != nil:
		// Such a script usually exits 0 whether its tests pass or not.
		return e.noReward(ctx, fmt.Errorf("the verifier exited 0, and wrote neither reward.txt nor reward.json in %s", verifierDir))
	default:
		return verdict{status: StatusOK, reward: 1}
	}
}

// noReward masks the episode, unless the steps filled the disk so that no reward could be written.
func (e *episode) noReward(ctx context.Context, why error) verdict {
	if err := e.checkRoom(ctx, roomAfter); err != nil {
		return blameSteps(err)
	}
	return verdict{status: StatusInvalidReward, err: why}
}

func (e *episode) read(ctx context.Context, path string, limit int) (text []byte, err error) {
	err = e.watch(ctx, func(ctx context.Context) error {
		file, err := e.client.ReadFile(ctx, e.lease, path)
		if err != nil {
			return err
		}
		defer file.Close()
		text, err = io.ReadAll(io.LimitReader(file, int64(limit)))
		return err
	})
	return text, err
}

// decimal leaves out the words and hexadecimal forms that ParseFloat also takes.
var decimal = regexp.MustCompile(`^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$`)

func parseNumber(text []byte) (float64, error) {
	number := strings.TrimSpace(string(text))
	reward, err := strconv.ParseFloat(number, 64)
	if err != nil || !decimal.MatchString(number) {
		return 0, fmt.Errorf("holds %.40q, not one finite number", text)
	}
	return reward, nil
}

// parseNamed takes the member "reward" of an object, or else its only member. As in Harbor, true is 1.
func parseNamed(text []byte) (float64, error) {
	var rewards map[string]json.RawMessage
	if json.Unmarshal(text, &rewards) != nil || len(rewards) == 0 {
		return 0, fmt.Errorf(`holds %.40q, not an object such as {"reward": 1}`, text)
	}
	names, name := slices.Sorted(maps.Keys(rewards)), "reward"
	if len(names) == 1 {
		name = names[0]
	}
	switch value := rewards[name]; string(value) {
	case "":
		return 0, fmt.Errorf(`has several rewards, and none is named "reward": %.200s`, strings.Join(names, ", "))
	case "true":
		return 1, nil
	case "false":
		return 0, nil
	default:
		return parseNumber(value)
	}
}
