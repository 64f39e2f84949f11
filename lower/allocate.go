package lower

import (
	"cmp"
	"slices"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// life is the steps, both included, between which a buffer holds something.
type life struct {
	*plan.Buffer
	first, last int
}

func (l life) end() int { return l.Offset + (l.Bytes()+plan.Align-1)/plan.Align*plan.Align }

// livesOf numbers the buffers that the steps use in the order of their first use, and lists them by that ID.
func livesOf(steps []*plan.Step) []life {
	var lives []life
	for i, s := range steps {
		reads, writes := s.Work.Buffers()
		for _, b := range slices.Concat(reads, writes, []*plan.Buffer{s.Scratch}) {
			if b == nil {
				continue
			}
			if b.ID >= len(lives) || lives[b.ID].Buffer != b {
				b.ID, lives = len(lives), append(lives, life{b, i, i})
			}
			lives[b.ID].last = i
		}
	}
	return lives
}

// allocate lists the buffers that p's steps use, and places the temporaries so that
// two share memory only if no step needs both.
func allocate(p *plan.Plan, borrows bool) {
	lives := livesOf(p.Steps)
	for _, l := range lives {
		p.Buffers = append(p.Buffers, l.Buffer)
		if l.Class != plan.Arena && l.Class != plan.Constant {
			p.Params = append(p.Params, l.Buffer)
		}
	}
	prolongCollectives(p, lives)
	if borrows {
		lives = borrow(lives, fullest(p.Steps))
	}
	lives = slices.DeleteFunc(lives, func(l life) bool { return l.Class != plan.Arena })
	if len(lives) <= maxPacked {
		pack(lives)
	} else {
		recycle(lives)
	}
	for _, l := range lives {
		p.ArenaBytes = max(p.ArenaBytes, l.end())
	}
}

// maxPacked bounds the buffers that pack, which takes quadratic time, is used for.
const maxPacked = 4096

// pack places the largest first, each at the lowest free offset. That comes close to the peak of live bytes.
func pack(lives []life) {
	slices.SortStableFunc(lives, func(a, b life) int { return cmp.Compare(b.Bytes(), a.Bytes()) })
	var placed []life // by offset
	for _, l := range lives {
		for _, other := range placed {
			if other.first <= l.last && l.first <= other.last && other.Offset < l.end() {
				l.Offset = max(l.Offset, other.end())
			}
		}
		at, _ := slices.BinarySearchFunc(placed, l.Offset, func(other life, offset int) int { return cmp.Compare(other.Offset, offset) })
		placed = slices.Insert(placed, at, l)
	}
}

// recycle takes lives in the order that they begin, and gives each the place of
// a dead buffer of its size if there is one. A very large graph repeats a few sizes.
func recycle(lives []life) {
	byEnd := slices.SortedStableFunc(slices.Values(lives), func(a, b life) int { return cmp.Compare(a.last, b.last) })
	free, top := map[int][]int{}, 0
	for _, l := range lives {
		for ; byEnd[0].last < l.first; byEnd = byEnd[1:] {
			free[byEnd[0].Bytes()] = append(free[byEnd[0].Bytes()], byEnd[0].Offset)
		}
		if offsets := free[l.Bytes()]; len(offsets) > 0 {
			l.Offset, free[l.Bytes()] = offsets[len(offsets)-1], offsets[:len(offsets)-1]
		} else {
			l.Offset = top
			top = l.end()
		}
	}
}

// overlappedSteps is the most steps that the arena lets run beside a collective:
// about one layer of a backward pass. More would keep every gradient alive twice.
const overlappedSteps = 16

// prolongCollectives keeps a collective's operand alive until its result is
// read, so that the steps in between need not wait for its memory.
func prolongCollectives(p *plan.Plan, lives []life) {
	for i, s := range p.Steps {
		c, ok := s.Work.(*plan.Collective)
		if !ok {
			continue
		}
		last := i
		for beside := 0; beside < overlappedSteps && last+1 < len(p.Steps); last++ {
			next := p.Steps[last+1].Work
			if reads, _ := next.Buffers(); slices.Contains(reads, c.Out) {
				break
			}
			if _, queued := next.(*plan.Collective); !queued {
				beside++
			}
		}
		for _, b := range []*plan.Buffer{c.In, c.Out} {
			lives[b.ID].last = max(lives[b.ID].last, last)
		}
	}
}
