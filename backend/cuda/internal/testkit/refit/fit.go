package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
)

// prior is what moving a constant by a factor of e costs, in squared errors of log time.
// It holds those constants in place that the samples say little about.
const prior = 0.05

// point is one timed candidate, in logarithms.
type point struct {
	sample         int
	candidate      string
	time, estimate float64
}

type points []point

// under returns the points with the estimates of gpu. A candidate that is no longer offered keeps its last.
func (ps points) under(m model, gpu arch.Arch) points {
	ps = slices.Clone(ps)
	for i, s := range m.samples {
		if !slices.ContainsFunc(ps, func(p point) bool { return p.sample == i }) {
			continue
		}
		for _, c := range estimated(s, gpu) {
			if at := slices.IndexFunc(ps, func(p point) bool { return p.sample == i && p.candidate == c.String() }); at >= 0 {
				ps[at].estimate = math.Log(c.Cycles)
			}
		}
	}
	return ps
}

// squares sums the squared errors, for the clock rate that makes them least.
func (ps points) squares() float64 {
	var sum, squares float64
	for _, p := range ps {
		e := p.time - p.estimate
		sum, squares = sum+e, squares+e*e
	}
	return max(0, squares-sum*sum/float64(len(ps)))
}

// regret is the geometric mean over the samples of how much slower the model's choice is than the fastest.
func (ps points) regret() float64 {
	chosen, fastest := map[int]point{}, map[int]float64{}
	for _, p := range ps {
		c, seen := chosen[p.sample]
		if !seen || p.estimate < c.estimate {
			chosen[p.sample] = p
		}
		if !seen || p.time < fastest[p.sample] {
			fastest[p.sample] = p.time
		}
	}
	sum := 0.0
	for i, p := range chosen {
		sum += p.time - fastest[i]
	}
	return math.Expm1(sum / float64(len(chosen)))
}

func (ps points) String() string {
	return fmt.Sprintf("estimates are off by %.1f%%, and choices lose %.1f%%", 100*math.Expm1(math.Sqrt(ps.squares()/float64(len(ps)))), 100*ps.regret())
}

// timed pairs the measured times with gpu's estimates.
func timed(m model, gpu arch.Arch, seconds map[string]map[string]float64) (ps points) {
	for i, s := range m.samples {
		for _, c := range estimated(s, gpu) {
			if t := seconds[s.name][c.String()]; t > 0 {
				ps = append(ps, point{i, c.String(), math.Log(t), math.Log(c.Cycles)})
			}
		}
	}
	return ps
}

// fit changes gpu's constants by a compass search, since the models are full of maxima and steps.
func fit(m model, gpu *arch.Arch, ps points) points {
	_, constants := m.constants(gpu)
	moved := make([]float64, len(constants)) // the logarithm of each one's factor
	for _, step := range []float64{0.4, 0.2, 0.1, 0.05, 0.025} {
		for improved := true; improved; {
			improved = false
			for i, x := range constants {
				for _, by := range []float64{step, -step} {
					old := *x
					*x *= math.Exp(by)
					if next := ps.under(m, *gpu); next.squares()+prior*by*(2*moved[i]+by) < ps.squares()-prior*step*step/10 {
						ps, moved[i], improved = next, moved[i]+by, true
						break
					}
					*x = old
				}
			}
		}
	}
	return ps
}

// refit describes the fit, and lists the constants that it changes as fields of a Go literal.
func refit(m model, gpu arch.Arch, seconds map[string]map[string]float64) string {
	before := timed(m, gpu, seconds)
	if len(before) == 0 {
		return "no candidate with an estimate was timed"
	}
	fitted := gpu
	after := fit(m, &fitted, before)
	var text strings.Builder
	fmt.Fprintf(&text, "%d candidates\n  as it is, %v\n  refitted, %v", len(before), before, after)
	names, old := m.constants(&gpu)
	_, fresh := m.constants(&fitted)
	for i, name := range names {
		if *old[i] != *fresh[i] {
			fmt.Fprintf(&text, "\n\t%s: %.4g, // was %.4g", name, *fresh[i], *old[i])
		}
	}
	return text.String()
}
