package lease

import (
	"slices"
	"strconv"

	"github.com/paddock-rl/paddock/api"
)

// The rules by which each kind of call uses the lease's keyLog. A key counts within its kind.
//
//	call      enters the log                 and a repeat then gets
//	command   when the history drops it      a conflict
//	reset     when it is among the oldest    the lease as it is
//	snapshot  once it is recorded            the snapshot while that is remembered, then a conflict
//	process   once it has started            the process while the sandbox has it, then a conflict
const (
	commandKeys  = "command"
	resetKeys    = "reset"
	snapshotKeys = "snapshot"
	processKeys  = "process"

	// rememberedResets is how many keys of resets stay in the lease's record. They are written with the
	// reset's own change to it, so a driver that is killed leaves both or neither.
	rememberedResets = 64
)

// commandIDs is the scope of the ids that callers give to the commands of an episode.
func commandIDs(episode string) string { return "id in " + episode }

// repeats says whether the log has a key already. It refuses one that came with another request,
// which it describes as mismatch, and a new one past the limit.
func (l *Lease) repeats(use keyUse, mismatch string) (bool, error) {
	request, used, count, err := l.keys.find(use.key)
	switch {
	case err != nil:
		return false, err
	case used && request != use.request:
		return false, api.Errorf(api.CodeConflict, "%s", mismatch)
	case !used && count >= api.MaxKeys:
		return false, api.Errorf(api.CodeConflict,
			"lease %s has used %d idempotency keys and ids, which is the limit; fork it, or take a new lease", l.ID, api.MaxKeys)
	}
	return used, nil
}

// repeatsKey is repeats for an Idempotency-Key, which may be empty. request is a fingerprint.
func (l *Lease) repeatsKey(kind, key, request string) (bool, error) {
	if key == "" {
		return false, nil
	}
	return l.repeats(useOf(kind, key, request), "the Idempotency-Key was already used for another "+kind)
}

// useKey enters the key of a call that has had its effect, and so must not fail for a full disk.
func (l *Lease) useKey(kind, key, request string) {
	if key == "" {
		return
	}
	if err := l.keys.add(useOf(kind, key, request)); err != nil {
		l.log.Error("an idempotency key would not survive a restart of the driver", "error", err)
	}
}

// refuseOldCommandLocked returns an error if s repeats a command that the history has dropped.
func (l *Lease) refuseOldCommandLocked(s start) error {
	repeated, err := l.repeatsKey(commandKeys, s.Key, s.Request)
	if err == nil && !repeated && s.ID != "" {
		mismatch := "the id " + strconv.Quote(s.ID) + " was already used for another command"
		repeated, err = l.repeats(useOf(commandIDs(l.state.Episode), s.ID, s.Request), mismatch)
	}
	if repeated {
		return api.Errorf(api.CodeConflict, "the command has run, but its result is no longer kept")
	}
	return err
}

// retireLocked enters a command's key and id. Until it has succeeded, the history must keep the command.
func (l *Lease) retireLocked(s start) error {
	var uses []keyUse
	if s.Key != "" {
		uses = append(uses, useOf(commandKeys, s.Key, s.Request))
	}
	if !s.Unnamed && s.Episode == l.state.Episode {
		uses = append(uses, useOf(commandIDs(s.Episode), s.ID, s.Request))
	}
	return l.keys.add(uses...)
}

// repeatsReset says whether a reset was made under key.
func (l *Lease) repeatsReset(key string) (bool, error) {
	l.mu.Lock()
	recent := slices.Contains(l.state.ResetKeys, key)
	l.mu.Unlock()
	if recent {
		return true, nil
	}
	return l.repeatsKey(resetKeys, key, "")
}

// noteResetLocked adds a key to the lease's state, which the caller saves, and moves the oldest to the log.
func (l *Lease) noteResetLocked(key string) {
	if key == "" {
		return
	}
	keys := append(slices.Clone(l.state.ResetKeys), key)
	for len(keys) > rememberedResets {
		if err := l.keys.add(useOf(resetKeys, keys[0], "")); err != nil {
			break // the next reset tries again
		}
		keys = keys[1:]
	}
	l.state.ResetKeys = keys
}

// refuseOldSnapshot returns an error if key led to a snapshot, which the caller has not found.
func (l *Lease) refuseOldSnapshot(key string, req api.SnapshotRequest) error {
	repeated, err := l.repeatsKey(snapshotKeys, key, fingerprint(req))
	if repeated {
		return api.Errorf(api.CodeConflict, "the snapshot was taken, but it or its id is no longer kept; list the lease's snapshots")
	}
	return err
}

// startedProcess answers a repeat of the call that started a process.
func (l *Lease) startedProcess(id string) (api.Process, error) {
	process, err := l.Process(id)
	if api.CodeOf(err) == api.CodeNotFound {
		return process, api.Errorf(api.CodeConflict, "process %q was started, but is no longer kept", id)
	}
	return process, err
}
