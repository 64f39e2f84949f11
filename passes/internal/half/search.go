package half

import (
	"math"
	"slices"
)

// Scales and magnitudes are given as exponents of two.
const (
	firstScale = 10
	// The largest operand of a backward pass aims at aimedTop, and the scale stays
	// as it is until that overflows or falls by more than slack.
	aimedTop, slack = 12, 5
	// A tensor whose largest element is below weakest has too few digits left in its others.
	weakest = -10
	// probeStep is how much larger a scale must leave a value zero for that to be its true value.
	probeStep = 32
	firstDrop = 4
	maxScale  = 100
	maxTries  = 8
)

// Search finds a Program's scale, starting from the one that served last.
type Search struct {
	*Program
	scale, least float64 // least is the smallest top that needs no new scale
	zero         []bool  // by gauge: it was found to be truly zero
	levels       []float64
	strength     []float64 // by flow
}

// NewSearch returns the search for a Program that is Scaled.
func NewSearch(p *Program) *Search {
	s := &Search{Program: p, zero: make([]bool, len(p.gauges)), levels: make([]float64, len(p.gauges)), strength: make([]float64, len(p.flows))}
	s.Forget()
	return s
}

// Forget makes the next Fit independent of earlier ones.
func (s *Search) Forget() {
	s.scale, s.least = firstScale, aimedTop-slack
	clear(s.zero)
}

// State is what earlier runs have taught the search.
func (s *Search) State() []float64 {
	state := []float64{s.scale, s.least}
	for gauge, zero := range s.zero {
		if zero {
			state = append(state, float64(gauge))
		}
	}
	return state
}

// Resume goes on from a State. One that is not of this program is only a poor start.
func (s *Search) Resume(state []float64) {
	if s.Forget(); len(state) < 2 || !(math.Abs(state[0]) <= maxScale) || math.IsNaN(state[1]) {
		return
	}
	s.scale, s.least = state[0], state[1]
	for gauge := range s.zero {
		s.zero[gauge] = slices.Contains(state[2:], float64(gauge))
	}
}

// finite reports whether a reading is neither infinite nor NaN.
func finite(reading float32) bool { return reading <= math.MaxFloat32 }

// Fit runs the program with one scale after another, and reports whether the last run's gradients
// are sound. If not, they are not finite in any precision, or lie too far apart for one scale.
func (s *Search) Fit(run func(scale float32) (readings []float32, err error)) (bool, error) {
	scale, ceiling, drop := s.scale, float64(maxScale), float64(firstDrop)
	for range maxTries {
		readings, err := run(float32(math.Exp2(scale)))
		if err != nil {
			return false, err
		}
		if slices.ContainsFunc(s.results, func(i int) bool { return !finite(readings[i]) }) {
			scale, ceiling, drop = scale-drop, scale-firstDrop, 2*drop
			if scale < -maxScale {
				break
			}
			continue
		}
		if slices.ContainsFunc(s.bare, func(i int) bool { return readings[i] > 0 && math.Log2(float64(readings[i])) < weakest }) {
			break
		}
		probed := s.note(readings)
		if probed {
			if readings, err = run(float32(math.Exp2(min(scale+probeStep, maxScale)))); err != nil {
				return false, err
			}
			s.noteProbe(readings, min(probeStep, maxScale-scale))
		}
		top, sound := s.judge()
		next := min(scale+math.Floor(aimedTop-top), ceiling)
		switch {
		case next > scale && (!sound || top < s.least):
			scale = next
		case !probed:
			if scale != s.scale {
				s.scale, s.least = scale, min(top, aimedTop)-slack
			}
			return sound, nil
		}
	}
	return false, nil
}

// note takes the gauges' levels, with NaN for those that tell nothing, and reports whether any is newly zero.
func (s *Search) note(readings []float32) (doubt bool) {
	for i, g := range s.gauges {
		x := readings[g.reading]
		if s.levels[i] = math.Log2(float64(x)); !finite(x) || x == 0 && s.zero[i] {
			s.levels[i] = math.NaN()
		}
		s.zero[i] = s.zero[i] && x == 0
		doubt = doubt || x == 0 && !s.zero[i]
	}
	return doubt
}

// noteProbe settles the gauges that read zero, from a run with a larger scale.
func (s *Search) noteProbe(readings []float32, step float64) {
	for i, g := range s.gauges {
		switch x := readings[g.reading]; {
		case !math.IsInf(s.levels[i], -1):
		case x > 0 && finite(x):
			s.levels[i] = math.Log2(float64(x)) - step
		default:
			s.levels[i], s.zero[i] = math.NaN(), true
		}
	}
}

// judge returns the level of the largest operand, and whether every result has a path from a seed
// on which nothing underflows. Its weaker paths, such as a recurrence's early steps, add too little to matter.
func (s *Search) judge() (top float64, sound bool) {
	top, sound = math.Inf(-1), true
	matmuls := len(s.gauges) > 0 && s.gauges[0].operand
	for i, f := range s.flows {
		strength := math.Inf(-1)
		for _, j := range f.from {
			strength = max(strength, s.strength[j])
		}
		if f.from == nil {
			strength = math.Inf(1)
		}
		if f.gauge >= 0 && !math.IsNaN(s.levels[f.gauge]) {
			if strength = min(strength, s.levels[f.gauge]); s.gauges[f.gauge].operand == matmuls {
				top = max(top, s.levels[f.gauge])
			}
		}
		s.strength[i], sound = strength, sound && (!f.result || strength >= weakest)
	}
	if math.IsInf(top, -1) {
		top = aimedTop
	}
	return top, sound
}
