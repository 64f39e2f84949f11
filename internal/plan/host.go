package plan

import "fmt"

// Host runs an op that the compiler does not know, on host copies of whole buffers.
type Host struct {
	Name    string // may hold any text of the user's
	In, Out []*Buffer
	// Do reads in and fills out, which match In and Out. It keeps neither.
	Do func(in, out [][]byte) error
}

// Buffers implements Work.
func (h *Host) Buffers() (reads, writes []*Buffer) { return h.In, h.Out }

func (h *Host) String() string { return fmt.Sprintf("host %q", h.Name) }
