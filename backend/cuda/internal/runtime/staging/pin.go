package staging

import (
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"unsafe"
)

// Pinning takes about as long as three transfers, so it waits until memory has come back that often.
const firstPatience = 3

// region names a slice's memory.
type region struct {
	start *byte
	bytes int
}

func regionOf(data []byte) region { return region{unsafe.SliceData(data), len(data)} }

// pins counts the users, on any card, of each pinned region. Its keys keep the memory
// from the garbage collector, which could hand the pages back while a card still maps them.
var pins = struct {
	sync.Mutex
	users map[region]int
}{users: map[region]int{}}

// Site is a place where a caller hands over host memory on each run. Memory that keeps
// coming back is pinned where it lies, so that the card copies it with no help from the
// host. A Site remembers two regions, for callers that alternate between two buffers.
type Site struct {
	recent [2]visitor // the latest first
	// doublings counts the pinned regions that stopped coming. Each doubles the wait for the next.
	doublings int
}

type visitor struct {
	region
	visits int
	pinned bool
}

// Pinned notes that data has come to s, and reports whether the card can copy it directly.
// No copy of what came earlier may be under way.
func (p *Pool) Pinned(s *Site, data []byte) (bool, error) {
	latest, r := &s.recent[0], regionOf(data)
	if latest.region != r {
		s.recent[0], s.recent[1] = s.recent[1], s.recent[0]
	}
	if latest.region != r {
		if latest.pinned {
			s.doublings++
		}
		if err := p.dismiss(latest); err != nil {
			return false, err
		}
		latest.region = r
	}
	if latest.visits++; !latest.pinned && latest.visits == firstPatience<<s.doublings {
		latest.pinned = p.Pin(data)
	}
	return latest.pinned, nil
}

// Release unpins what s keeps pinned.
func (p *Pool) Release(s *Site) error {
	return errors.Join(p.dismiss(&s.recent[0]), p.dismiss(&s.recent[1]))
}

// Pin pins data until Unpin, and reports whether it could. It cannot for memory that is
// not Go's or overlaps other pinned memory, nor where the system has no more to lock.
func (p *Pool) Pin(data []byte) bool {
	r := regionOf(data)
	pins.Lock()
	defer pins.Unlock()
	if pins.users[r] == 0 {
		if !collected(r.start) {
			return false
		}
		if err := p.card.Pin(data); err != nil {
			slog.Debug("fusegraph: host memory cannot be pinned", "cause", err)
			return false
		}
	}
	pins.users[r]++
	return true
}

func (p *Pool) dismiss(v *visitor) error {
	r, pinned := v.region, v.pinned
	if *v = (visitor{}); !pinned {
		return nil
	}
	return p.Unpin(unsafe.Slice(r.start, r.bytes))
}

// Unpin undoes one Pin of data, which the card must be done with.
func (p *Pool) Unpin(data []byte) error {
	r := regionOf(data)
	pins.Lock()
	defer pins.Unlock()
	if pins.users[r] > 1 {
		pins.users[r]--
		return nil
	}
	if err := p.card.Unpin(r.start); err != nil {
		return err // and the memory stays alive
	}
	delete(pins.users, r)
	return nil
}

// collected reports whether Go manages the memory at p. The owner of any other could unmap
// it and map new pages at the same address, and the card would go on copying the old ones.
func collected(p *byte) (ok bool) {
	defer func() { ok = recover() == nil }()
	runtime.AddCleanup(p, func(struct{}) {}, struct{}{}).Stop() // which panics for any other
	return true
}
