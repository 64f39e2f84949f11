//go:build !unix

package nvrtc

import "os"

func ownedByUser(os.FileInfo) bool { return false }
