package envd

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// E2B's protocol has no place for a verdict, so a fault of the platform becomes an error. A lease keeps its
// marks until a reset, which E2B lacks. If marks refused every call the sandbox would be useless, so
// each fault refuses one start or download, and then counts as reported.
//
// A command that was running during the fault fails too. That does not count as the report, because
// nobody may be reading the stream of a background command, whereas callers do wait for a start or a download.

// platformFault is in the message of every error that is the platform's fault.
const platformFault = "a fault of the platform"

// This package keeps no state, so it records the last report in the sandbox, as a process that fails to
// start. The process's note has the lease's marks at that time. In the process's exit the node lists each mark
// raised since then, even one that the lease had before. Where it cannot tell, as after a move, it lists all.
const (
	reportID      = "e2b-last-report"
	reportProgram = "/dev/null/e2b-last-report"
)

// lastReport returns the zero Process if there has been none.
func lastReport(ctx context.Context, client *api.Client, lease string) (api.Process, error) {
	all, err := client.Processes(ctx, lease)
	for _, p := range all {
		if p.ID == reportID {
			return p, nil
		}
	}
	return api.Process{}, err
}

// noteReport records that the caller knows of all that has disturbed the lease. If that fails, the next call is refused.
func noteReport(ctx context.Context, client *api.Client, lease api.Lease) {
	_ = client.KillProcess(ctx, lease.ID, reportID)
	_, _ = client.StartProcess(ctx, lease.ID, api.ProcessRequest{
		Program: api.Program{ID: reportID, Argv: []string{reportProgram}},
		Note:    strings.Join(lease.Disturbed, " "),
	})
}

// Restored must be called for a lease that has just come out of the caller's own pause, snapshot or fork.
// Those cut connections in E2B too, so Restored counts that mark as reported, with those reported before.
func Restored(ctx context.Context, client *api.Client, lease api.Lease) {
	if lease.Verdict() != api.VerdictPlatform {
		return
	}
	report, _ := lastReport(ctx, client, lease.ID) // Without it, more marks count as new.
	known := append(strings.Fields(report.Note), api.DisturbedConnectionCut)
	unreported := slices.ContainsFunc(lease.Disturbed, func(code string) bool { return !slices.Contains(known, code) })
	if !unreported {
		noteReport(ctx, client, lease)
	}
}

// unreported returns the lease, and its marks that no call has been refused for.
func (n native) unreported(ctx context.Context) (api.Lease, []string, error) {
	lease, err := n.API.Lease(ctx, n.Lease)
	if err != nil || lease.Verdict() != api.VerdictPlatform {
		return lease, nil, err
	}
	report, err := lastReport(ctx, n.API, n.Lease)
	switch {
	case err != nil:
		return lease, nil, err
	case report.Exit == nil:
		return lease, lease.Disturbed, nil
	default:
		return lease, report.Exit.Disturbed, nil
	}
}

// reportFaults refuses the call if the sandbox has met a fault of the platform that is not yet reported.
func (n native) reportFaults(ctx context.Context) error {
	lease, codes, err := n.unreported(ctx)
	if err != nil || len(codes) == 0 {
		return err
	}
	noteReport(ctx, n.API, lease)
	return disturbed(codes, "This call was not made, and the sandbox can still be used")
}

// checkExit returns an error in place of an exit that a fault of the platform may have changed. The fault
// may also have come just before the start, as with the move that the start itself completed.
func (n native) checkExit(ctx context.Context, exit api.ProcessExit) error {
	codes := exit.Disturbed
	if exit.Verdict() == api.VerdictSound {
		err := retryWhileUnavailable(ctx, func() (err error) {
			_, codes, err = n.unreported(ctx)
			return err
		})
		if err != nil || len(codes) == 0 {
			return err
		}
	}
	return disturbed(codes, "The command has ended, and its result cannot be trusted")
}

func disturbed(codes []string, outcome string) error {
	return failf(internal, "%s disturbed the sandbox (%s), so do not score this episode. %s", platformFault, strings.Join(codes, ", "), outcome)
}

// Describe returns the message of err, which says so if the fault is the platform's.
func Describe(err error) string {
	if native, ok := errors.AsType[*api.Error](err); ok && native.Fault == api.FaultPlatform {
		return err.Error() + "; this is " + platformFault
	}
	return err.Error()
}
