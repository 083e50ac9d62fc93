package witness

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"path"
	"regexp"

	"github.com/paddock-rl/paddock/internal/guest"
)

const (
	// bytecodeDir is where the Python hooks keep their compiled parts, under Dir.
	bytecodeDir      = "bytecode"
	maxBytecodeBytes = 1 << 20
)

// bytecodeName matches the name of a part and the version of Python that compiled it.
var bytecodeName = regexp.MustCompile(`^[a-z_]{1,32}\.[0-9]{1,16}$`)

// KeepBytecode adds to a baseline's report what Python compiled the hooks to. Install hands that to each episode,
// whose verifier is then spared most of the hooks' cost.
func (r *Report) KeepBytecode(ctx context.Context, agent *guest.Client) error {
	body, err := agent.ReadArchive(ctx, guest.File{Path: path.Join(Dir, bytecodeDir)}, maxBytecodeBytes)
	var archive []byte
	if err == nil {
		defer body.Close()
		archive, err = io.ReadAll(body)
	}
	if err != nil && !guest.IsRefusal(err) {
		return fmt.Errorf("reading the witnesses' bytecode: %w", err)
	}
	r.bytecode = unpackBytecode(archive)
	r.size += len(archive)
	return nil
}

// unpackBytecode returns the files that come before any flaw in a tar.
func unpackBytecode(archive []byte) map[string][]byte {
	files := map[string][]byte{}
	entries := tar.NewReader(bytes.NewReader(archive))
	// A sparse file can be far larger than the tar that holds it.
	for room := int64(len(archive)); ; {
		header, err := entries.Next()
		if err != nil || header.Size > room {
			return files
		}
		room -= header.Size
		code, err := io.ReadAll(entries)
		if err == nil && len(code) > 0 && bytecodeName.MatchString(header.Name) {
			files[header.Name] = code
		}
	}
}
