package driver_test

import (
	"bytes"
	"context"
	"debug/elf"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/sandbox/pidfd"
)

// agentStopper is a program that does `kill -STOP 1`, for a root that has no shell.
func agentStopper(t *testing.T) *bytes.Buffer {
	const base, headerSize, segmentSize = 0x400000, 64, 56
	code := []byte{
		0xb8, syscall.SYS_KILL, 0, 0, 0, // mov $SYS_kill, %eax
		0xbf, 1, 0, 0, 0, // mov $1, %edi
		0xbe, byte(syscall.SIGSTOP), 0, 0, 0, // mov $SIGSTOP, %esi
		0x0f, 0x05, // syscall
		0x0f, 0x0b, // ud2
	}
	size := uint64(headerSize + segmentSize + len(code))
	header := elf.Header64{
		Ident: [elf.EI_NIDENT]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
		Type:  uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: uint32(elf.EV_CURRENT),
		Entry: base + headerSize + segmentSize, Phoff: headerSize, Ehsize: headerSize, Phentsize: segmentSize, Phnum: 1,
	}
	segment := elf.Prog64{Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_X), Vaddr: base, Filesz: size, Memsz: size}
	var program bytes.Buffer
	for _, part := range []any{header, segment, code} {
		require.NoError(t, binary.Write(&program, binary.LittleEndian, part))
	}
	return &program
}

// signalSentries sends a signal to all the node's sentries.
func (r *rig) signalSentries(t *testing.T, signal syscall.Signal) {
	records, err := filepath.Glob(filepath.Join(r.config.StateDir, "*", "*", "sandboxes", "*", "record.json"))
	require.NoError(t, err)
	require.NotEmpty(t, records)
	for _, path := range records {
		var record struct{ Sentry pidfd.Identity }
		data, _ := os.ReadFile(path) // A sandbox may have gone, or not have started yet.
		_ = json.Unmarshal(data, &record)
		if sentry, err := pidfd.Find(record.Sentry); err == nil {
			_ = sentry.Signal(signal)
			sentry.Close()
		}
	}
}

func TestSilentAgentIsBlamedOnWhoeverStoppedIt(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.config.WatchdogSeconds, r.config.Spares = 2, 0
	r.restart(t)
	r.addSlots(t, 1)
	lease, err := r.api.CreateLease(ctx, api.LeaseRequest{})
	require.NoError(t, err)
	requireFailure := func(reason api.Reason, verdict api.Verdict, detail string) {
		_, err := r.once.Exec(ctx, lease.ID, api.ExecRequest{Program: api.Program{Argv: []string{"/stop"}}})
		require.Error(t, err)
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			view := r.view(t, lease.ID)
			require.Equal(t, []any{api.StateFailed, reason, verdict}, []any{view.State, view.Reason, view.Verdict()})
			require.Contains(t, view.Detail, detail)
		}, time.Minute, 20*time.Millisecond)
	}

	require.NoError(t, r.api.WriteFile(ctx, lease.ID, "/stop", agentStopper(t), api.WriteOptions{Mode: 0o755}))
	requireFailure(api.ReasonGuestDied, api.VerdictGuest, "the guest stopped its agent")

	_, err = r.api.Reset(ctx, lease.ID, api.ResetRequest{})
	require.NoError(t, err)
	r.signalSentries(t, syscall.SIGSTOP)
	requireFailure(api.ReasonRuntimeCrashed, api.VerdictPlatform, "the host has stopped")
}

func TestACopyOfAGuestThatStoppedItsAgentIsTheGuestsFault(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t), t.Context()
	r.addSlots(t, 2)
	id := r.lease(t, api.LeaseRequest{})
	require.NoError(t, r.api.WriteFile(ctx, id, "/stop", agentStopper(t), api.WriteOptions{Mode: 0o755}))
	running, hangUp := context.WithTimeout(ctx, 2*time.Second)
	defer hangUp()
	_, err := r.once.Exec(running, id, api.ExecRequest{Program: api.Program{Argv: []string{"/stop"}}})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	snapshot, err := r.api.CreateSnapshot(ctx, id, api.SnapshotRequest{})
	require.NoError(t, err)
	_, err = r.api.Pause(ctx, id, api.PauseRequest{})
	require.NoError(t, err)

	r.config.WatchdogSeconds = 2
	r.restart(t)
	requireGuests := func(id string) {
		t.Helper()
		eventually(t, func(t *assert.CollectT) { // on a busy host the program may get to run only in the copy
			_, err := r.api.Stat(ctx, id, "/file")
			require.Equal(t, api.CodeSandboxFailed, api.CodeOf(err), err)
		})
		require.Equal(t, api.VerdictGuest, r.view(t, id).Verdict())
	}
	if _, err := r.api.Resume(ctx, id, api.ResumeRequest{}); err != nil { // if the lease has failed already
		require.Equal(t, api.CodeSandboxFailed, api.CodeOf(err), err)
	}
	requireGuests(id)

	_, err = r.api.Reset(ctx, id, api.ResetRequest{Snapshot: snapshot.ID})
	require.NoError(t, err)
	requireGuests(id)

	copied, err := r.api.CreateLease(ctx, api.LeaseRequest{Snapshot: snapshot.ID})
	require.NoError(t, err)
	requireGuests(copied.ID)
}
