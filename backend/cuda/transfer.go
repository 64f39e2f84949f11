package cuda

import (
	"cmp"
	"errors"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/staging"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// transfers moves an executable's host parameters. Small ones travel together, before and after
// the run. A streamed one travels beside the kernels: it arrives just before the segment that
// first touches it, and leaves after the one that last writes it.
type transfers struct {
	device *device
	layout *allocation
	params []*plan.Buffer
	base   driver.Ptr

	// idle is reached when the queued work no longer uses the memory at base, and
	// handover passes work from one stream to another. Both are 0 unless layout.pipelined.
	idle, handover driver.Event
	sites          []staging.Site // for each parameter

	// These hold for the run under way.
	args    []target.Arg
	pinned  []bool
	staged  []int // the outputs that wait for the end of the run
	sending bool  // the card is writing to host memory
}

func (t *transfers) open(base driver.Ptr) (err error) {
	if t.base = base; !t.layout.pipelined {
		return nil
	}
	t.sites, t.pinned = make([]staging.Site, len(t.params)), make([]bool, len(t.params))
	for _, event := range []*driver.Event{&t.idle, &t.handover} {
		if *event, err = driver.NewEvent(false); err != nil {
			return err
		}
	}
	return t.markIdle()
}

func (t *transfers) markIdle() error {
	if t.idle == 0 {
		return nil
	}
	return t.device.card.Stream.Record(t.idle)
}

// begin sends the small inputs. If there are large ones too, all travel while the card
// still runs other plans, such as the solver's step that follows each training run.
func (t *transfers) begin(args []target.Arg) (err error) {
	card, pool := t.device.card, t.device.staging
	t.args, t.staged = args, append(t.staged[:0], t.layout.downloads...)
	if !t.layout.pipelined {
		return pool.Upload(t.base, t.pieces(t.layout.uploads)...)
	}
	for _, i := range t.layout.streamed {
		if t.pinned[i], err = pool.Pinned(&t.sites[i], args[i].Host); err != nil {
			return err
		}
	}
	if err := cmp.Or(t.idle.Synchronize(), pool.UploadBeside(t.base, t.pieces(t.layout.uploads)...)); err != nil {
		return err
	}
	return card.Stream.Await(card.Inbound, t.handover)
}

// receive sends streamed inputs, and holds the card's later work back until they have arrived.
func (t *transfers) receive(inputs []int) error {
	if len(inputs) == 0 {
		return nil
	}
	card := t.device.card
	var staged []int
	for _, i := range inputs {
		if !t.pinned[i] {
			staged = append(staged, i)
		} else if err := card.Inbound.Upload(t.base.Add(t.offset(i)), t.args[i].Host); err != nil {
			return err
		}
	}
	return cmp.Or(t.device.staging.UploadBeside(t.base, t.pieces(staged)...), card.Stream.Await(card.Inbound, t.handover))
}

// send has the card copy streamed outputs out once its work so far is done.
func (t *transfers) send(outputs []int) (err error) {
	card, waits := t.device.card, false
	for _, i := range outputs {
		if !t.pinned[i] {
			t.staged = append(t.staged, i)
			continue
		}
		if !waits {
			err = card.Outbound.Await(card.Stream, t.handover)
			waits, t.sending = true, true
		}
		if err = cmp.Or(err, card.Outbound.Download(t.args[i].Host, t.base.Add(t.offset(i)))); err != nil {
			return err
		}
	}
	return nil
}

// collect fetches the outputs that send has not.
func (t *transfers) collect() error { return t.device.staging.Download(t.base, t.pieces(t.staged)...) }

// end returns once the card is done with the caller's memory, even after a failure.
func (t *transfers) end() (err error) {
	if t.layout.pipelined {
		err = t.device.card.Inbound.Synchronize()
	}
	if t.sending {
		err = errors.Join(err, t.device.card.Outbound.Synchronize())
	}
	t.args, t.sending = nil, false
	return err
}

func (t *transfers) offset(param int) int { return t.layout.offsets[t.params[param]] }

// pieces pairs host parameters, given by index, with their copies on the device.
func (t *transfers) pieces(params []int) []staging.Piece {
	pieces := make([]staging.Piece, len(params))
	for k, i := range params {
		pieces[k] = staging.Piece{Offset: t.offset(i), Data: t.args[i].Host}
	}
	slices.SortFunc(pieces, func(a, b staging.Piece) int { return cmp.Compare(a.Offset, b.Offset) })
	return pieces
}

func (t *transfers) close() (err error) {
	for i := range t.sites {
		err = errors.Join(err, t.device.staging.Release(&t.sites[i]))
	}
	for _, event := range []driver.Event{t.idle, t.handover} {
		if event != 0 {
			err = errors.Join(err, event.Destroy())
		}
	}
	return err
}
