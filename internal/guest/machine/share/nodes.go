package share

import (
	"slices"
	"strings"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// node is a name that the kernel knows by a number. It stands for a path and not for an inode of the host,
// since inodes differ between the directories that copies of one snapshot are given.
type node struct {
	id   uint64
	kind uint32 // the type bits of its mode

	parent   *node // nil for the top, and once the name is gone
	name     string
	children map[string]*node

	lookups uint64 // how often the kernel has been told of it
	opens   int

	twin   *node   // the last hard link that was made to it
	orphan *orphan // its contents, while it is open and has no name
	heir   *node   // stands in for it once it has neither a name nor an orphan
}

// nodes is the tree of one mount's nodes. It is safe for concurrent use.
type nodes struct {
	mu     sync.Mutex
	top    *node
	byID   map[uint64]*node
	lastID uint64
}

func newNodes() *nodes {
	top := &node{id: fuse.FUSE_ROOT_ID, kind: unix.S_IFDIR, lookups: 1}
	return &nodes{top: top, byID: map[uint64]*node{top.id: top}, lastID: top.id}
}

// get returns the node that answers for an id. t.mu must be held.
func (t *nodes) get(id uint64) *node {
	n := t.byID[id]
	for n != nil && n.orphan == nil && n.heir != nil {
		n = n.heir
	}
	return n
}

// place is where a node's file is: at a path of the host, or in an orphan.
type place struct {
	kind   uint32
	path   string
	orphan *orphan
}

// locate returns ESTALE for a node whose file is gone, which makes the kernel look its path up again.
func (t *nodes) locate(id uint64) (place, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.get(id)
	switch {
	case n == t.top:
		return place{kind: n.kind, path: "."}, nil
	case n == nil:
		return place{}, unix.ESTALE
	case n.orphan != nil:
		return place{kind: n.kind, orphan: n.orphan}, nil
	}
	var parts []string
	for at := n; at != t.top; at = at.parent {
		if at.parent == nil {
			return place{}, unix.ESTALE
		}
		parts = append(parts, at.name)
	}
	slices.Reverse(parts)
	return place{kind: n.kind, path: strings.Join(parts, "/")}, nil
}

// pathOf returns the path of a name in a directory.
func (t *nodes) pathOf(dir uint64, name string) (string, error) {
	p, err := t.locate(dir)
	if p.path == "." {
		return name, nil
	}
	return p.path + "/" + name, err
}

// tell returns the number by which the kernel is to know a name, and counts that it was told.
func (t *nodes) tell(dir uint64, name string, kind uint32, justMade bool) (uint64, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	parent := t.get(dir)
	if parent == nil {
		return 0, unix.ESTALE
	}
	n := parent.children[name]
	if n == nil || n.kind != kind || justMade {
		n.detach()
		t.lastID++
		n = &node{id: t.lastID, kind: kind}
		n.attach(parent, name)
	}
	n.lookups++
	t.byID[n.id] = n
	return n.id, nil
}

func (t *nodes) forget(id, lookups uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.byID[id]; n != nil && n != t.top {
		n.lookups -= min(lookups, n.lookups)
		if n.lookups == 0 {
			delete(t.byID, id)
			n.prune()
		}
	}
}

func (t *nodes) open(id uint64) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.get(id)
	if n == nil || n.parent == nil && n.orphan == nil {
		return unix.ESTALE
	}
	n.opens++
	return nil
}

func (t *nodes) release(id uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.get(id)
	if n == nil || n.opens == 0 {
		return
	}
	n.opens--
	if n.opens == 0 {
		n.orphan.close()
		n.orphan = nil
		n.prune()
	}
}

// pair notes that the node link is another name for the file of the node id.
func (t *nodes) pair(id, link uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := t.get(id); n != nil {
		n.twin = t.get(link)
	}
}

// needsOrphan reports whether a file is open that could not be reached without this name.
func (t *nodes) needsOrphan(dir uint64, name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.child(dir, name)
	return n != nil && n.opens > 0 && !n.hasTwin()
}

// remove takes a name from the tree. It owns rescued, which may be nil.
func (t *nodes) remove(dir uint64, name string, rescued *orphan) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.child(dir, name).unname(rescued, nil)
}

// move gives a node another name, which it takes from any node that has it. It owns rescued, which may be nil.
func (t *nodes) move(fromDir uint64, from string, toDir uint64, to string, rescued *orphan) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n, parent := t.child(fromDir, from), t.get(toDir)
	t.child(toDir, to).unname(rescued, n)
	if n != nil && parent != nil {
		n.detach()
		n.attach(parent, to)
	}
}

// child may return nil. t.mu must be held.
func (t *nodes) child(dir uint64, name string) *node {
	if parent := t.get(dir); parent != nil {
		return parent.children[name]
	}
	return nil
}

func (n *node) hasTwin() bool { return n.twin != nil && n.twin.parent != nil }

// unname detaches a node, which may be nil, and sees to those who have it open. A process that looked the name
// up a moment ago and has yet to open it gets the successor, if that is of the same kind.
func (n *node) unname(rescued *orphan, successor *node) {
	if n == nil {
		rescued.close()
		return
	}
	n.detach()
	switch {
	case n.opens > 0 && n.hasTwin():
		n.heir, n.twin.opens, n.opens = n.twin, n.twin.opens+n.opens, 0
	case successor != nil && successor.kind == n.kind && (n.opens == 0 || rescued != nil):
		n.heir = successor
	}
	if n.opens > 0 {
		n.orphan = rescued
	} else {
		rescued.close()
	}
}

func (n *node) attach(parent *node, name string) {
	if parent.children == nil {
		parent.children = map[string]*node{}
	}
	n.parent, n.name, parent.children[name] = parent, name, n
}

func (n *node) detach() {
	if n != nil && n.parent != nil {
		delete(n.parent.children, n.name)
		n.parent = nil
	}
}

// prune drops a node that nothing refers to, and the directories that were kept for its sake.
func (n *node) prune() {
	for n != nil && n.lookups == 0 && n.opens == 0 && len(n.children) == 0 {
		parent := n.parent
		n.detach()
		n = parent
	}
}
