// Package diskcache keeps compiled kernels between processes, in a folder that
// is private to its user and bounded in size.
package diskcache

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"time"
)

const (
	defaultMiB    = 1024
	partialPrefix = "partial-"
)

// Key names an entry, by a hash of all that it depends on.
type Key = [sha256.Size]byte

// Root is the folder for everything that outlives the process, created if need
// be: $FUSEGRAPH_CACHE, or fusegraph in the user's cache folder. It is "" if the
// variable is "off".
func Root() (string, error) {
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

// Cache is a folder of entries, which several processes may share.
type Cache struct {
	Dir   string
	Limit int64 // bytes

	credit atomic.Int64 // what may be written before the folder's size is checked again
}

// Open returns the user's kernel cache, or nil if it is turned off.
func Open() (*Cache, error) {
	root, err := Root()
	if err != nil || root == "" {
		return nil, err
	}
	mib := uint64(defaultMiB)
	if text := os.Getenv("FUSEGRAPH_CACHE_MIB"); text != "" {
		if mib, err = strconv.ParseUint(text, 10, 32); err != nil || mib == 0 {
			return nil, fmt.Errorf("FUSEGRAPH_CACHE_MIB is %q; want a whole number above 0", text)
		}
	}
	c := &Cache{Dir: filepath.Join(root, "kernels"), Limit: int64(mib) << 20}
	if err := makePrivate(c.Dir); err != nil {
		return nil, err
	}
	return c, nil
}

// makePrivate provides a folder that only this user can write to, since what it
// holds is run. One that others could write to is refused rather than repaired:
// it may already hold their files.
func makePrivate(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	info, err := os.Stat(dir)
	if err == nil && !private(info) {
		err = errors.New("other users can write to " + dir)
	}
	return err
}

func (c *Cache) path(key Key) string { return filepath.Join(c.Dir, fmt.Sprintf("%x", key)) }

// A file is a checksum and then the data. The checksum covers the key too, so
// that a file copied over another counts as damaged.
func checksum(key Key, data []byte) []byte {
	sum := sha256.Sum256(slices.Concat(key[:], data))
	return sum[:]
}

// Get returns an entry's data, unless it is missing or damaged.
func (c *Cache) Get(key Key) (data []byte, ok bool) {
	file, err := os.ReadFile(c.path(key))
	if err != nil || len(file) < sha256.Size || !bytes.Equal(file[:sha256.Size], checksum(key, file[sha256.Size:])) {
		return nil, false
	}
	_ = os.Chtimes(c.path(key), time.Time{}, time.Now()) // marks the use; a read-only cache evicts nothing anyway
	return file[sha256.Size:], true
}

// Put lands an entry by renaming, so other processes see all of it or none.
func (c *Cache) Put(key Key, data []byte) error {
	// Listing the folder costs too much for every entry, so each check makes room for several.
	if c.credit.Add(-int64(len(data))) < 0 {
		room := c.Limit / 16
		c.credit.Store(room)
		if err := c.Trim(c.Limit - room - int64(len(data))); err != nil {
			return err
		}
	}
	file, err := os.CreateTemp(c.Dir, partialPrefix)
	if err != nil {
		return err
	}
	_, err = file.Write(append(checksum(key, data), data...))
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), c.path(key))
	}
	if err != nil {
		_ = os.Remove(file.Name()) // or else Trim does
	}
	return err
}
