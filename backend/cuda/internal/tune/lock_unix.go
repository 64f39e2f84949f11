//go:build unix

package tune

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// lock waits for sole use of a file, which lasts until it is closed or the process dies.
func lock(f *os.File) error {
	for {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
