package build

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/paddock-rl/paddock/api"
	"github.com/paddock-rl/paddock/internal/image"
)

// refuse returns an Error that has yet to be given its line.
func refuse(format string, args ...any) error {
	return &Error{Message: fmt.Sprintf(format, args...)}
}

// atLine adds the Dockerfile's line to err, unless it is an Error that has one already.
func atLine(line int, err error) error {
	if e, ok := errors.AsType[*Error](err); ok {
		return &Error{Line: cmp.Or(e.Line, line), Message: e.Message}
	}
	if err == nil || line == 0 {
		return err
	}
	return fmt.Errorf("at line %d of the Dockerfile: %w", line, err)
}

// blame makes an Error of a failure in a sandbox, if what the build did there has caused it.
func blame(err error) error {
	if errors.Is(err, image.ErrInvalid) {
		return refuse("%v", err)
	}
	e, ok := errors.AsType[*api.Error](err)
	if !ok || e.Fault == api.FaultPlatform {
		return err
	}
	userCodes := []api.Code{api.CodeInvalid, api.CodeNotFound, api.CodeConflict, api.CodeForbidden, api.CodeTooLarge}
	if e.Fault == api.FaultGuest || slices.Contains(userCodes, e.Code) {
		return refuse("%s", printable(err.Error()))
	}
	return err
}
