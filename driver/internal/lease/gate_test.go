package lease

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

var errShut = errors.New("shut")

// modelCall is what the model knows of a ticket.
type modelCall struct {
	ticket          *ticket
	inside, awaited bool
}

// TestGateFollowsItsModel drives a gate from one goroutine. A wait under a context that has ended never blocks, and
// so shows whether the call would be admitted.
func TestGateFollowsItsModel(t *testing.T) {
	now, cancel := context.WithCancel(t.Context())
	cancel()
	rapid.Check(t, func(t *rapid.T) {
		var (
			g                         gate
			calls                     []*modelCall
			hangUps                   []func()
			drained                   <-chan struct{}
			confirmed, moving, closed bool
			shut                      bool
			freezer                   *modelCall
		)
		pick := func(t *rapid.T, wanted func(*modelCall) bool) *modelCall {
			found := slices.DeleteFunc(slices.Clone(calls), func(c *modelCall) bool { return !wanted(c) })
			if len(found) == 0 {
				t.Skip("no such call")
			}
			return found[rapid.IntRange(0, len(found)-1).Draw(t, "call")]
		}
		inside := func(kind callKind) func(*modelCall) bool {
			return func(c *modelCall) bool { return c.inside && c.ticket.kind == kind }
		}
		excuseAll := func(which func(*modelCall) bool) {
			for _, c := range calls {
				c.awaited = c.awaited && !which(c)
			}
		}
		finished := map[*modelCall]bool{}

		t.Repeat(map[string]func(*rapid.T){
			"queue": func(t *rapid.T) {
				kind := callKind(rapid.IntRange(int(plainCall), int(exclusiveCall)).Draw(t, "kind"))
				calls = append(calls, &modelCall{ticket: g.queue(kind)})
			},
			"wait": func(t *rapid.T) {
				c := pick(t, func(c *modelCall) bool { return !c.inside })
				admitted := confirmed && !closed && freezer == nil
				switch c.ticket.kind {
				case lookupCall:
					admitted = true
				case updateCall:
					admitted = freezer == nil
				case exclusiveCall:
					admitted = c == calls[slices.IndexFunc(calls, func(c *modelCall) bool { return c.ticket.kind == exclusiveCall })]
				default:
				}
				switch err := c.ticket.wait(now); {
				case shut:
					require.ErrorIs(t, err, errShut)
				case admitted:
					require.NoError(t, err)
					c.inside = true
				default:
					require.ErrorIs(t, err, context.Canceled)
				}
			},
			"finish": func(t *rapid.T) {
				c := pick(t, inside(commandCall))
				c.ticket.finish()
				c.awaited, finished[c] = false, true
			},
			"leave": func(t *rapid.T) {
				c := pick(t, func(*modelCall) bool { return true })
				c.ticket.leave()
				calls = slices.DeleteFunc(calls, func(other *modelCall) bool { return other == c })
				if freezer == c {
					freezer = nil
				}
			},
			"freeze": func(t *rapid.T) {
				if slices.ContainsFunc(calls, inside(updateCall)) {
					t.Skip("it would wait")
				}
				freezer = pick(t, inside(exclusiveCall))
				freezer.ticket.freeze()
			},
			"open": func(*rapid.T) {
				g.open()
				confirmed, moving, closed = true, false, false
			},
			"drain": func(t *rapid.T) {
				next, err := g.drain(now)
				require.Equal(t, confirmed && !moving && !shut, err == nil)
				if err != nil {
					return
				}
				moving, drained = true, next
				for _, c := range calls {
					c.awaited = c.ticket.kind <= followCall && !finished[c]
				}
			},
			"end the drain": func(*rapid.T) {
				g.endDrain()
				excuseAll(func(*modelCall) bool { return true })
			},
			"connect": func(*rapid.T) { hangUps = append(hangUps, g.countConnection()) },
			"hang up": func(*rapid.T) {
				for _, hangUp := range hangUps {
					hangUp()
				}
				hangUps = nil
			},
			"the sandbox dies": func(*rapid.T) {
				g.sandboxDied()
				excuseAll(func(c *modelCall) bool { return c.inside })
				for _, c := range calls {
					finished[c] = finished[c] || c.inside
				}
			},
			"shut": func(t *rapid.T) {
				if rapid.IntRange(0, 9).Draw(t, "really") == 5 {
					g.shut(errShut, false)
					shut = true
				}
			},
			"": func(t *rapid.T) {
				awaited := func(c *modelCall) bool { return c.awaited && (c.ticket.kind != followCall || len(hangUps) > 0) }
				closed = closed || moving && !shut && !slices.ContainsFunc(calls, awaited)
				if moving {
					require.Equal(t, closed, isClosed(drained), "a drain ends exactly when it has no call to wait for")
				}
				require.Equal(t, shut, g.err() != nil)
				exclusive := slices.DeleteFunc(slices.Clone(calls), func(c *modelCall) bool { return !inside(exclusiveCall)(c) })
				require.LessOrEqual(t, len(exclusive), 1)
			},
		})
	})
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// inBackground runs f in a synctest bubble, and returns a function that says whether f has returned, and what.
func inBackground(f func() error) func() (bool, error) {
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = f()
	}()
	return func() (bool, error) {
		synctest.Wait()
		if !isClosed(done) {
			return false, nil
		}
		return true, err
	}
}

func requireWaiting(t *testing.T, state func() (bool, error)) {
	t.Helper()
	returned, _ := state()
	require.False(t, returned)
}

func requireReturned(t *testing.T, state func() (bool, error), want error) {
	t.Helper()
	returned, err := state()
	require.True(t, returned)
	require.ErrorIs(t, err, want)
}

func TestAFreezeHoldsBackCallsAndResults(t *testing.T) {
	for name, test := range map[string]struct {
		end             func(*gate, *ticket)
		call, forResult error
	}{
		"the save fails":    {func(_ *gate, turn *ticket) { turn.leave() }, nil, nil},
		"the lease pauses":  {func(g *gate, _ *ticket) { g.shut(errShut, true) }, errShut, errShut},
		"the lease expires": {func(g *gate, _ *ticket) { g.shut(errShut, false) }, errShut, nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var g gate
				g.open()
				admit := func(ctx context.Context) func() (bool, error) {
					return inBackground(func() error {
						_, err := g.admit(ctx, plainCall)
						return err
					})
				}
				update, err := g.admit(t.Context(), updateCall)
				require.NoError(t, err)
				turn, err := g.admit(t.Context(), exclusiveCall)
				require.NoError(t, err)
				freeze := inBackground(func() error {
					turn.freeze()
					return nil
				})
				requireWaiting(t, freeze)
				update.leave()
				requireReturned(t, freeze, nil)

				ctx, hangUp := context.WithCancel(t.Context())
				impatient, call, result := admit(ctx), admit(t.Context()), inBackground(g.awaitResult)
				requireWaiting(t, impatient)
				hangUp()
				requireReturned(t, impatient, context.Canceled)
				requireWaiting(t, call)
				requireWaiting(t, result)
				test.end(&g, turn)
				requireReturned(t, call, test.call)
				requireReturned(t, result, test.forResult)
			})
		})
	}
}
