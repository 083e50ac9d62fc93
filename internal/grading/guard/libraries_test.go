package guard

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// cacheOf takes names and files in turn.
func cacheOf(pairs ...string) string {
	count := len(pairs) / 2
	cache := binary.NativeEndian.AppendUint32([]byte(cacheMagic), uint32(count))
	cache = append(cache, make([]byte, cacheHeaderBytes-len(cache))...)
	texts := ""
	for i := range count {
		cache = binary.NativeEndian.AppendUint32(cache, 0x303)
		for _, text := range pairs[2*i : 2*i+2] {
			cache = binary.NativeEndian.AppendUint32(cache, uint32(cacheHeaderBytes+count*cacheEntryBytes+len(texts)))
			texts += text + "\x00"
		}
		cache = append(cache, make([]byte, 12)...)
	}
	return string(cache) + texts
}

const libz = "/lib/x86_64-linux-gnu/libz.so.1"

func TestLibraries(t *testing.T) {
	s := shellTask
	s.verify += "; perl -MText::Wrap -MTest::More"
	s.image = files{loaderCache: cacheOf("libz.so.1", libz)}
	s.check(t, map[string]episode{
		"replaced":           {edits: files{"/usr" + libz + ".2": "x", "/usr" + libz: "-> /tmp/x"}},
		"shadowed":           {edits: files{"/usr/local/lib/libz.so.1": elf}},
		"shadowed by hwcaps": {edits: files{"/usr/lib/x86_64-linux-gnu/glibc-hwcaps/x86-64-v2/libz.so.1": elf}},
		"named, and judging": {edits: files{"/usr/share/perl5/Test/More.pm": "x"}},
		"named":              {kept: files{"/usr/share/perl5/Text/Wrap.pm": "x"}},
		"new":                {kept: files{"/usr/local/lib/libq.so.1": elf, "/opt/own/libz.so.1": elf, "/usr/local/lib/libz.so": "-> x"}},
		"cache has more":     {kept: files{loaderCache: cacheOf("libq.so.1", "/opt/libq.so.1", "libz.so.1", libz)}},
		"cache is junk":      {edits: files{loaderCache: "junk"}, shown: files{loaderCache: libz}},
		"cache redirects":    {edits: files{loaderCache: cacheOf("libz.so.01", "/opt/libz.so.1")}},
	})
}

func TestOnlyTheCachesRedirectingEntriesAreDisabled(t *testing.T) {
	s := shellTask
	s.image = files{loaderCache: cacheOf("libz.so.1", libz)}
	cache := cacheOf("libq.so.1", "/opt/libq.so.1", "libz.so.1", "/opt/libz.so.1", "libz.so.1", libz)
	want := []byte(cache)
	clear(want[cacheHeaderBytes+cacheEntryBytes:][:4])
	require.Equal(t, string(want), outcome(t, s.build(t).plan(t, files{loaderCache: cache}).steps[0]))
}

func TestADamagedCacheIsParsedWithinItsBounds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cache := []byte(rapid.SampledFrom([]string{"", oldCacheMagic + "\x00\x00\x00\x00\x00"}).Draw(t, "start") + cacheOf("a", "/a", "b", "/b"))
		for range rapid.IntRange(0, 4).Draw(t, "damages") {
			cache[rapid.IntRange(0, len(cache)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "byte")
		}
		cache = cache[:len(cache)-rapid.IntRange(0, len(cache)).Draw(t, "cut")]
		entries, _ := parseLoaderCache(string(cache))
		for _, e := range entries {
			require.LessOrEqual(t, e.offset+cacheEntryBytes, len(cache))
		}
	})
}
