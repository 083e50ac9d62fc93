// Treesearch fixes three bugs by best-first search. Each node of the tree is a snapshot, so a branch
// costs one command however deep it is. Each reward is taken in a copy, which alone gets the hidden tests.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/api"
)

// branchesAtOnce is how many slots the search uses. Grading takes none.
const branchesAtOnce = 3

// node is a sandbox after the set-up and some moves.
type node struct {
	moves    []move
	snapshot string
	reward   float64
	// ran counts the commands that it took to get here from the parent.
	ran int
}

type search struct {
	client *api.Client
	tree   []*node
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "treesearch:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	client, err := api.NewClient(api.ConfigFromEnv())
	if err != nil {
		return err
	}
	s := &search{client: client}
	defer func() {
		for _, n := range s.tree {
			if n.snapshot != "" {
				cleanUp(ctx, client.DeleteSnapshot, n.snapshot)
			}
		}
	}()
	fixed, err := s.solve(ctx)
	if err != nil {
		return err
	}

	fmt.Println("\nThe fix:")
	for _, m := range fixed.moves {
		fmt.Println(" ", m)
	}
	ran, replayed := 0, 0
	for _, n := range s.tree {
		ran += n.ran
		replayed += len(setUp) + len(n.moves)
	}
	fmt.Printf("\n%d nodes took %d commands. Replaying each from the start takes %d: %d saved.\n", len(s.tree), ran, replayed, replayed-ran)
	return nil
}

// solve expands the best node that has moves left, until one passes every test.
func (s *search) solve(ctx context.Context) (*node, error) {
	root := &node{}
	s.tree = append(s.tree, root)
	if err := s.visit(ctx, root, "", setUp...); err != nil {
		return nil, err
	}
	fmt.Printf("%.2f  the start\n", root.reward)
	for open := []*node{root}; len(open) > 0; {
		slices.SortStableFunc(open, func(a, b *node) int { return cmp.Compare(b.reward, a.reward) })
		best := open[0]
		open = open[1:]
		if best.reward == 1 {
			return best, nil
		}
		if len(best.moves) < len(proposals) {
			children, err := s.expand(ctx, best)
			if err != nil {
				return nil, err
			}
			open = append(open, children...)
		}
	}
	return nil, errors.New("no sequence of moves passes the tests")
}

// expand tries each proposed move on a copy of parent.
func (s *search) expand(ctx context.Context, parent *node) ([]*node, error) {
	depth := len(parent.moves)
	var children []*node
	var group errgroup.Group
	group.SetLimit(branchesAtOnce)
	for _, m := range proposals[depth] {
		child := &node{moves: append(slices.Clone(parent.moves), m)}
		children = append(children, child)
		group.Go(func() error { return s.visit(ctx, child, parent.snapshot, m.command()) })
	}
	s.tree = append(s.tree, children...)
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for _, child := range children {
		fmt.Printf("%.2f  %s%s\n", child.reward, strings.Repeat("  ", depth+1), child.moves[depth])
	}
	return children, nil
}

// visit fills in n by running commands in a sandbox that starts from a snapshot, or with "" from the template.
func (s *search) visit(ctx context.Context, n *node, from string, commands ...api.ExecRequest) error {
	lease, err := s.client.CreateLease(ctx, api.LeaseRequest{Snapshot: from})
	if err != nil {
		return fmt.Errorf("getting a lease: %w", err)
	}
	defer cleanUp(ctx, s.client.Release, lease.ID)

	for _, command := range commands {
		result, err := s.client.Exec(ctx, lease.ID, command)
		if err != nil {
			return err
		}
		if result.ExitCode == nil || *result.ExitCode != 0 {
			return fmt.Errorf("a command failed: %q", result.Stderr)
		}
		n.ran++
	}

	grade, err := s.client.Grade(ctx, lease.ID, grading)
	if err != nil {
		return err
	}
	if grade.Reward == nil { // no reward is not a reward of 0
		return fmt.Errorf("%s: %s", grade.Status, *grade.Error)
	}
	n.reward = *grade.Reward

	// Its node can start children from it before the store has it.
	snapshot, err := s.client.CreateSnapshot(ctx, lease.ID, api.SnapshotRequest{Async: true})
	n.snapshot = snapshot.ID
	return err
}

// cleanUp gives back a lease or a snapshot, also after Ctrl-C. One that it misses expires.
func cleanUp(ctx context.Context, remove func(context.Context, string) error, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 15*time.Second)
	defer cancel()
	if err := remove(ctx, id); err != nil {
		fmt.Fprintf(os.Stderr, "treesearch: %s is left until it expires: %v\n", id, err)
	}
}
