package lower

import (
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// copyFirst moves to the start, and into shared launches, the loops that only fill a temporary or copy an input to it, if
// that lives through the fullest step in any case. In training those are the layers' weights with their heads widened.
func copyFirst(steps []*plan.Step, target plan.Target) []*plan.Step {
	if !target.Traits().Joins || !slices.ContainsFunc(steps, onlyCopies) {
		return steps
	}
	peak, lives := fullest(steps), livesOf(steps)
	var waves [][]*plan.Step // each writes a buffer at most once
	writers, taken := map[*plan.Buffer]int{}, map[*plan.Buffer]bool{}
	rest := slices.DeleteFunc(slices.Clone(steps), func(s *plan.Step) bool {
		if _, writes := s.Work.Buffers(); onlyCopies(s) && !taken[writes[0]] && lives[writes[0].ID].first < peak && lives[writes[0].ID].last > peak {
			wave := writers[writes[0]]
			if writers[writes[0]]++; wave == len(waves) {
				waves = append(waves, nil)
			}
			waves[wave] = append(waves[wave], s)
			return true
		}
		for _, b := range touched(s.Work) {
			taken[b] = true
		}
		return false
	})
	var first []*plan.Step
	for _, wave := range waves {
		work := &plan.Horizontal{Loops: lists.Map(wave, func(s *plan.Step) *plan.Loop { return s.Work.(*plan.Loop) })}
		if len(wave) >= minAlike && target.CanFuse(work) == nil {
			wave = []*plan.Step{combined(wave, work)}
		}
		first = append(first, wave...)
	}
	if len(first)+len(rest) == len(steps) {
		return steps
	}
	return append(first, rest...)
}

func onlyCopies(s *plan.Step) bool {
	l, isLoop := s.Work.(*plan.Loop)
	if !isLoop || len(l.Instrs) != 1 || len(l.Stores) != 1 || !l.Pointwise() || l.Stores[0].View.Buffer.Class != plan.Arena {
		return false
	}
	in := l.Instrs[0]
	return in.Kind == plan.Const || in.Kind == plan.Load && in.View.Buffer.Class == plan.Input && in.View.Buffer.Resident
}
