package diskcache

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

// abandonedAfter is the age from which a partial file is taken for that of a killed process.
const abandonedAfter = time.Hour

var entryName = regexp.MustCompile(`^[0-9a-f]{64}$`)

// list returns the entries, most recently used first, and the abandoned partial
// files. It ignores anything else in the folder.
func (c *Cache) list() (entries, abandoned []fs.FileInfo, err error) {
	files, err := os.ReadDir(c.Dir)
	for _, file := range files {
		switch info, gone := file.Info(); {
		case gone != nil || !info.Mode().IsRegular():
		case entryName.MatchString(info.Name()):
			entries = append(entries, info)
		case strings.HasPrefix(info.Name(), partialPrefix) && time.Since(info.ModTime()) > abandonedAfter:
			abandoned = append(abandoned, info)
		}
	}
	slices.SortFunc(entries, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	return entries, abandoned, err
}

// Usage counts the entries and their bytes.
func (c *Cache) Usage() (count int, bytes int64, err error) {
	entries, _, err := c.list()
	for _, e := range entries {
		bytes += e.Size()
	}
	return len(entries), bytes, err
}

// Trim removes the least recently used entries until the rest fit in the given
// bytes, and what killed processes have left. With 0 it empties the cache.
func (c *Cache) Trim(bytes int64) error {
	entries, doomed, err := c.list()
	if err != nil {
		return err
	}
	for _, e := range entries {
		if bytes -= max(e.Size(), 1); bytes < 0 {
			doomed = append(doomed, e)
		}
	}
	for _, file := range doomed {
		// Another process may be trimming too.
		if err := os.Remove(filepath.Join(c.Dir, file.Name())); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
