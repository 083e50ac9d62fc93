package leaseio

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/paddock-rl/paddock/api"
)

// AddTests adds a local file or directory to a grade's hidden tests. A file goes into a target that ends in a slash.
func AddTests(req *api.GradeRequest, local, target string) error {
	info, err := os.Stat(local)
	if err != nil {
		return err
	}
	if info.IsDir() {
		var packed bytes.Buffer
		zipped := gzip.NewWriter(&packed)
		if err := errors.Join(packTar(zipped, local), zipped.Close()); err != nil {
			return err
		}
		req.VerifyArchives = append(req.VerifyArchives, api.Archive{Path: path.Clean(target), TarGz: packed.Bytes()})
		return nil
	}
	text, err := ReadText(local)
	if err != nil {
		return err
	}
	if strings.HasSuffix(target, "/") {
		target += filepath.Base(local)
	}
	if req.VerifyFiles == nil {
		req.VerifyFiles = map[string]string{}
	}
	req.VerifyFiles[target] = text
	return nil
}

// ReadText reads a local file that is to travel as a string of JSON, which would garble anything but UTF-8.
func ReadText(local string) (string, error) {
	text, err := os.ReadFile(local)
	if err == nil && !utf8.Valid(text) {
		return "", fmt.Errorf("%s is not text in UTF-8; only a directory of tests can hold such a file", local)
	}
	return string(text), err
}
