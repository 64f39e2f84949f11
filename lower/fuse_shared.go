package lower

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	// A loop of at most maxSharedPoints takes little longer than its launch.
	maxSharedPoints = 1 << 19
	// minAlike is how many such loops must be alike before any is moved.
	minAlike = 3
	// maxProlonged is the most bytes of temporaries that moving a loop may keep alive for longer.
	maxProlonged = 256 << 10
	// maxAccesses is how many of a buffer's accesses are told apart, which keeps the time linear.
	maxAccesses = 128
)

// shareLaunches makes one step of small loops that are alike and independent, wherever they stand.
// It first moves loops up to an earlier one, and then those that are left down to a later one.
func shareLaunches(steps []*plan.Step, target plan.Target) []*plan.Step {
	if !target.Traits().Joins {
		return steps
	}
	for _, backward := range []bool{false, true} {
		if kinds := kindsOf(steps); len(kinds) > 0 {
			steps = (&bundler{kinds: kinds, backward: backward}).run(steps, target)
		}
	}
	return steps
}

// kindsOf gives the same text to small loops that differ only in their buffers, offsets and ordinals. It leaves out the rare ones.
func kindsOf(steps []*plan.Step) map[*plan.Step]string {
	small := slices.DeleteFunc(slices.Clone(steps), func(s *plan.Step) bool {
		l, isLoop := s.Work.(*plan.Loop)
		return !isLoop || l.Rows*l.Cols > maxSharedPoints || l.Has(plan.AbsMax)
	})
	outline := func(s *plan.Step) [4]int {
		l := s.Work.(*plan.Loop)
		return [...]int{l.Rows, l.Cols, len(l.Instrs), len(l.Stores)}
	}
	kinds := map[*plan.Step]string{}
	for _, similar := range lists.GroupBy(small, outline) {
		if len(similar) < minAlike {
			continue
		}
		for _, alike := range lists.GroupBy(similar, kindOf) {
			if len(alike) >= minAlike {
				kind := kindOf(alike[0])
				for _, s := range alike {
					kinds[s] = kind
				}
			}
		}
	}
	return kinds
}

func kindOf(s *plan.Step) string {
	l := s.Work.(*plan.Loop)
	var text strings.Builder
	fmt.Fprint(&text, l.Rows, l.Cols, l.Compute)
	for _, in := range l.Instrs {
		fmt.Fprint(&text, ";", in.Kind, in.Op, in.Args, in.Value, in.Threshold)
	}
	for _, store := range l.Stores {
		fmt.Fprint(&text, ";", store.Kind, store.Value)
	}
	for _, v := range l.Views() {
		if fmt.Fprint(&text, ";", v.Rows, ",", v.Cols); v.Buffer != nil {
			fmt.Fprint(&text, v.Buffer.DType)
		}
	}
	return text.String()
}

// bundler puts each step in a bundle: the first one of its kind that comes after all it must follow, or else a new one.
type bundler struct {
	kinds    map[*plan.Step]string
	backward bool // it takes the steps from last to first
	bundles  [][]*plan.Step
	open     map[string][]int // the bundles of each kind
	buffers  map[*plan.Buffer]*history
}

// history is the accesses to a buffer so far.
type history struct {
	// afterReads and afterWrites are the first bundle that comes after all such accesses which are not listed.
	afterReads, afterWrites int
	listed                  []access
	first                   int // the first bundle that touches it
}

type access struct {
	plan.View
	writes bool
	bundle int
}

func accessesOf(l *plan.Loop) []access {
	all := lists.Map(l.Views(), func(v *plan.View) access { return access{View: *v} })
	for i := range l.Stores {
		all[i].writes = true
	}
	return slices.DeleteFunc(all, func(a access) bool { return a.Buffer == nil })
}

func (b *bundler) run(steps []*plan.Step, target plan.Target) []*plan.Step {
	b.open, b.buffers = map[string][]int{}, map[*plan.Buffer]*history{}
	for _, s := range b.inOrder(steps) {
		b.add(s)
	}
	return b.inOrder(b.bundlesAsSteps(target))
}

func (b *bundler) inOrder(steps []*plan.Step) []*plan.Step {
	if b.backward {
		slices.Reverse(steps)
	}
	return steps
}

func (b *bundler) bundlesAsSteps(target plan.Target) (steps []*plan.Step) {
	for _, bundle := range b.bundles {
		if len(bundle) > 1 {
			work := &plan.Horizontal{Loops: lists.Map(bundle, func(s *plan.Step) *plan.Loop { return s.Work.(*plan.Loop) })}
			if target.CanFuse(work) == nil {
				bundle = []*plan.Step{combined(bundle, work)}
			}
		}
		steps = append(steps, bundle...)
	}
	return steps
}

func (b *bundler) historyOf(buffer *plan.Buffer) *history {
	if b.buffers[buffer] == nil {
		b.buffers[buffer] = &history{first: len(b.bundles)}
	}
	return b.buffers[buffer]
}

func (b *bundler) add(s *plan.Step) {
	kind, shares := b.kinds[s]
	if !shares {
		b.addAlone(s)
		return
	}
	accesses := accessesOf(s.Work.(*plan.Loop))
	i, _ := slices.BinarySearch(b.open[kind], b.earliest(accesses))
	if i == len(b.open[kind]) {
		b.open[kind], b.bundles = append(b.open[kind], len(b.bundles)), append(b.bundles, nil)
	}
	at := b.open[kind][i]
	b.bundles[at] = append(b.bundles[at], s)
	for _, a := range accesses {
		h := b.historyOf(a.Buffer)
		a.bundle, h.first = at, min(h.first, at)
		if h.listed = append(h.listed, a); len(h.listed) > maxAccesses {
			h.note(h.listed[0].writes, h.listed[0].bundle)
			h.listed = h.listed[1:]
		}
	}
}

func (b *bundler) addAlone(s *plan.Step) {
	switch s.Work.(type) {
	case *plan.Collective, *plan.Host: // nothing passes those
		clear(b.open)
	}
	reads, writes := s.Work.Buffers()
	for i, buffer := range slices.Concat(reads, writes) {
		b.historyOf(buffer).note(i >= len(reads), len(b.bundles))
	}
	b.bundles = append(b.bundles, []*plan.Step{s})
}

// note records an access that may be to any part of the buffer.
func (h *history) note(writes bool, bundle int) {
	if writes {
		h.afterWrites = max(h.afterWrites, bundle+1)
	} else {
		h.afterReads = max(h.afterReads, bundle+1)
	}
}

// earliest is the first bundle that a loop with these accesses may join.
func (b *bundler) earliest(accesses []access) (at int) {
	for _, a := range accesses {
		h := b.historyOf(a.Buffer)
		if at = max(at, h.afterWrites); a.writes {
			at = max(at, h.afterReads)
		}
		if a.Buffer.Class == plan.Arena && a.Buffer.Bytes() > maxProlonged {
			at = max(at, h.first)
		}
		for _, other := range h.listed {
			if other.bundle >= at && (a.writes || other.writes) && a.Overlaps(other.View) {
				at = other.bundle + 1
			}
		}
	}
	return at
}
