package api

import (
	"bytes"
	"encoding/json"
)

// Verdict says whether an outcome can become a reward. The node records a fault and a disturbed list.
// This file alone derives the verdict from them, every reply carries it, and clients read that.
type Verdict string

// The verdicts.
const (
	// VerdictSound says that nothing went wrong on the platform's side. Grade the outcome, whatever it is.
	VerdictSound Verdict = "sound"
	// VerdictGuest says that the guest broke its sandbox, and the platform played no part. It scores 0.
	VerdictGuest Verdict = "guest"
	// VerdictPlatform says that a fault of the platform may have changed the outcome. It is never a reward.
	VerdictPlatform Verdict = "platform"
)

// Codes in the disturbed list: faults of the platform that the guest could have noticed.
const (
	DisturbedNodeOutOfMemory = "node_out_of_memory"
	DisturbedNodeOutOfDisk   = "node_out_of_disk"
	DisturbedConnectionCut   = "connection_cut"
	// DisturbedVolumeAhead says that a volume may hold writes which a moved sandbox will make again.
	DisturbedVolumeAhead = "volume_ahead"
	// DisturbedProcessKilled says that something on the host killed a process of the guest.
	DisturbedProcessKilled = "process_killed"
	// DisturbedClockJumped says that a move stopped the guest at its work, while its timers ran on.
	DisturbedClockJumped = "clock_jumped"
	// DisturbedCPUStarved says that a grading command was kept from the CPU for long enough to upset its own timers.
	DisturbedCPUStarved = "cpu_starved"
)

// Fault returns the side to blame, or "" for a sound outcome.
func (v Verdict) Fault() Fault {
	if v == VerdictSound {
		return ""
	}
	return Fault(v)
}

// judge lets any fault of the platform outweigh one of the guest, which may only have followed from it.
func judge(fault Fault, disturbed []string) Verdict {
	switch {
	case fault == FaultPlatform || len(disturbed) > 0:
		return VerdictPlatform
	case fault == FaultGuest:
		return VerdictGuest
	default:
		return VerdictSound
	}
}

// Verdict judges the whole episode: all that happened since the lease began or was last reset.
func (l Lease) Verdict() Verdict { return judge(l.Fault, l.Disturbed) }

// Verdict judges the time in which the command ran. Only the lease's verdict covers the time before.
func (r ExecResult) Verdict() Verdict { return judge("", r.Disturbed) }

// Verdict judges the time in which the process ran.
func (e ProcessExit) Verdict() Verdict { return judge("", e.Disturbed) }

// MarshalJSON adds the verdict.
func (l Lease) MarshalJSON() ([]byte, error) {
	type fields Lease
	return marshalText(struct {
		fields
		Verdict Verdict `json:"verdict"`
	}{fields(l), l.Verdict()})
}

// MarshalJSON adds the verdict.
func (r ExecResult) MarshalJSON() ([]byte, error) {
	type fields ExecResult
	return marshalText(struct {
		fields
		Verdict Verdict `json:"verdict"`
	}{fields(r), r.Verdict()})
}

// MarshalJSON adds the verdict.
func (e ProcessExit) MarshalJSON() ([]byte, error) {
	type fields ProcessExit
	return marshalText(struct {
		fields
		Verdict Verdict `json:"verdict"`
	}{fields(e), e.Verdict()})
}

// marshalText leaves it to the caller's encoder whether <, > and & are escaped.
func marshalText(value any) ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return text.Bytes(), err
}
