//go:build !unix

package launcher

import (
	"errors"
	"os"
)

func openPrivate(string) (*os.File, error) { return nil, errors.ErrUnsupported }
