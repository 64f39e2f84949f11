package checkpoint

import (
	"fmt"
	"io"
)

// meter shows progress on one line, which it rewrites.
type meter struct {
	out                io.Writer
	what               string
	done, total, shown int64
}

func (m *meter) Write(p []byte) (int, error) {
	m.add(int64(len(p)))
	return len(p), nil
}

func (m *meter) add(bytes int64) {
	if m.done += bytes; m.done-m.shown >= max(m.total/50, 1<<20) {
		m.show("")
	}
}

func (m *meter) show(end string) {
	m.shown = m.done
	_, _ = fmt.Fprintf(m.out, "\r%s: %.1f of %.1f MB%s", m.what, float64(m.done)/1e6, float64(max(m.total, m.done))/1e6, end)
}

func (m *meter) finish() {
	if m.done > 0 {
		m.show("\n")
	}
}
