package cuda

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/driver"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	stateBytes = 16 // kernel.State, for one step
	faultBytes = 16 // kernel.Fault, for one step
)

// layout places everything that an executable owns in one allocation: the arena,
// the constants, the copies of host parameters, and its own few words.
type layout struct {
	offsets map[*plan.Buffer]int // of every buffer but the resident parameters
	// uploads and downloads hold indices in Plan.Params. The copies lie in the order
	// Input, InOut, Output, so that each direction is one stretch of memory.
	uploads, downloads  []int
	state, faults       int
	tallies, tallyBytes int
	bytes               int

	arenaBytes, constantBytes, hostBytes int
}

func newLayout(p *plan.Plan) *layout {
	l := &layout{offsets: map[*plan.Buffer]int{}, arenaBytes: p.ArenaBytes}
	l.reserve(p.ArenaBytes)
	for _, b := range p.Buffers {
		if b.Home == plan.Arena {
			l.offsets[b] = b.Offset
		}
		if b.Home == plan.Constant {
			l.offsets[b] = l.reserve(b.Bytes())
			l.constantBytes += b.Bytes()
		}
	}
	for _, home := range []plan.Home{plan.Input, plan.InOut, plan.Output} {
		for i, b := range p.Params {
			if b.Home != home || b.Resident {
				continue
			}
			l.offsets[b] = l.reserve(b.Bytes())
			l.hostBytes += b.Bytes()
			if home != plan.Output {
				l.uploads = append(l.uploads, i)
			}
			if home != plan.Input {
				l.downloads = append(l.downloads, i)
			}
		}
	}
	return l
}

// reserve returns the offset of a new, aligned stretch.
func (l *layout) reserve(bytes int) int {
	offset := l.bytes
	l.bytes += (bytes + plan.Align - 1) / plan.Align * plan.Align
	return offset
}

func (l *layout) String() string {
	return fmt.Sprintf("%s of temporaries, %s of constants and %s of inputs and outputs",
		driver.Size(l.arenaBytes), driver.Size(l.constantBytes), driver.Size(l.hostBytes))
}
