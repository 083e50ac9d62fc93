package agent

import (
	"bufio"
	"errors"
	"io"
	"os"
	"syscall"
)

// Exists reads NUL-terminated paths until the end of r, and writes '0' for each that is missing and '1' for
// the others. The runtime asks this way for what an older runsc's export of the guest's files leaves out.
func Exists(r io.Reader, w io.Writer) error {
	paths, answers := bufio.NewReader(r), bufio.NewWriter(w)
	for {
		path, err := paths.ReadString(0)
		if err == io.EOF {
			return answers.Flush()
		} else if err != nil {
			return err
		}
		answer := byte('1')
		if _, err := os.Lstat(path[:len(path)-1]); errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ENOTDIR) {
			answer = '0'
		}
		if err := answers.WriteByte(answer); err != nil {
			return err
		}
	}
}
