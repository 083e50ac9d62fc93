package lease

import (
	"context"
	"time"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/driver/internal/instance"
	"github.com/paddock-rl/paddock/internal/guest"
)

// Watch begins to record the changes in a directory. A repeat of its key returns the first watch.
func (l *Lease) Watch(ctx context.Context, req api.WatchRequest, key string) (api.Watch, error) {
	id := newID()
	if key != "" {
		id = fingerprint([]any{key, req})[:16]
	}
	return api.Watch{ID: id}, l.Do(func(b *instance.Instance, agent *guest.Client) error {
		return agent.Watch(ctx, id, b.File(req.Path, ""), req.Recursive)
	})
}

// WatchEvents is guest.Client.WatchEvents.
func (l *Lease) WatchEvents(ctx context.Context, id string, from int64, wait time.Duration) (api.FileEventList, error) {
	var list api.FileEventList
	err := l.do(watcher, func(_ *instance.Instance, agent *guest.Client) (err error) {
		list, err = agent.WatchEvents(ctx, id, from, wait)
		return err
	})
	return list, err
}

// EndWatch ends a watch, if there is one.
func (l *Lease) EndWatch(id string) error {
	return l.insist(func(ctx context.Context, _ *instance.Instance, agent *guest.Client) error {
		return agent.EndWatch(ctx, id)
	})
}

// Account looks up a user in the sandbox, or the template's if user is empty.
func (l *Lease) Account(user string) (account api.Account, err error) {
	err = l.insist(func(ctx context.Context, b *instance.Instance, agent *guest.Client) error {
		defaults := b.File("", user)
		account, err = agent.Account(ctx, defaults.User)
		account.WorkDir = defaults.Dir
		if b.Manifest().WorkDir == "" {
			account.WorkDir = account.Home
		}
		return err
	})
	return account, err
}

// Usage returns what the sandbox has used of its shape.
func (l *Lease) Usage() (usage api.Usage, err error) {
	err = l.insist(func(ctx context.Context, b *instance.Instance, agent *guest.Client) error {
		told, err := agent.Usage(ctx)
		shape, counted := b.Origin.Shape, b.Usage()
		memory, disk := int64(shape.MemoryMB)<<20, int64(shape.DiskMB)<<20
		usage = api.Usage{
			VCPUs: shape.VCPUs, CPUMS: (counted.CPUUser + counted.CPUSystem).Milliseconds(),
			MemoryBytes: min(max(told.Memory, 0), memory), MemoryLimitBytes: memory,
			DiskBytes: min(max(told.Disk, 0), disk), DiskLimitBytes: disk,
		}
		return err
	})
	return usage, err
}
