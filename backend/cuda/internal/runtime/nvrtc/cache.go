package nvrtc

import (
	"bytes"
	"log/slog"
	"slices"
	"sync"

	"github.com/fusegraph/fusegraph/internal/base/diskcache"
)

// cache keeps binaries on disk, unless files is nil. It only saves time, so
// trouble with it is logged, once, and fails nothing.
type cache struct{ files *diskcache.Cache }

var userCache = sync.OnceValue(func() cache {
	files, err := diskcache.Open()
	warn(err)
	return cache{files}
})

var warned sync.Once

func warn(err error) {
	if err != nil {
		warned.Do(func() {
			slog.Warn("fusegraph: compiled kernels are not kept; set FUSEGRAPH_CACHE to a folder of your own, or to off", "cause", err)
		})
	}
}

// An entry is the log, a zero byte and the cubin.
func (c cache) read(key diskcache.Key) *Binary {
	if c.files == nil {
		return nil
	}
	data, ok := c.files.Get(key)
	log, cubin, _ := bytes.Cut(data, []byte{0})
	if !ok || len(cubin) == 0 {
		return nil
	}
	return &Binary{Cubin: bytes.Clone(cubin), Log: string(log)} // the copy aligns it, as the driver needs
}

func (c cache) write(key diskcache.Key, b *Binary) {
	if c.files != nil {
		warn(c.files.Put(key, slices.Concat([]byte(b.Log), []byte{0}, b.Cubin)))
	}
}
