package cuda

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	stateBytes = 16 // kernel.State, for one step
	faultBytes = 16 // kernel.Fault, for one step

	// overlappedBytes is the traffic from which copying takes longer than the waits that overlapping it adds.
	overlappedBytes = 1 << 20
	// streamedBytes is the size from which a host parameter is worth a copy of its own.
	streamedBytes = 256 << 10
)

// allocation places everything that an executable owns in one allocation: the arena,
// the constants, the copies of host parameters, and its own few words.
type allocation struct {
	offsets map[*plan.Buffer]int // of every buffer but the resident parameters, and the temporaries in those
	// pipelined is set if host parameters travel beside the card's work. The large ones are then
	// streamed, and uploads and downloads list the others. All three hold indices in Plan.Params.
	pipelined           bool
	streamed            map[*plan.Buffer]int
	uploads, downloads  []int
	state, faults       int
	tallies, tallyBytes int
	bytes               int

	arenaBytes, constantBytes, hostBytes int
}

func newAllocation(p *plan.Plan) *allocation {
	l := &allocation{offsets: map[*plan.Buffer]int{}, streamed: map[*plan.Buffer]int{}, arenaBytes: p.ArenaBytes}
	l.reserve(p.ArenaBytes)
	for _, b := range p.Buffers {
		if b.Class == plan.Arena && b.Within == nil {
			l.offsets[b] = b.Offset
		}
		if b.Class == plan.Constant {
			l.offsets[b] = l.reserve(b.Bytes())
			l.constantBytes += b.Bytes()
		}
	}
	l.placeHostParams(p.Params)
	return l
}

// placeHostParams puts those that travel together in the order Input, InOut, Output,
// so that each direction is one stretch of memory.
func (l *allocation) placeHostParams(params []*plan.Buffer) {
	for _, b := range params {
		if !b.Resident {
			l.hostBytes += b.Bytes()
		}
	}
	l.pipelined = l.hostBytes >= overlappedBytes
	for i, b := range params {
		if !b.Resident && l.pipelined && b.Bytes() >= streamedBytes {
			l.offsets[b], l.streamed[b] = l.reserve(b.Bytes()), i
		}
	}
	for _, class := range []plan.StorageClass{plan.Input, plan.InOut, plan.Output} {
		for i, b := range params {
			if _, streamed := l.streamed[b]; b.Class != class || b.Resident || streamed {
				continue
			}
			l.offsets[b] = l.reserve(b.Bytes())
			if class != plan.Output {
				l.uploads = append(l.uploads, i)
			}
			if class != plan.Input {
				l.downloads = append(l.downloads, i)
			}
		}
	}
}

// reserve returns the offset of a new, aligned stretch.
func (l *allocation) reserve(bytes int) int {
	offset := l.bytes
	l.bytes += (bytes + plan.Align - 1) / plan.Align * plan.Align
	return offset
}

func (l *allocation) String() string {
	return fmt.Sprintf("%s of temporaries, %s of constants and %s of inputs and outputs",
		driver.Size(l.arenaBytes), driver.Size(l.constantBytes), driver.Size(l.hostBytes))
}
