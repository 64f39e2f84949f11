package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// separate makes plans of the loops that prepare for the main steps: as many as it can, so that
// a change of one input spares the others. What they leave for those steps becomes inputs, numbered from next.
func separate(loops, main []*plan.Step, next int) []*plan.Plan {
	if len(loops) == 0 {
		return nil
	}
	wanted := map[*plan.Buffer]bool{}
	for _, s := range main {
		reads, _ := s.Work.Buffers()
		for _, b := range reads {
			wanted[b] = true
		}
	}
	var plans []*plan.Plan
	for _, steps := range connected(loops) {
		own := map[*plan.Buffer]*plan.Buffer{} // a buffer belongs to one plan
		move := func(v *plan.View) {
			b := v.Buffer
			if b != nil && own[b] == nil {
				copied := *b
				if own[b] = &copied; b.Class == plan.Arena && wanted[b] {
					b.Class, b.Resident, b.Index = plan.Input, true, next
					copied.Class, copied.Resident, copied.Index = plan.Output, true, next
					next++
				}
			}
			v.Buffer = own[b]
		}
		for _, s := range steps {
			l := s.Work.(*plan.Loop)
			for i := range l.Instrs {
				move(&l.Instrs[i].View)
			}
			for i := range l.Stores {
				move(&l.Stores[i].View)
			}
		}
		plans = append(plans, &plan.Plan{Steps: steps})
	}
	return plans
}

// connected sorts steps into sets that share no buffer, and keeps their order.
func connected(steps []*plan.Step) [][]*plan.Step {
	parent := map[*plan.Buffer]*plan.Buffer{}
	root := func(b *plan.Buffer) *plan.Buffer {
		for parent[b] != nil {
			b = parent[b]
		}
		return b
	}
	first := make([]*plan.Buffer, len(steps))
	for i, s := range steps {
		buffers := slices.Concat(s.Work.Buffers())
		first[i] = root(buffers[0])
		for _, b := range buffers {
			if b = root(b); b != first[i] {
				parent[b] = first[i]
			}
		}
	}
	var sets [][]*plan.Step
	index := map[*plan.Buffer]int{}
	for i, s := range steps {
		b := root(first[i])
		if _, ok := index[b]; !ok {
			index[b], sets = len(sets), append(sets, nil)
		}
		sets[index[b]] = append(sets[index[b]], s)
	}
	return sets
}
