package lease

import (
	"github.com/paddock-rl/paddock/driver/internal/snapshots"
	"github.com/paddock-rl/paddock/internal/nodeapi"
)

// stepLocked counts a finished command or a reset, and returns its number.
func (l *Lease) stepLocked() int {
	l.state.View.Step++
	return l.state.View.Step
}

// wantCheckpoint asks for a checkpoint, if the lease keeps them. Requests during one lead to one more.
func (l *Lease) wantCheckpoint() {
	select {
	case l.unsaved <- struct{}{}:
	default:
	}
}

// keepCheckpoints saves the sandbox between commands. A checkpoint that fails leaves the one before it.
func (l *Lease) keepCheckpoints() {
	var last string
	for {
		select {
		case <-l.life.Done():
			return
		case <-l.unsaved:
		}
		draft, saved, err := l.takeCheckpoint()
		if draft != nil {
			if err = l.secure(l.life, draft); err == nil {
				err = l.host.Shelf.Checkpoint(l.life, l.ID, l.Epoch, saved)
			}
			draft.Close()
			if err == nil {
				l.host.Shelf.Drop(last)
				last = draft.ID
			}
		}
		if err != nil && l.life.Err() == nil {
			l.log.Error("a checkpoint failed", "error", err)
		}
	}
}

// takeCheckpoint returns no draft while a command runs, so that a checkpoint always lies between two
// steps. That command's end asks again.
func (l *Lease) takeCheckpoint() (*snapshots.Draft, nodeapi.Saved, error) {
	select {
	case l.swapping <- struct{}{}:
		defer func() { <-l.swapping }()
	case <-l.life.Done():
		return nil, nodeapi.Saved{}, nil
	}
	l.mu.Lock()
	if l.box == nil || l.execs.running > 0 {
		l.mu.Unlock()
		return nil, nodeapi.Saved{}, nil
	}
	thaw := l.freezeLocked()
	l.mu.Unlock()
	defer thaw()
	return l.save(l.life, nil)
}
