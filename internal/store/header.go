package store

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// An object is a header and then a zstd stream, inside an age stream if the header names a key:
//
//	"PDKB" | version (1 byte) | tag (1) | plain size (8, big-endian) | length of key id (1) | key id
const (
	magic            = "PDKB"
	fixedHeaderBytes = len(magic) + 11
	maxKeyIDBytes    = 64
	maxHeaderBytes   = int64(fixedHeaderBytes + maxKeyIDBytes)
)

type header struct {
	tag   byte
	size  int64
	keyID string
}

func (h header) encode() []byte {
	b := append([]byte(magic), formatVersion, h.tag)
	b = binary.BigEndian.AppendUint64(b, uint64(h.size))
	b = append(b, byte(len(h.keyID)))
	return append(b, h.keyID...)
}

func readHeader(r io.Reader) (header, error) {
	var b [maxHeaderBytes]byte
	if _, err := io.ReadFull(r, b[:fixedHeaderBytes]); err != nil {
		return header{}, errors.New("its header is cut short")
	}
	h := header{tag: b[5], size: int64(binary.BigEndian.Uint64(b[6:]))}
	idBytes := int(b[fixedHeaderBytes-1])
	if string(b[:len(magic)]) != magic || h.size < 0 || idBytes > maxKeyIDBytes {
		return header{}, errors.New("its header is damaged")
	}
	if b[4] != formatVersion {
		return header{}, fmt.Errorf("it has format %d, in a store of format %d", b[4], formatVersion)
	}
	id := b[fixedHeaderBytes:][:idBytes]
	if _, err := io.ReadFull(r, id); err != nil {
		return header{}, errors.New("its header is cut short")
	}
	h.keyID = string(id)
	return h, nil
}
