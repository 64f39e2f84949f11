// Package staging moves data between ordinary host memory and a card, which reads and writes
// pinned memory several times as fast: through pinned buffers, or by pinning the memory itself.
package staging

import (
	"cmp"
	"errors"
	"runtime"
	"sync"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// One thread copies a fraction of what the bus carries, so a large transfer is
// cut into chunks for several. Two slots for each let it fill one while the card
// drains the other.
const (
	chunkBytes = 2 << 20
	maxThreads = 8
	slotCount  = 2 * maxThreads
)

// Piece is host memory that mirrors device memory at an offset from a base address.
type Piece struct {
	Offset int
	Data   []byte
}

// Pool is a card's pinned buffers. Its transfers are ordered on the card's
// stream, and must be called from within the card's Do.
type Pool struct {
	card  *launch.Card
	slots chan *slot
}

type slot struct {
	pinned []byte       // nil until first used
	done   driver.Event // the card's last copy to or from pinned
}

// NewPool returns a pool, which pins memory only as transfers need it.
func NewPool(card *launch.Card) *Pool {
	p := &Pool{card, make(chan *slot, slotCount)}
	for range slotCount {
		p.slots <- new(slot)
	}
	return p
}

// Upload queues a copy of pieces, which ascend and do not overlap, and has read
// them when it returns. Neighbours travel in one copy, so the padding that aligns
// them on the device receives arbitrary bytes.
func (p *Pool) Upload(base driver.Ptr, pieces ...Piece) error {
	return p.upload(p.card.Stream, base, pieces)
}

// UploadBeside is Upload on the card's Inbound stream. The work queued so far must not touch that memory.
func (p *Pool) UploadBeside(base driver.Ptr, pieces ...Piece) error {
	return p.upload(p.card.Inbound, base, pieces)
}

func (p *Pool) upload(stream driver.Stream, base driver.Ptr, pieces []Piece) error {
	return p.eachChunk(pieces, func(s *slot, chunk Piece) error {
		overlaps(chunk, pieces, func(staged, host []byte) { copy(staged, host) })
		return errors.Join(stream.Upload(base.Add(chunk.Offset), chunk.Data), stream.Record(s.done))
	})
}

// Download waits for the work queued so far, and fills pieces, which ascend and do not overlap.
func (p *Pool) Download(base driver.Ptr, pieces ...Piece) error {
	return p.download(p.card.Stream, base, pieces)
}

// DownloadBeside is Download that does not wait for the card's work, which must be done with that memory.
func (p *Pool) DownloadBeside(base driver.Ptr, pieces ...Piece) error {
	return p.download(p.card.Inbound, base, pieces) // Outbound may hold copies that wait for later work
}

func (p *Pool) download(stream driver.Stream, base driver.Ptr, pieces []Piece) error {
	return p.eachChunk(pieces, func(s *slot, chunk Piece) error {
		if err := errors.Join(stream.Download(chunk.Data, base.Add(chunk.Offset)), stream.Record(s.done), s.done.Synchronize()); err != nil {
			return err
		}
		overlaps(chunk, pieces, func(staged, host []byte) { copy(host, staged) })
		return nil
	})
}

// overlaps calls f with each stretch that chunk and a piece both mirror.
func overlaps(chunk Piece, pieces []Piece, f func(staged, host []byte)) {
	for _, piece := range pieces {
		from, to := max(chunk.Offset, piece.Offset), min(chunk.end(), piece.end())
		if from < to {
			f(chunk.Data[from-chunk.Offset:to-chunk.Offset], piece.Data[from-piece.Offset:to-piece.Offset])
		}
	}
}

func (p Piece) end() int { return p.Offset + len(p.Data) }

// span is a stretch of device memory, from a base address.
type span struct{ from, to int }

// chunks covers pieces with spans of at most chunkBytes, which hold nothing else but padding.
func chunks(pieces []Piece) (all []span) {
	for _, piece := range pieces {
		for at := piece.Offset; at < piece.end(); at = all[len(all)-1].to {
			if n := len(all); n == 0 || at-all[n-1].to >= plan.Align || at-all[n-1].from >= chunkBytes {
				all = append(all, span{from: at})
			}
			last := &all[len(all)-1]
			last.to = min(piece.end(), last.from+chunkBytes)
		}
	}
	return all
}

// eachChunk calls move with an idle slot for each of the chunks that cover pieces.
func (p *Pool) eachChunk(pieces []Piece, move func(*slot, Piece) error) error {
	if len(pieces) == 0 {
		return nil
	}
	all, bytes := chunks(pieces), 0
	for _, c := range all {
		bytes += c.to - c.from
	}
	threads := max(min((bytes+chunkBytes-1)/chunkBytes, maxThreads, runtime.GOMAXPROCS(0)), 1)
	share := func(thread int) (err error) {
		for i := thread; i < len(all) && err == nil; i += threads {
			s := <-p.slots
			if err = p.prepare(s); err == nil {
				err = move(s, Piece{all[i].from, s.pinned[:all[i].to-all[i].from]})
			}
			p.slots <- s
		}
		return err
	}
	if threads == 1 {
		return share(0)
	}
	errs := make([]error, threads)
	var wg sync.WaitGroup
	for thread := range threads {
		wg.Go(func() { errs[thread] = p.card.Do(func() error { return share(thread) }) })
	}
	wg.Wait()
	return cmp.Or(errs...)
}

// prepare makes a slot ready for use.
func (p *Pool) prepare(s *slot) (err error) {
	if s.done == 0 {
		if s.done, err = driver.NewEvent(false); err != nil {
			return err
		}
	}
	if s.pinned == nil {
		s.pinned, err = p.card.AllocPinned(chunkBytes)
		return err
	}
	return s.done.Synchronize()
}
