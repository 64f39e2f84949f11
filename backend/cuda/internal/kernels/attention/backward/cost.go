package backward

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
)

// steps counts the query tiles that a key tile meets, as TileMap::hull does without sequences.
func (t tiling) steps(p problem, tile int) int {
	first, end := max(tile*keyTile-p.Hi, 0), min(min((tile+1)*keyTile, p.Keys)-p.Lo, p.Queries)
	if end <= first {
		return 0
	}
	return codegen.CeilDiv(end+t.shift, t.queryTile) - (first+t.shift)/t.queryTile
}

// cycles estimates the time of the busiest SM.
func (t tiling) cycles(p problem, gpu arch.Arch) float64 {
	c := gpu.Attention
	step := float64(2*keyTile*t.queryTile*(3*p.width()+2*p.valueWidth()))/gpu.FlopsPerCycle + c.GradPerStep
	fixed := c.GradPerJob
	if t.jobHeads < p.group() {
		fixed += c.GradPerReduction
	}
	var total, longest float64
	for tile := range p.keyTiles() {
		job := fixed + step*float64(t.jobHeads*t.steps(p, tile))
		total, longest = total+job, max(longest, job)
	}
	return c.GradDrainSteps*step + max(longest, total/float64(p.keyTiles())*float64(codegen.CeilDiv(t.jobs(p), gpu.SMs)))
}
