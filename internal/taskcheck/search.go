package taskcheck

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
)

const (
	// maxSought is how many files of each kind are looked for.
	maxSought = 100
	// minSought is the size below which two files may be equal by chance.
	minSought = 8
	// maxPacks and maxPackObjects bound what is read of the indexes of packs.
	maxPacks       = 1000
	maxPackObjects = 50_000_000
)

// Leaks has a sentence for each thing that a search found.
type Leaks struct {
	// History is about git's objects, and Copies about plain files.
	History, Copies []string
	// Notes has what may be harmless, and what the search could not cover.
	Notes []string
}

// sought is a file that a policy should not find, and how to call it.
type sought struct {
	File
	role string
}

const (
	roleOracle   = "the oracle's"
	roleSolution = "the solution"
	roleHidden   = "the hidden"
)

// Search looks for the task's answers in a sandbox that no step has touched, as the user who runs the steps.
// It reads git's object stores itself. So it needs no git in the image, and an object counts whether a later commit,
// another ref, a stash or nothing leads to it. The error is that of a call.
func (t *Task) Search(ctx context.Context, client *api.Client, lease, user string) (leaks Leaks, _ error) {
	var wanted []sought
	for _, kind := range []struct {
		role  string
		files []File
	}{{roleOracle, t.Oracle}, {roleSolution, t.Solution}, {roleHidden, t.Hidden}} {
		files := slices.DeleteFunc(slices.Clone(kind.files), func(f File) bool { return f.Size < minSought })
		if len(files) > maxSought {
			leaks.Notes = append(leaks.Notes, fmt.Sprintf("the image was searched for only %d of %s %d files", maxSought, kind.role, len(files)))
		}
		for _, file := range firstOf(files, maxSought) {
			wanted = append(wanted, sought{file, kind.role})
		}
	}
	if len(wanted) == 0 {
		return leaks, nil
	}
	result, err := client.Exec(ctx, lease, api.ExecRequest{
		Program: api.Program{Command: findScript(wanted), User: user}, MaxOutputBytes: new(api.MaxOutputBytes),
	})
	switch {
	case err != nil:
		return leaks, err
	case result.ExitCode != nil && *result.ExitCode == 127:
		leaks.Notes = append(leaks.Notes, "the image was not searched for answers, since it lacks find or sha256sum")
	case result.ExitCode == nil || *result.ExitCode > 1 || result.Truncated: // 1 is for a directory that the user cannot read
		leaks.Notes = append(leaks.Notes, "the search of the image for answers did not get to its end")
	}
	found := parseFound(result.Stdout)
	if len(found.indexes) > maxPacks {
		leaks.Notes = append(leaks.Notes, fmt.Sprintf("only %d of git's %d packs were searched", maxPacks, len(found.indexes)))
	}
	for _, index := range firstOf(found.indexes, maxPacks) {
		err := found.addPack(ctx, client, lease, index, wanted)
		if errors.Is(err, errBadIndex) {
			leaks.Notes = append(leaks.Notes, fmt.Sprintf("%s was not searched: %v", index, err))
		} else if err != nil {
			return leaks, err
		}
	}
	judge(wanted, found, &leaks)
	return leaks, nil
}

// findScript walks the image once. It prints the paths of the indexes of packs and of the wanted loose objects,
// and the sums of all files that have a wanted size. Only find's children print, so their lines cannot mix.
func findScript(wanted []sought) string {
	objects := []string{"-path '*/objects/pack/*.idx'"}
	var sizes []string
	for _, file := range wanted {
		sizes = append(sizes, fmt.Sprintf("-size %dc", file.Size))
		for _, blob := range file.blobs {
			objects = append(objects, fmt.Sprintf("-path '*/objects/%s/%s'", blob[:2], blob[2:]))
		}
	}
	return fmt.Sprintf(`command -v find >/dev/null && command -v sha256sum >/dev/null || exit 127
find / \( -path /proc -o -path /sys -o -path /dev \) -prune -o -type f \( \
	-path '*/objects/*' \( %s \) -exec test -r {} \; -exec echo {} \; -o \
	\( %s \) -exec sha256sum {} + \) 2>/dev/null`, strings.Join(objects, " -o "), strings.Join(sizes, " -o "))
}

// found is what lies in an image.
type found struct {
	// copies has paths by the sums of their contents, and repositories by the names of their blobs.
	copies       map[string][]string
	repositories map[string]string
	indexes      []string
}

