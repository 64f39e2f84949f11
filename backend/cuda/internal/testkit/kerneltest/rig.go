package kerneltest

import (
	"bytes"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	poison     = 0xff // NaN in every floating-point type, and -1 in the integers
	guardBytes = 64 << 10
)

// Rig runs recipes on the first GPU, and fails its test on any error. It gives
// each buffer memory of its own, between poisoned guard zones, until the test ends.
type Rig struct {
	Card  *launch.Card
	GPU   arch.Arch    // clear Hopper in a copy to get portable recipes
	State philox.State // what kernel.State points to

	t                   testing.TB
	memory              map[*plan.Buffer]driver.Ptr
	state, fault, tally *plan.Buffer
}

// Open returns a rig, or skips the test if there is no GPU.
func Open(t testing.TB) *Rig {
	t.Helper()
	card, err := launch.Open(0)
	Need(t, "FUSEGRAPH_REQUIRE_GPU", err)
	r := &Rig{
		Card: card, GPU: card.Arch, State: philox.State{Seed: 0x9e3779b97f4a7c15, Run: 3},
		t: t, memory: map[*plan.Buffer]driver.Ptr{},
		state: &plan.Buffer{Name: "random state", DType: graph.I64, Len: 2},
		fault: &plan.Buffer{Name: "fault words", DType: graph.I64, Len: 2},
		tally: &plan.Buffer{Name: "tally", DType: graph.Bool, Len: kernel.AwaitedTallyBytes},
	}
	t.Cleanup(func() {
		for b := range r.memory {
			r.Free(b)
		}
	})
	return r
}

// OpenHopper is Open, and skips the test on a card without wgmma and TMA.
func OpenHopper(t testing.TB) *Rig {
	t.Helper()
	r := Open(t)
	if !r.GPU.WGMMA {
		t.Skipf("%s does not take the Hopper path", r.Card.Name)
	}
	return r
}

// Do calls f with the card's context current.
func (r *Rig) Do(f func() error) {
	r.t.Helper()
	if err := r.Card.Do(f); err != nil {
		r.t.Fatal(err)
	}
}

// Address is where a buffer lies. A new one is allocated, and poisoned.
func (r *Rig) Address(b *plan.Buffer) driver.Ptr {
	r.t.Helper()
	if _, ok := r.memory[b]; !ok {
		r.Do(func() error {
			p, err := r.Card.Alloc(b.Bytes() + 2*guardBytes)
			if err != nil {
				return err
			}
			r.memory[b] = p.Add(guardBytes)
			return r.Card.Stream.Fill(p, poison, b.Bytes()+2*guardBytes)
		})
	}
	return r.memory[b]
}

// Free releases a buffer's memory before the test ends.
func (r *Rig) Free(b *plan.Buffer) {
	r.t.Helper()
	p := r.Address(b).Add(-guardBytes)
	delete(r.memory, b)
	r.Do(func() error { return errors.Join(r.Card.Stream.Synchronize(), r.Card.Free(p)) })
}

// Poison fills buffers with NaN, so that what a run leaves unwritten shows.
func (r *Rig) Poison(buffers ...*plan.Buffer) {
	r.t.Helper()
	for _, b := range buffers {
		p := r.Address(b)
		r.Do(func() error { return r.Card.Stream.Fill(p, poison, b.Bytes()) })
	}
}

// Precompile compiles the recipes' kernels in parallel, ahead of Run and Time.
func (r *Rig) Precompile(recipes ...kernel.Recipe) { launch.Precompile(r.GPU, recipes...) }

// Run runs a recipe once, with poisoned scratch memory, waits, and checks every
// guard zone. Buffers keep their contents from one run to the next.
func (r *Rig) Run(recipe kernel.Recipe) {
	r.t.Helper()
	r.with(recipe, func(queue func(driver.Stream) error) error { return queue(r.Card.Stream) })
}

// Time returns the median time of a recipe, replayed as a CUDA graph with a cold
// L2 cache for about a tenth of a second.
func (r *Rig) Time(recipe kernel.Recipe) (median time.Duration) {
	r.t.Helper()
	r.with(recipe, func(queue func(driver.Stream) error) (err error) {
		median, err = r.Card.Median(100*time.Millisecond, queue)
		return err
	})
	return median
}

// with loads a recipe, gives it memory, and hands use a function that queues it.
func (r *Rig) with(recipe kernel.Recipe, use func(queue func(driver.Stream) error) error) {
	r.t.Helper()
	for _, l := range recipe.Launches {
		for _, arg := range l.Args {
			if m, ok := arg.(kernel.TensorMap); ok {
				arg = m.Base
			}
			if p, ok := arg.(kernel.Pointer); ok && p.Buffer != nil {
				r.Address(p.Buffer)
			}
		}
	}
	scratch := &plan.Buffer{Name: "scratch", DType: graph.Bool, Len: recipe.Scratch}
	words := r.State.For(0)
	r.Upload(r.state, mem.Bytes(words[:]))
	r.Upload(r.fault, make([]byte, r.fault.Bytes()))
	zeros := make([]byte, kernel.AwaitedTallyBytes)
	r.Upload(r.tally, zeros)
	at := launch.Addresses{
		Buffer: r.Address, Scratch: r.Address(scratch), State: r.Address(r.state), Fault: r.Address(r.fault), Tally: r.Address(r.tally),
	}
	r.Precompile(recipe)
	r.Do(func() error {
		loaded, err := r.Card.Load(recipe)
		if err != nil {
			return err
		}
		if err := use(func(s driver.Stream) error { return loaded.Queue(s, at) }); err != nil {
			return err
		}
		return r.Card.Stream.Synchronize()
	})
	if left := r.Read(r.tally).Bytes; !bytes.Equal(left, zeros) {
		r.t.Fatalf("the recipe left its tally at %x, not zero", bytes.Trim(left, "\x00"))
	}
	r.CheckGuards()
	r.Free(scratch)
}

// CheckGuards fails the test if anything was written just outside a buffer.
func (r *Rig) CheckGuards() {
	r.t.Helper()
	zone := make([]byte, guardBytes)
	for b, p := range r.memory {
		for _, offset := range []int{-guardBytes, b.Bytes()} {
			r.Do(func() error {
				if err := r.Card.Stream.Download(zone, p.Add(offset)); err != nil || bytes.Count(zone, []byte{poison}) == guardBytes {
					return err
				}
				for zone[0] == poison {
					zone, offset = zone[1:], offset+1
				}
				return fmt.Errorf("buffer b%d %q (%d of %v) was overrun at byte %d", b.ID, b.Name, b.Len, b.DType, offset)
			})
		}
	}
}

// Fault returns the index that the last run reported as out of range, if any.
func (r *Rig) Fault() (index int64, faulted bool) {
	r.t.Helper()
	words := mem.As[int64](r.Read(r.fault).Bytes)
	return words[1], words[0] != 0
}
