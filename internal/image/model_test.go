package image_test

import (
	"archive/tar"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// model is one flat file system, changed as by extracting each entry in turn. Names of one file
// share a pointer.
type model struct {
	random *rand.Rand
	files  map[string]*entry
	// layer has the entries since the last layer ended, and touched their real paths.
	layer   layer
	touched []string
}

func (m *model) remove(prefix string) {
	maps.DeleteFunc(m.files, func(p string, _ *entry) bool { return strings.HasPrefix(p+"/", prefix) })
}

func (m *model) inLayer(prefix string) bool {
	return slices.ContainsFunc(m.touched, func(p string) bool { return strings.HasPrefix(p+"/", prefix) })
}

func (m *model) pick(kind byte) (string, bool) {
	paths := slices.DeleteFunc(slices.Sorted(maps.Keys(m.files)), func(p string) bool { return m.files[p].Typeflag != kind })
	if len(paths) == 0 {
		return ".", false
	}
	return paths[m.random.IntN(len(paths))], true
}

func (m *model) name() string { return string(rune('a' + m.random.IntN(3))) }

// parent returns a directory as an entry may spell it, and its real path.
func (m *model) parent() (spelt, resolved string) {
	if link, ok := m.pick(tar.TypeSymlink); ok && m.random.IntN(2) == 0 {
		target := m.files[link].Linkname
		resolved, usable := path.Join(path.Dir(link), target), true
		if path.IsAbs(target) {
			resolved, usable = target[1:], !m.inLayer(link+"/")
		}
		if e := m.files[resolved]; usable && e != nil && e.Typeflag == tar.TypeDir {
			return link, resolved
		}
	}
	if m.random.IntN(3) == 0 {
		return ".", "."
	}
	resolved, _ = m.pick(tar.TypeDir)
	return resolved, resolved
}

func (m *model) hide() {
	spelt, resolved := m.parent()
	marker, prefix := ".wh..wh..opq", strings.TrimPrefix(resolved+"/", "./")
	if m.random.IntN(4) > 0 {
		name := m.name()
		marker, prefix = ".wh."+name, prefix+name+"/"
	}
	// A whiteout does not apply to its own layer, so it comes before any entry under it.
	if m.inLayer(prefix) || strings.HasPrefix(spelt+"/", prefix) && spelt != resolved {
		return
	}
	self := m.files[resolved]
	if m.remove(prefix); self != nil {
		m.files[resolved] = self
	}
	m.layer, m.touched = append(m.layer, file(path.Join(spelt, marker), "")), append(m.touched, resolved)
}

func (m *model) create() {
	spelt, resolved := m.parent()
	if name := m.name(); m.random.IntN(4) == 0 && m.files[path.Join(resolved, name)] == nil {
		spelt, resolved = path.Join(spelt, name), path.Join(resolved, name)
		implied := dir(resolved)
		implied.ModTime = time.Unix(0, 0)
		m.files[resolved] = &implied
		defer func(before int) {
			if len(m.layer) == before {
				delete(m.files, resolved)
			}
		}(len(m.layer))
	}
	name := m.name()
	spelt, at := path.Join(spelt, name), path.Join(resolved, name)
	var e entry
	made := &e
	switch mode, owner := m.random.Int64N(0o10000), m.random.IntN(3); m.random.IntN(7) {
	case 0, 1, 2:
		e = dir(spelt).as(mode, owner)
	case 3, 4:
		e = file(spelt, fmt.Sprint(m.random.Int())).as(mode, owner)
	case 5:
		target, ok := m.pick(tar.TypeDir)
		if !ok || spelt != at {
			return
		}
		if m.random.IntN(2) == 0 {
			target = "/" + target
		} else {
			target, _ = filepath.Rel(resolved, target)
		}
		e = symlink(spelt, target).as(0o777, owner)
	default:
		target, ok := m.pick(tar.TypeReg)
		if !ok || strings.HasPrefix(target, at+"/") {
			return
		}
		e, made = hardlink(spelt, target), m.files[target]
	}
	e.ModTime = time.Unix(m.random.Int64N(2e9), 0)
	if old := m.files[at]; old == nil || old.Typeflag != tar.TypeDir || e.Typeflag != tar.TypeDir {
		m.remove(at + "/")
	}
	m.files[at] = made
	m.layer, m.touched = append(m.layer, e), append(m.touched, at)
}

func (m *model) nextLayer() layer {
	m.layer, m.touched = nil, nil
	for range m.random.IntN(16) {
		if m.random.IntN(5) == 0 {
			m.hide()
		} else {
			m.create()
		}
	}
	return m.layer
}

func TestStacksMatchAModel(t *testing.T) {
	for seed := range uint64(200) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			m := &model{random: rand.New(rand.NewPCG(seed, 0)), files: make(map[string]*entry)}
			var layers []layer
			for i := range 1 + m.random.IntN(5) {
				layers = append(layers, m.nextLayer())
				for _, e := range layers[i] {
					t.Logf("layer %d: %c %s %s", i+1, e.Typeflag, e.Name, e.Linkname)
				}
			}
			n := newNode(t, 0)
			mountTmpfs(t, n.cacheDir, "")
			n.restart(0)
			merged := mount(t, n.acquire(n.template(layers...)))

			want := make(map[string]string)
			for p, e := range m.files {
				what := map[byte]string{tar.TypeDir: "/", tar.TypeReg: "= " + e.content, tar.TypeSymlink: "-> " + e.Linkname}[e.Typeflag]
				want[p] = fmt.Sprintf("%o %d %s", e.Mode, e.Uid, what)
			}
			require.Equal(t, want, listing(t, merged))
			inodes := make(map[*entry]uint64)
			for p, e := range m.files {
				st := lstat(t, filepath.Join(merged, p))
				require.Equal(t, e.ModTime.Unix(), st.Mtim.Sec, p)
				if first, ok := inodes[e]; ok {
					require.Equal(t, first, st.Ino, p)
				}
				inodes[e] = st.Ino
			}
		})
	}
}
