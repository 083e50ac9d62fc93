package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
)

// Entry is a name in a directory.
type Entry struct {
	Inode uint64
	// Type is a DT_ constant of readdir(3).
	Type uint8
	Name string
}

// An entry is its inode, its type, its name and a zero byte.
const nameAt = 9

// AppendEntry adds an entry to the data of a reply to List.
func AppendEntry(data []byte, e Entry) []byte {
	data = append(order.AppendUint64(data, e.Inode), e.Type)
	return append(append(data, e.Name...), 0)
}

// ParseEntries appends the entries in data to list.
func ParseEntries(list []Entry, data []byte) ([]Entry, error) {
	for len(data) > 0 {
		name, rest, ended := bytes.Cut(data[min(nameAt, len(data)):], []byte{0})
		if !ended {
			return nil, errors.New("a directory's entry is cut short")
		}
		list = append(list, Entry{Inode: order.Uint64(data), Type: data[nameAt-1], Name: string(name)})
		data = rest
	}
	return list, nil
}

// AppendUsage makes the data of a reply to Space.
func AppendUsage(data []byte, u Usage) ([]byte, error) { return binary.Append(data, order, u) }

// ParseUsage undoes AppendUsage.
func ParseUsage(data []byte) (u Usage, err error) {
	_, err = binary.Decode(data, order, &u)
	return u, err
}
