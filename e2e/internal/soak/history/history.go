// Package history checks with porcupine that no slot ever had two holders.
//
// A lease's id names no slot, so the slots' logs say where each lease stayed. When it held a slot is
// taken from its caller alone: from the grant, through every call that its sandbox answered, to the release.
package history

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

// Span is a call. Return is zero if it never succeeded.
type Span struct{ Call, Return time.Time }

// Lease is what one caller saw, and where the nodes say that it was.
type Lease struct {
	ID             string
	Grant, Release Span
	// Uses are the calls that its sandbox answered.
	Uses []Span
	// Stays are in order. A lease that was moved has several.
	Stays []Stay
}

// Stay is a lease's time in one slot.
type Stay struct {
	Node, Slot string
	// Began is cut to the millisecond.
	Began time.Time
	// Left is why it ended, if the slot's log says.
	Left string
}

type verb int

const (
	take verb = iota
	use
	leave
)

type input struct {
	verb  verb
	lease string
}

// slot is a lock, whose state is its holder.
var slot = porcupine.Model{
	Init: func() any { return "" },
	Step: func(holder, op, _ any) (bool, any) {
		switch in := op.(input); in.verb {
		case take:
			return holder == "", in.lease
		case use:
			return holder == in.lease, holder
		default:
			return holder == in.lease, ""
		}
	},
}

// Check returns the number of operations in the history, and an error for each slot whose share of
// them cannot be put in an order in which it has one holder at a time.
func Check(leases []Lease) (operations int, err error) {
	var errs []error
	bySlot := map[string][]porcupine.Operation{}
	for _, lease := range leases {
		if len(lease.Stays) == 0 && len(lease.Uses) > 0 {
			errs = append(errs, fmt.Errorf("lease %s was used, and no slot had it", lease.ID))
		}
		for i, stay := range lease.Stays {
			bySlot[stay.Slot] = append(bySlot[stay.Slot], lease.operations(i)...)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(bySlot)) {
		operations += len(bySlot[name])
		switch porcupine.CheckOperationsTimeout(slot, bySlot[name], 5*time.Minute) {
		case porcupine.Illegal:
			errs = append(errs, fmt.Errorf("slot %s had two holders", name))
		case porcupine.Unknown:
			errs = append(errs, fmt.Errorf("the history of slot %s is too tangled to check", name))
		case porcupine.Ok:
		}
	}
	return operations, errors.Join(errs...)
}

// operations are those of the lease's i-th stay. A call during which it moved counts for neither side.
func (l Lease) operations(i int) []porcupine.Operation {
	stay, last := l.Stays[i], i == len(l.Stays)-1
	taken := l.Grant
	if i > 0 { // no caller asked for a move
		taken = Span{stay.Began, stay.Began.Add(time.Millisecond)}
	}
	left := Span{Call: taken.Call} // at any time, unless its caller ended it
	if last && stay.Left == "released" && !l.Release.Call.IsZero() {
		left = l.Release
	}
	ops := []porcupine.Operation{l.operation(take, taken), l.operation(leave, left)}
	for _, span := range l.Uses {
		if (i == 0 || span.Call.After(taken.Return)) && (last || span.Return.Before(l.Stays[i+1].Began)) {
			ops = append(ops, l.operation(use, span))
		}
	}
	return ops
}

func (l Lease) operation(v verb, span Span) porcupine.Operation {
	op := porcupine.Operation{Input: input{v, l.ID}, Call: span.Call.UnixNano(), Return: math.MaxInt64}
	if !span.Return.IsZero() {
		op.Return = span.Return.UnixNano()
	}
	return op
}
