package guard

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-rl/paddock/internal/guest"
)

// parallelCalls is how many calls of the agent are under way at once, which hides most of the time that each takes.
const parallelCalls = 8

// each calls do for the items, several at a time, and stops at the first error.
func each[T any](ctx context.Context, items []T, do func(context.Context, T) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelCalls)
	for _, item := range items {
		group.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			return do(ctx, item)
		})
	}
	return group.Wait()
}

// text returns false for a file that cannot be read.
func (open opener) text(ctx context.Context, name string) (string, bool, error) {
	body, err := open(ctx, name, maxTextBytes)
	if err != nil {
		return "", false, unlessRefused(name, err)
	}
	defer body.Close()
	content, err := io.ReadAll(body)
	return string(content), err == nil, unlessRefused(name, err)
}

// digest returns the hash of a file, which is empty for one that cannot be read.
func (open opener) digest(ctx context.Context, name string, limit int64) (string, error) {
	body, err := open(ctx, name, limit)
	if err != nil {
		return "", unlessRefused(name, err)
	}
	defer body.Close()
	sum, err := digestOf(body)
	return sum, unlessRefused(name, err)
}

func unlessRefused(name string, err error) error {
	if err == nil || guest.IsRefusal(err) {
		return nil
	}
	return fmt.Errorf("read %q: %w", name, err)
}

func digestOf(r io.Reader) (string, error) {
	hash := sha256.New()
	if _, err := io.Copy(hash, r); err != nil {
		return "", err
	}
	return string(hash.Sum(nil)), nil
}

// examine reads the files that the steps depend on. It finds out which differ from the baseline, and what the
// verifier may see of those that are reviewed.
func (p *planner) examine(ctx context.Context) error {
	var reviews, comparisons []*step
	for _, s := range p.steps {
		s.differs = !sameKind(s.was, s.now) || s.kind == kindProgram && s.was.mode != s.now.mode
		switch {
		case s.review != nil && s.now.isRegular() && s.now.size <= maxTextBytes:
			reviews = append(reviews, s)
		case s.review != nil && s.now == nil:
			p.reviewRemoval(s)
		case !s.differs && s.now.isRegular() && !s.quiet:
			comparisons = append(comparisons, s)
		}
	}
	if len(reviews) > maxReviews {
		return tooMuch(fmt.Sprintf("it has more than %d configuration files that the verifier would read", maxReviews))
	}
	var planning sync.Mutex // a review may use the planner
	err := each(ctx, reviews, func(ctx context.Context, s *step) error {
		content, ok, err := p.open.text(ctx, s.path)
		planning.Lock()
		defer planning.Unlock()
		s.differs = true
		if ok {
			p.reviewContent(s, content)
		}
		return err
	})
	if err != nil {
		return err
	}
	p.steps = slices.DeleteFunc(p.steps, func(s *step) bool { return s.kind == honest })
	return each(ctx, comparisons, p.compare)
}

// sameKind reports whether two files are equal but for the mode and content of regular ones.
func sameKind(was, now *entry) bool {
	switch {
	case was.isLink() && now.isLink():
		return was.target == now.target
	case was.isRegular() && now.isRegular():
		return was.size == now.size
	}
	return false
}

// reviewRemoval lets a file stay removed if an empty one would have been honest.
func (p *planner) reviewRemoval(s *step) {
	if shown, ok := s.review(""); ok && shown == "" {
		s.kind = honest
	}
}

// reviewContent has even an honest file written again, for the sake of a new inode.
func (p *planner) reviewContent(s *step, content string) {
	shown, ok := content, true
	if !s.was.isRegular() || content != p.base.read(s.was, maxTextBytes+1) {
		shown, ok = s.review(content)
	}
	if ok {
		s.substitute, s.differs = &shown, shown != content
	}
}

func (p *planner) compare(ctx context.Context, s *step) error {
	original, err := s.was.open()
	if err != nil {
		return fmt.Errorf("read the template: %w", err)
	}
	defer original.Close()
	want, err := digestOf(original)
	if err != nil {
		return fmt.Errorf("read the template: %w", err)
	}
	got, err := p.open.digest(ctx, s.path, s.was.size)
	s.differs = got != want
	return err
}
