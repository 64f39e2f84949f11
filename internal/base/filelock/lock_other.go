//go:build !unix

package filelock

import (
	"errors"
	"fmt"
	"os"
)

// Lock fails with errors.ErrUnsupported.
func Lock(*os.File) error { return fmt.Errorf("locking a file: %w", errors.ErrUnsupported) }
