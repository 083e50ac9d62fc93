package build

import (
	"archive/tar"
	"context"
	"path"
	"strings"
)

const (
	wildcards = "*?["
	maxLinks  = 40
	// maxMatches bounds the names that the wildcards of one instruction lead to.
	maxMatches = 100_000
)

// paths is a file system to look at. Its paths are clean and absolute, and lead through no symlink.
type paths interface {
	// lstat returns nil if there is no such file.
	lstat(ctx context.Context, name string) (*tar.Header, error)
}

// tree is a file system whose directories can also be listed.
type tree interface {
	paths
	// list returns the sorted names in a directory.
	list(ctx context.Context, dir string) ([]string, error)
}

// resolve follows the symlinks in name, which cannot lead out of the tree. It returns where they lead,
// and what is there, or nil.
func resolve(ctx context.Context, t paths, name string) (string, *tar.Header, error) {
	root := &tar.Header{Typeflag: tar.TypeDir, Mode: 0o755}
	at, h := "/", root
	for rest, links := name, 0; rest != ""; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		if part == "" || part == "." {
			continue
		}
		dir, inDir := at, h != nil && h.Typeflag == tar.TypeDir
		at, h = path.Join(at, part), nil
		if at == "/" {
			h = root
		} else if inDir || part == ".." {
			var err error
			if h, err = t.lstat(ctx, at); err != nil {
				return "", nil, err
			}
		}
		if h == nil || h.Typeflag != tar.TypeSymlink {
			continue
		}
		links++
		if links > maxLinks {
			return "", nil, refuse("%.200q leads through too many symlinks", name)
		}
		if path.IsAbs(h.Linkname) {
			dir = "/"
		}
		at, h, rest = "/", root, dir+"/"+h.Linkname+"/"+rest
	}
	return at, h, nil
}

// match is a source of a COPY.
type match struct {
	// name is the last element of what was asked for, and path where that led.
	name, path string
}

// glob returns what the patterns name, in their order. A wildcard may match nothing, and a plain name
// must exist. Where says what the tree is, for messages.
func glob(ctx context.Context, t tree, patterns []string, where string) ([]match, error) {
	var matches []match
	for _, pattern := range patterns {
		names, err := expandWildcards(ctx, t, pattern, maxMatches-len(matches))
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			at, h, err := resolve(ctx, t, name)
			switch {
			case err != nil:
				return nil, err
			case h != nil:
				matches = append(matches, match{path.Base(name), at})
			case !strings.ContainsAny(pattern, wildcards):
				return nil, refuse("%.200q is not in %s", pattern, where)
			}
		}
	}
	return matches, nil
}

// expandWildcards returns paths that need not exist. As in Docker, a leading ../ is dropped.
func expandWildcards(ctx context.Context, t tree, pattern string, limit int) ([]string, error) {
	names := []string{"/"}
	for part := range strings.SplitSeq(path.Clean("/"+pattern), "/") {
		if !strings.ContainsAny(part, wildcards) {
			for i := range names {
				names[i] = path.Join(names[i], part)
			}
			continue
		}
		if _, err := path.Match(part, ""); err != nil {
			return nil, refuse("%.200q is not a valid pattern: write [[] for a bracket", pattern)
		}
		var deeper []string
		for _, name := range names {
			children, err := childrenOf(ctx, t, name)
			if err != nil {
				return nil, err
			}
			for _, child := range children {
				if ok, _ := path.Match(part, child); ok {
					deeper = append(deeper, path.Join(name, child))
				}
			}
			if len(deeper) > limit {
				return nil, refuse("the wildcards match more than %d files: copy their directory instead", maxMatches)
			}
		}
		names = deeper
	}
	return names, nil
}

func childrenOf(ctx context.Context, t tree, name string) ([]string, error) {
	dir, h, err := resolve(ctx, t, name)
	if err != nil || h == nil || h.Typeflag != tar.TypeDir {
		return nil, err
	}
	return t.list(ctx, dir)
}
