package sentry

import (
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/errors/linuxerr"
	"gvisor.dev/gvisor/pkg/hostarch"
	"gvisor.dev/gvisor/pkg/marshal/primitive"
	"gvisor.dev/gvisor/pkg/sentry/arch"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/limits"
	"gvisor.dev/gvisor/pkg/sentry/memmap"

	"github.com/paddock-rl/paddock/internal/sandbox/gvisor/sentry/protocol"
)

// adjustSyscalls wraps the guest's system calls. The table is code, and so no part of a snapshot.
func adjustSyscalls(cfg protocol.Config, disk *diskWatch) error {
	limit := &processLimit{most: int64(cfg.Processes)}
	wrappers := map[string]func(kernel.SyscallFn) kernel.SyscallFn{
		"fork": limit.guard(noFlags), "vfork": limit.guard(noFlags),
		"clone": limit.guard(cloneFlags), "clone3": limit.guard(clone3Flags),
		"setrlimit": growStackAfter, "prlimit64": growStackAfter, "set_tid_address": growStackAtStart,
		"nanosleep": calmAgent, "mmap": touchMapped,
	}
	// Spinning takes two CPUs, and would use up the quota of a sandbox that has one.
	if cpus := guestCPUs(cfg); cfg.Profile.Platform == protocol.Systrap && min(cfg.VCPUs, cpus) > 1 {
		spin, err := openSpinning(cfg.LoadFile, cpus)
		if err != nil {
			return err
		}
		spin.update()
		// The agent makes pipes for each command, and asks about memory at least four times a second while any runs.
		wrappers["pipe2"], wrappers["sysinfo"] = spin.follow, spin.follow
	}
	for _, table := range kernel.SyscallTables() {
		if table.Arch != arch.Host {
			continue
		}
		for number, call := range table.Table {
			if wrap := wrappers[call.Name]; wrap != nil {
				call.Fn = wrap(call.Fn)
			}
			call.Fn = disk.watch(call.Name, call.Fn)
			table.Table[number] = call
		}
		table.Init()
	}
	return nil
}

// shortestAgentSleep is the least that the agent's nanosleep lasts.
const shortestAgentSleep = 2 * time.Millisecond

// calmAgent lengthens the agent's shortest sleeps. They are those of the monitor thread of Go's runtime, which
// wakes every 20 microseconds while the agent works. Under gVisor that costs as much as the work.
func calmAgent(nanosleep kernel.SyscallFn) kernel.SyscallFn {
	return func(t *kernel.Task, number uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
		if t.ThreadGroup() != t.Kernel().GlobalInit() {
			return nanosleep(t, number, args)
		}
		var asked linux.Timespec
		if _, err := asked.CopyIn(t, args[0].Pointer()); err != nil || asked.ToDuration() >= shortestAgentSleep {
			return nanosleep(t, number, args)
		}
		_, _ = t.BlockWithTimeout(nil, true, shortestAgentSleep) // A signal ends it early, which that thread allows for.
		return 0, nil, nil
	}
}

// processLimit counts processes apart from threads, which RLIMIT_NPROC cannot. A process costs the host
// a stub, with its tasks and page tables. A thread is only a goroutine, so a guest may have many more.
type processLimit struct {
	most int64
	// starting counts the forks that have been admitted and are not yet in the kernel's table.
	starting atomic.Int64
}

type flagsOf func(*kernel.Task, arch.SyscallArguments) uint64

func noFlags(*kernel.Task, arch.SyscallArguments) uint64 { return 0 }

func cloneFlags(_ *kernel.Task, args arch.SyscallArguments) uint64 { return args[0].Uint64() }

// clone3Flags can be fooled by a guest that changes them before gVisor reads them again. That guest meets
// the cgroup's limit on tasks instead, which ends its sandbox.
func clone3Flags(t *kernel.Task, args arch.SyscallArguments) (flags uint64) {
	_, _ = primitive.CopyUint64In(t, args[0].Pointer(), &flags) // The call itself reports a bad address.
	return flags
}

func (l *processLimit) guard(flags flagsOf) func(kernel.SyscallFn) kernel.SyscallFn {
	return func(clone kernel.SyscallFn) kernel.SyscallFn {
		return func(t *kernel.Task, number uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
			if flags(t, args)&linux.CLONE_THREAD != 0 {
				return clone(t, number, args)
			}
			starting := l.starting.Add(1)
			defer l.starting.Add(-1)
			if int64(len(t.Kernel().RootPIDNamespace().ThreadGroups()))+starting > l.most {
				return 0, nil, linuxerr.EAGAIN
			}
			return clone(t, number, args)
		}
	}
}

const (
	// largestFirstStack is the most that gVisor maps at exec.
	largestFirstStack = 128 << 20
	// largestStack is what an unlimited stack grows to. Pages that are never touched cost nothing.
	largestStack = 4 << 30
	// guardGap is the room that gVisor keeps free under a stack.
	guardGap = 256 * hostarch.PageSize
)

// growStackAfter makes a raised RLIMIT_STACK take effect in the process that raises it. Linux grows a stack
// as it is used, where gVisor maps all of it at exec.
func growStackAfter(setLimit kernel.SyscallFn) kernel.SyscallFn {
	return func(t *kernel.Task, number uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
		before := t.Limits().Get(limits.Stack).Cur
		result, control, err := setLimit(t, number, args)
		if t.Limits().Get(limits.Stack).Cur > before {
			growStack(t)
		}
		return result, control, err
	}
}

// growStackAtStart honours an inherited limit that is larger than exec's. It wraps a call that glibc and
// musl both make once, as a program starts.
func growStackAtStart(call kernel.SyscallFn) kernel.SyscallFn {
	return func(t *kernel.Task, number uintptr, args arch.SyscallArguments) (uintptr, *kernel.SyscallControl, error) {
		// Under a limit on address space, the first stack has already taken its share.
		if t.Limits().Get(limits.Stack).Cur > largestFirstStack && t.Limits().Get(limits.AS).Cur == limits.Infinity {
			growStack(t)
		}
		return call(t, number, args)
	}
}

// growStack maps the stack down to its limit, unless something else is mapped there.
func growStack(t *kernel.Task) {
	// A mapping counts against RLIMIT_AS even if it is never used, and the heap needs the rest.
	size := min(t.Limits().Get(limits.Stack).Cur, largestStack, t.Limits().Get(limits.AS).Cur/4)
	memory := t.MemoryManager()
	bottom, _, err := memory.FindVMAByName(hostarch.AddrRange{End: ^hostarch.Addr(0)}, "[stack]")
	// The program's arguments lie at the top of its first stack.
	start := (memory.ArgvStart() - hostarch.Addr(size)).RoundDown()
	if err != nil || start+guardGap >= bottom {
		return
	}
	stack := memmap.MMapOpts{
		Addr: start, Length: uint64(bottom - guardGap - start), Fixed: true, Private: true, GrowsDown: true,
		Perms: hostarch.ReadWrite, MaxPerms: hostarch.AnyAccess, Name: "[stack]", NameMut: memmap.NameMutAnon,
	}
	if _, err := memory.MMap(t, stack); err == nil {
		// Only a mapping that may replace others is let into the gap.
		stack.Addr, stack.Length, stack.Unmap = bottom-guardGap, guardGap, true
		_, _ = memory.MMap(t, stack)
	}
}
