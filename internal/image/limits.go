package image

// The limits of an image. Sizes are uncompressed.
const (
	MaxLayers        = 256
	MaxImageBytes    = 128 << 30
	MaxManifestBytes = 1 << 20
	// MaxLayerBytes holds for a layer's tar, and for its files with their holes filled.
	MaxLayerBytes = 64 << 30
	// MaxLayerEntries counts a layer's entries, and the directories that they imply.
	MaxLayerEntries = 2_000_000
)

const (
	// The kernel's limits.
	maxPathBytes = 4095
	maxNameBytes = 255
	maxLinkHops  = 40
	maxOwner     = 1<<32 - 2

	// maxTreeBytes bounds the names, link targets and directory xattrs that are held in memory.
	maxTreeBytes = 256 << 20
	// maxPaddingBytes bounds what follows the end of a tar.
	maxPaddingBytes = 16 << 20
	// maxWindowBytes is the most that the zstd program grants a frame unless told otherwise.
	maxWindowBytes = 128 << 20
)
