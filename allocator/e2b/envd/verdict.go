package envd

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

// E2B's protocol has no place for a verdict, so a fault of ours is an error. A lease's marks last until
// its reset, which E2B lacks, so each mark refuses one call and then counts as reported.
//
// A command that met the fault fails too, but that is not the report: nobody may be reading the stream
// of a command in the background, while every caller waits for a start or a download.

// ourFault is in the message of every error that is the platform's fault.
const ourFault = "a fault of the platform"

// reportedPrefix and a mark's code name a process that has exited. It is the record that the mark was
// reported: this package keeps no state, and the sandbox keeps its processes through a move, a fork and a full disk.
const reportedPrefix = "e2b-reported-"

// Acknowledge records that the caller knows of a mark, so that no call is refused for it.
func Acknowledge(ctx context.Context, client *api.Client, lease, code string) error {
	program := api.Program{ID: reportedPrefix + code, Argv: []string{"true"}}
	_, err := client.StartProcess(ctx, lease, api.ProcessRequest{Program: program})
	return err
}

// unreported returns the marks of the lease that no call has been refused for.
func (c *call) unreported(ctx context.Context) ([]string, error) {
	lease, err := c.API.Lease(ctx, c.Lease)
	if err != nil || lease.Verdict() != api.VerdictPlatform {
		return nil, err
	}
	all, err := c.API.Processes(ctx, c.Lease)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(lease.Disturbed, func(code string) bool {
		return slices.ContainsFunc(all, func(p api.Process) bool { return p.ID == reportedPrefix+code })
	}), nil
}

// reportFaults refuses the call if the sandbox has met a fault of ours that is not yet reported.
func (c *call) reportFaults(ctx context.Context) error {
	codes, err := c.unreported(ctx)
	if err != nil || len(codes) == 0 {
		return err
	}
	for _, code := range codes {
		_ = Acknowledge(ctx, c.API, c.Lease, code) // without the record, the next call is refused too
	}
	return disturbed(codes, "This call was not made, and the sandbox can still be used")
}

// vouchFor returns an error in place of an exit that a fault of ours may have changed. The fault
// may also have come just before the start, as with the move that the start itself completed.
func (c *call) vouchFor(ctx context.Context, exit api.ProcessExit) error {
	codes := exit.Disturbed
	if exit.Verdict() == api.VerdictSound {
		err := persist(ctx, func() (err error) {
			codes, err = c.unreported(ctx)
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
