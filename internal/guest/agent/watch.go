package agent

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
	"github.com/paddock-rl/paddock/internal/wiretypes"
)

var watchHandlers = handlers{
	guest.OpWatch:       acked((*agent).watch),
	guest.OpWatchEvents: with((*agent).watchEvents),
	guest.OpEndWatch:    acked((*agent).endWatch),
}

// maxWatches stays below the 128 inotify instances that Linux gives a user.
const maxWatches = 64

// watches is the agent's watches by id. Its zero value is ready.
type watches struct {
	mu   sync.Mutex
	byID map[string]*watch
}

// watch queues the changes that its notifier sees.
type watch struct {
	mu       sync.Mutex
	notifier *notifier // nil once the watch has ended
	events   []wiretypes.FileEvent
	// first is the number of events[0], and sent that of the first event that nobody was given.
	first, sent int64
	// cost is that of all events, and unsent that of those from sent on.
	cost, unsent int
	changed      chan struct{} // is closed and replaced when there is something new
	// abandoned says that the last call for events was cut while it waited.
	abandoned bool
}

func (a *agent) watch(_ *request, spec guest.WatchArgs) error {
	dir, err := directoryOf(spec.FileArgs)
	if err != nil {
		return err
	}
	a.watches.mu.Lock()
	defer a.watches.mu.Unlock()
	if a.watches.byID[spec.ID] != nil {
		return nil
	}
	if len(a.watches.byID) >= maxWatches {
		a.watches.endAbandoned()
	}
	if len(a.watches.byID) >= maxWatches {
		return refuse(guest.KindConflict, "the sandbox has %d watches, which is the limit; end one first", maxWatches)
	}
	w := &watch{changed: make(chan struct{})}
	if w.notifier, err = newNotifier(dir, spec.Recursive, w.add); err != nil {
		return err
	}
	if a.watches.byID == nil {
		a.watches.byID = map[string]*watch{}
	}
	a.watches.byID[spec.ID] = w
	go w.notifier.follow(&w.mu)
	return nil
}

func (a *agent) endWatch(_ *request, id string) error {
	a.watches.mu.Lock()
	defer a.watches.mu.Unlock()
	a.watches.end(id)
	return nil
}

// end needs all.mu.
func (all *watches) end(id string) {
	w := all.byID[id]
	if w == nil {
		return
	}
	delete(all.byID, id)
	w.mu.Lock()
	notifier := w.notifier
	w.notifier = nil
	w.announce()
	w.mu.Unlock()
	_ = notifier.file.Close() // waits for follow, which may need w.mu
}

// endAbandoned makes room. A reader whose sandbox was paused or forked under it cannot end its watch.
// It needs all.mu.
func (all *watches) endAbandoned() {
	for id, w := range all.byID {
		w.mu.Lock()
		abandoned := w.abandoned
		w.mu.Unlock()
		if abandoned {
			all.end(id)
		}
	}
}

func (a *agent) watchEvents(req *request, poll guest.PollArgs) error {
	a.watches.mu.Lock()
	w := a.watches.byID[poll.ID]
	a.watches.mu.Unlock()
	if w == nil {
		return noWatch(poll.ID)
	}
	ctx, cancel := context.WithTimeout(req.ctx, poll.Wait)
	defer cancel()
	events, next, err := w.take(ctx, poll)
	if err != nil {
		return err
	}
	req.PutJSON(wire.TypeValue, len(events))
	for _, event := range events {
		req.PutJSON(wire.TypeValue, event)
		if err := req.Spill(); err != nil {
			return err
		}
	}
	req.PutJSON(wire.TypeValue, next)
	return nil
}

func noWatch(id string) error { return refuse(guest.KindNotFound, "no watch has the id %q", id) }

// take discards what comes before poll.From, and returns the rest as soon as there is any or ctx is done.
func (w *watch) take(ctx context.Context, poll guest.PollArgs) (events []wiretypes.FileEvent, next int64, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	from := poll.From
	if from < 0 {
		from = w.sent
	}
	if from < w.first || from > w.sent {
		return nil, 0, refuse(guest.KindInvalid, "from is %d, but the watch can go on only from %d to %d", from, w.first, w.sent)
	}
	for _, event := range w.events[:from-w.first] {
		w.cost -= guest.EventCost(event.Path)
	}
	w.events, w.first = slices.Delete(w.events, 0, int(from-w.first)), from

	if w.notifier != nil {
		w.notifier.drain() // a change that came before the call must be in its answer
	}
	for w.notifier != nil && len(w.events) == 0 && ctx.Err() == nil {
		changed := w.changed
		w.mu.Unlock()
		_ = await(ctx, changed)
		w.mu.Lock()
	}
	if w.notifier == nil {
		return nil, 0, noWatch(poll.ID)
	}
	w.abandoned = errors.Is(ctx.Err(), context.Canceled)
	if w.abandoned {
		return nil, 0, ctx.Err()
	}
	w.sent, w.unsent = w.first+int64(len(w.events)), 0
	return slices.Clone(w.events), w.sent, nil
}

// add needs w.mu.
func (w *watch) add(event wiretypes.FileEvent) {
	// Events that were sent stay until the next call, and must not take the room of new ones.
	cost := guest.EventCost(event.Path)
	if w.unsent+cost > guest.MaxEventBytes || w.cost+cost > 2*guest.MaxEventBytes {
		event, cost = wiretypes.FileEvent{Change: wiretypes.ChangeOverflow}, guest.EventCost("")
	}
	// A repeat adds nothing to an event that nobody has seen yet. A full queue cannot take even that.
	if n := len(w.events); n > 0 && w.events[n-1] == event && (w.unsent > 0 || w.cost > 2*guest.MaxEventBytes) {
		return
	}
	w.events, w.cost, w.unsent = append(w.events, event), w.cost+cost, w.unsent+cost
	w.announce()
}

func (w *watch) announce() {
	close(w.changed)
	w.changed = make(chan struct{})
}
