package agent

import (
	"bytes"

	"github.com/paddock-rl/paddock/internal/guest"
	"github.com/paddock-rl/paddock/internal/guest/internal/wire"
)

// WriteArchive serves that call on the caller's goroutine, in the caller's file system.
func WriteArchive(dir string, tar []byte) error {
	conn := wire.NewConn(new(bytes.Buffer))
	conn.Write(tar)
	conn.Put(wire.TypeEnd, nil)
	conn.Flush()
	return new(agent).writeArchive(&request{Conn: conn}, guest.FileArgs{Path: []byte(dir)})
}
