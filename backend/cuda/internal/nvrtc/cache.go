package nvrtc

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"log"
	"os"
	"path/filepath"
	"slices"
	"sync"
)

// CacheDir is the folder for results that outlive the process, created if need
// be: $FUSEGRAPH_CACHE, or fusegraph in the user's cache folder. It is "" if the
// variable is "off".
func CacheDir() (string, error) {
	dir := os.Getenv("FUSEGRAPH_CACHE")
	switch dir {
	case "off":
		return "", nil
	case "":
		base, err := os.UserCacheDir()
		if err != nil {
			return "", err
		}
		dir = filepath.Join(base, "fusegraph")
	}
	return dir, os.MkdirAll(dir, 0o700)
}

// cache is a folder of compiled kernels, or "" for none. It only saves time, so
// trouble with it is logged and fails nothing.
type cache string

var userCache = sync.OnceValue(func() cache {
	dir, err := CacheDir()
	if err == nil && dir != "" {
		dir = filepath.Join(dir, "kernels")
		err = makePrivate(dir)
	}
	if err != nil {
		warn(err)
		return ""
	}
	return cache(dir)
})

var warned sync.Once

func warn(err error) {
	warned.Do(func() {
		log.Printf("fusegraph: compiled kernels are not kept (%v); set FUSEGRAPH_CACHE to a folder of your own, or to off", err)
	})
}

// makePrivate provides a folder that only this user can write to, since what it
// holds is run. One that others could write to is refused rather than repaired:
// it may already hold their files.
func makePrivate(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if info.Mode().Perm()&0o022 != 0 || !ownedByUser(info) {
		return errors.New("other users can write to " + dir)
	}
	return nil
}

// An entry is a checksum, the log, a zero byte and the cubin. The checksum covers
// the name too, so that a file copied over another counts as damaged.
func checksum(name string, body []byte) []byte {
	sum := sha256.Sum256(slices.Concat([]byte(name), body))
	return sum[:]
}

// read returns nil for an entry that is missing or damaged.
func (c cache) read(name string) *Binary {
	if c == "" {
		return nil
	}
	data, err := os.ReadFile(filepath.Join(string(c), name))
	if err != nil || len(data) < sha256.Size || !bytes.Equal(data[:sha256.Size], checksum(name, data[sha256.Size:])) {
		return nil
	}
	report, cubin, _ := bytes.Cut(data[sha256.Size:], []byte{0})
	return &Binary{Cubin: bytes.Clone(cubin), Log: string(report)} // the copy aligns it, as the driver needs
}

// write lands an entry by renaming, so other processes see all of it or none.
func (c cache) write(name string, b *Binary) {
	if c == "" {
		return
	}
	file, err := os.CreateTemp(string(c), "partial-")
	if err != nil {
		warn(err)
		return
	}
	body := slices.Concat([]byte(b.Log), []byte{0}, b.Cubin)
	_, err = file.Write(append(checksum(name, body), body...))
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), filepath.Join(string(c), name))
	}
	if err != nil {
		warn(errors.Join(err, os.Remove(file.Name())))
	}
}
