package runcode

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/httpio"
)

const (
	// maxBytes bounds a request, and all the files of a reply. The inputs of programming contests pass 16 MiB.
	maxBytes = 128 << 20
	maxFiles = 10_000
	// defaultSeconds is SandboxFusion's default for both timeouts.
	defaultSeconds = 10
	maxSeconds     = 3600
)

// language says how to run a program.
type language struct{ interpreter, file string }

var languages = map[string]language{
	"python": {"python3", "main.py"},
	"bash":   {"bash", "main.sh"},
}

// request has SandboxFusion's fields. As there, unknown ones are ignored.
type request struct {
	Code           *string           `json:"code"`
	Language       string            `json:"language"`
	Stdin          string            `json:"stdin"`
	CompileTimeout float64           `json:"compile_timeout"`
	RunTimeout     float64           `json:"run_timeout"`
	MemoryLimitMB  int32             `json:"memory_limit_MB"`
	Files          map[string][]byte `json:"files"`
	FetchFiles     []string          `json:"fetch_files"`
}

type reply struct {
	// Status is Success, Failed or SandboxError.
	Status  string `json:"status"`
	Message string `json:"message"`
	// CompileResult is always null, as no language here is compiled.
	CompileResult *outcome          `json:"compile_result"`
	RunResult     *outcome          `json:"run_result"`
	Files         map[string][]byte `json:"files"`
}

type outcome struct {
	// Status is Finished, TimeLimitExceeded or Error.
	Status        string  `json:"status"`
	ExecutionTime float64 `json:"execution_time"`
	ReturnCode    *int    `json:"return_code"`
	Stdout        string  `json:"stdout"`
	Stderr        string  `json:"stderr"`
}

func readRequest(w http.ResponseWriter, r *http.Request) (request, error) {
	req := request{CompileTimeout: defaultSeconds, RunTimeout: defaultSeconds}
	if r.ContentLength > maxBytes {
		return req, httpio.TooLarge(maxBytes)
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBytes))
	if _, over := errors.AsType[*http.MaxBytesError](err); over {
		return req, httpio.TooLarge(maxBytes)
	}
	if err == nil {
		err = json.Unmarshal(body, &req)
	}
	if err != nil {
		return req, api.Errorf(api.CodeInvalid, "the body is not a request to run code: %.300v", err)
	}
	return req, req.check()
}

func (r request) check() error {
	switch _, known := languages[r.Language]; {
	case r.Code == nil:
		return api.Errorf(api.CodeInvalid, "code is required")
	case !known:
		return api.Errorf(api.CodeInvalid, "the language %.40q is not supported; these are: %s",
			r.Language, strings.Join(slices.Sorted(maps.Keys(languages)), ", "))
	case r.RunTimeout <= 0 || r.RunTimeout > maxSeconds:
		return api.Errorf(api.CodeInvalid, "run_timeout must be above 0 and at most %d", maxSeconds)
	case r.CompileTimeout < 0 || r.CompileTimeout > maxSeconds:
		return api.Errorf(api.CodeInvalid, "compile_timeout must be from 0 to %d", maxSeconds)
	case len(r.Files) > maxFiles || len(r.FetchFiles) > maxFiles:
		return api.Errorf(api.CodeInvalid, "files and fetch_files may each have %d entries at most", maxFiles)
	}
	for _, name := range slices.AppendSeq(slices.Clone(r.FetchFiles), maps.Keys(r.Files)) {
		if !filepath.IsLocal(name) && !path.IsAbs(name) || strings.ContainsRune(name, 0) {
			return api.Errorf(api.CodeInvalid, "the path %.200q is neither absolute nor within the working directory", name)
		}
	}
	return nil
}

// locate makes the path of one of files or fetch_files absolute.
func locate(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(workDir, name)
}

// archive returns a tar, for the root, of all that the program starts with.
func (r request) archive() ([]byte, error) {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	add := func(name string, content []byte) error {
		if err := w.WriteHeader(&tar.Header{Name: name[1:], Mode: 0o644, Size: int64(len(content))}); err != nil {
			return api.Errorf(api.CodeInvalid, "%.200q cannot be the path of a file", name)
		}
		_, err := w.Write(content)
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(r.Files)) {
		if r.Files[name] == nil { // SandboxFusion passes over a null.
			continue
		}
		if err := add(locate(name), r.Files[name]); err != nil {
			return nil, err
		}
	}
	err := errors.Join(add(stdinFile, []byte(r.Stdin)), add(r.program(), []byte(*r.Code)), w.Close())
	return out.Bytes(), err
}

// program is where the code goes: beside the caller's files, so that it can import them, under a name that none has.
func (r request) program() string {
	taken := map[string]bool{}
	for name := range r.Files {
		taken[locate(name)] = true
	}
	name := languages[r.Language].file
	for taken[locate(name)] {
		name = "_" + name
	}
	return locate(name)
}