var (
	sumLine   = regexp.MustCompile(`^\\?([0-9a-f]{64}) [ *](/.*)$`)
	looseLine = regexp.MustCompile(`^(/.*)/objects/([0-9a-f]{2})/([0-9a-f]+)$`)
	indexLine = regexp.MustCompile(`^(/.*)/objects/pack/[^/]*-([0-9a-f]{40}|[0-9a-f]{64})\.idx$`)
)

func parseFound(output string) found {
	f := found{copies: map[string][]string{}, repositories: map[string]string{}}
	for line := range strings.SplitSeq(output, "\n") {
		sum, loose := sumLine.FindStringSubmatch(line), looseLine.FindStringSubmatch(line)
		switch {
		case sum != nil:
			f.copies[sum[1]] = append(f.copies[sum[1]], sum[2])
		case loose != nil:
			f.repositories[loose[2]+loose[3]] = loose[1]
		case indexLine.MatchString(line):
			f.indexes = append(f.indexes, line)
		}
	}
	return f
}

// addPack adds the wanted blobs that a pack has. The name of its index shows which hash the repository uses.
func (f found) addPack(ctx context.Context, client *api.Client, lease, index string, wanted []sought) error {
	blobs := map[string]bool{}
	for _, file := range wanted {
		blobs[file.blobs[0]], blobs[file.blobs[1]] = true, true
	}
	body, err := client.ReadFile(ctx, lease, index)
	if err != nil {
		return err
	}
	defer body.Close()
	parts := indexLine.FindStringSubmatch(index)
	return readIndex(body, len(parts[2])/2, func(name string) {
		if blobs[name] {
			f.repositories[name] = parts[1]
		}
	})
}

var errBadIndex = errors.New("it is not the index of a pack in version 2")

// readIndex gives each the name of every object in the index of a pack. Such a file begins with a header, then 256
// running counts of the names by their first byte, and then the names.
func readIndex(r io.Reader, nameBytes int, each func(name string)) error {
	const header = "\xfftOc\x00\x00\x00\x02"
	buffered := bufio.NewReader(r)
	// Unlike io.ReadFull, Peek lets the end of a short file be told from a download that was cut off.
	next := func(n int) ([]byte, error) {
		data, err := buffered.Peek(n)
		if errors.Is(err, io.EOF) {
			return nil, errBadIndex
		}
		_, _ = buffered.Discard(len(data)) // they are in the buffer
		return data, err
	}
	head, err := next(len(header) + 256*4)
	if err != nil {
		return err
	}
	count := binary.BigEndian.Uint32(head[len(head)-4:])
	if string(head[:len(header)]) != header || count > maxPackObjects {
		return errBadIndex
	}
	for range count {
		name, err := next(nameBytes)
		if err != nil {
			return err
		}
		each(hex.EncodeToString(name))
	}
	return nil
}

// judge tells leaks from what honest tasks have too. Tests often bring their own copy of an input or of a visible
// test, and an oracle may copy a file on its way. So a plain copy is a leak only if it gives the answer away.
func judge(wanted []sought, f found, leaks *Leaks) {
	// A file that is in its place from the start is no secret, and is in the history with good reason.
	wanted = slices.DeleteFunc(wanted, func(s sought) bool { return slices.Contains(f.copies[s.sum], s.Path) })
	allCopied := !slices.ContainsFunc(wanted, func(s sought) bool { return s.role == roleOracle && f.copies[s.sum] == nil })
	for _, s := range wanted {
		copies := f.copies[s.sum]
		if copies == nil {
			for _, blob := range s.blobs {
				if repository, ok := f.repositories[blob]; ok {
					leaks.History = append(leaks.History, fmt.Sprintf("%s %s is blob %.12s in %s", s.role, s.Path, blob, repository))
				}
			}
			continue
		}
		sentence := fmt.Sprintf("%s %s has a copy at %s", s.role, s.Path, copies[0])
		switch {
		case s.role == roleOracle && allCopied,
			s.role == roleSolution && languageOf(s.File) != nil,
			s.role == roleHidden && languageOf(s.File) == nil && answerName.MatchString(path.Base(s.Path)):
			leaks.Copies = append(leaks.Copies, sentence)
		default:
			leaks.Notes = append(leaks.Notes, sentence)
		}
	}
}
