package envd

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// E2B's protocol has no place for a verdict, so a fault of ours is an error. A lease's marks last until
// its reset, which E2B lacks, so a fault refuses one call and then counts as reported.
//
// A command that met the fault fails too, but that is not the report: nobody may be reading the stream
// of a command in the background, while every caller waits for a start or a download.

// ourFault is in the message of every error that is the platform's fault.
const ourFault = "a fault of the platform"

// This package keeps no state, so the last report is a process in the sandbox, which fails to start.
// Its note has the lease's marks as they were then. The node lists in its exit each mark raised since,
// also one that the lease had already; and all of them where it cannot tell, as after a move.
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

// Restored is for a lease that has just come out of the caller's own pause, snapshot or fork. Those lose
// connections in E2B too, so no call is refused for that, nor again for what was reported before.
func Restored(ctx context.Context, client *api.Client, lease api.Lease) {
	if lease.Verdict() != api.VerdictPlatform {
		return
	}
	report, _ := lastReport(ctx, client, lease.ID) // without it, more is news
	known := append(strings.Fields(report.Note), api.DisturbedConnectionCut)
	news := slices.ContainsFunc(lease.Disturbed, func(code string) bool { return !slices.Contains(known, code) })
	if !news {
		noteReport(ctx, client, lease)
	}
}

// unreported returns the lease, and its marks that no call has been refused for.
func (c *call) unreported(ctx context.Context) (api.Lease, []string, error) {
	lease, err := c.API.Lease(ctx, c.Lease)
	if err != nil || lease.Verdict() != api.VerdictPlatform {
		return lease, nil, err
	}
	report, err := lastReport(ctx, c.API, c.Lease)
	switch {
	case err != nil:
		return lease, nil, err
	case report.Exit == nil:
		return lease, lease.Disturbed, nil
	default:
		return lease, report.Exit.Disturbed, nil
	}
}

// reportFaults refuses the call if the sandbox has met a fault of ours that is not yet reported.
func (c *call) reportFaults(ctx context.Context) error {
	lease, codes, err := c.unreported(ctx)
	if err != nil || len(codes) == 0 {
		return err
	}
	noteReport(ctx, c.API, lease)
	return disturbed(codes, "This call was not made, and the sandbox can still be used")
}

// vouchFor returns an error in place of an exit that a fault of ours may have changed. The fault
// may also have come just before the start, as with the move that the start itself completed.
func (c *call) vouchFor(ctx context.Context, exit api.ProcessExit) error {
	codes := exit.Disturbed
	if exit.Verdict() == api.VerdictSound {
		err := persist(ctx, func() (err error) {
			_, codes, err = c.unreported(ctx)
			return err
		})
		if err != nil || len(codes) == 0 {
			return err
		}
	}
	return disturbed(codes, "The command has ended, and its result cannot be trusted")
}

func disturbed(codes []string, outcome string) error {
	return failf(internal, "%s disturbed the sandbox (%s), so do not score this episode. %s", ourFault, strings.Join(codes, ", "), outcome)
}

// Describe returns the message of err, which says so if the fault is the platform's.
func Describe(err error) string {
	if native, ok := errors.AsType[*api.Error](err); ok && native.Fault == api.FaultPlatform {
		return err.Error() + "; this is " + ourFault
	}
	return err.Error()
}
