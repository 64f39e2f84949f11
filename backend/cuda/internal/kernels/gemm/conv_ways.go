package gemm

import (
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/base/lists"
)

// way is the launches of a convolution's GEMMs.
type way struct {
	variant string
	cycles  float64
	add     func(*codegen.Sequence)
}

// convTiles are for results with few channels, beside the usual ones.
var convTiles = []config{
	{schedule: cooperative, tileM: 256, width: 64},
	{schedule: pingPong, tileM: 256, width: 64},
	{schedule: pingPong, tileM: 128, width: 64},
}

var transposedConvTiles = []config{
	{schedule: oneConsumer, tileM: 256, width: 64, transposed: true},
	{schedule: oneConsumer, tileM: 128, width: 64, transposed: true},
}

// convShapes lists the tiles that p would not leave half empty, in the clusters that leave K whole.
func (p *problem) convShapes() []config {
	more := convTiles
	if inTF32(p.GEMM) {
		more = transposedConvTiles
	}
	var all []config
	for _, c := range slices.Concat(p.tiles(), more) {
		if c.tileM >= 2*codegen.RoundUp(p.M, boxRows) || c.width >= 2*codegen.RoundUp(p.N, boxRows) {
			continue
		}
		// An epilogue that sums is too long for a single warpgroup, unless that has only one tile.
		if c.schedule == oneConsumer && p.epilogue.columnSums() > 0 && codegen.CeilDiv(p.M, c.tileM)*codegen.CeilDiv(p.N, c.width) > p.gpu.SMs {
			continue
		}
		c.vectorBytes = p.epilogue.vectorBytes(c.width)
		c.roomy = c.accumulators()+p.epilogueRegisters(c) > c.consumerRegisters()
		for _, cluster := range clusters {
			if c.clusterM, c.clusterN, c.splitK = cluster.clusterM, cluster.clusterN, 1; cluster.splitK == 1 {
				all = append(all, c)
			}
		}
	}
	return all
}

// ways lists those of a pass that is one GEMM.
func (p *problem) ways(name string) []*way {
	if inBF16x6(p.GEMM) {
		e := emulated{p}
		return lists.Map(e.emulations(), func(how emulation) *way {
			return &way{how.String(), e.cycles(how), func(s *codegen.Sequence) { e.add(s, how, name+"_bf16x6") }}
		})
	}
	var ways []*way
	shapes := p.convShapes()
	if p.Batch == 1 {
		shapes = append(shapes, p.streamed(shapes)...)
	}
	for _, shape := range shapes {
		if shape.stream.parts > 1 && shape.stream.helpers > 0 && p.windowsRight() { // its helpers wait for memory, which slices do not
			continue
		}
		if members := shareCard([]*problem{p}, shape); members != nil {
			m := members[0]
			ways = append(ways, &way{m.config.String(), m.cycles(m.config), func(s *codegen.Sequence) { m.launch(s, name, m.config) }})
		}
	}
	return ways
}

// phaseWays runs phases side by side, so that all but one find the result's gradient in L2.
func phaseWays(name string, parts []*problem) (ways []*way) {
	if inBF16x6(parts[0].GEMM) { // whose kernel has no members
		return inSequence("bf16x6", lists.Map(parts, func(p *problem) *way { return fastest(p.ways(name)) }))
	}
	for _, shape := range parts[0].convShapes() {
		var launches []*way
		variant := ""
		for group := range slices.Chunk(parts, maxMembers) {
			var w *way
			if members := shareCard(group, shape); members != nil {
				w, variant = &way{add: func(s *codegen.Sequence) { addKernel(s, name, members...) }}, members[0].config.String()
				for _, m := range members {
					w.cycles = max(w.cycles, m.cycles(m.config))
				}
			}
			launches = append(launches, w)
		}
		ways = append(ways, inSequence(variant, launches)...)
	}
	return ways
}

func fastest(ways []*way) (best *way) {
	for _, w := range ways {
		if best == nil || w.cycles < best.cycles {
			best = w
		}
	}
	return best
}

// inSequence gives the one way that takes all the steps, or none if a step is nil.
func inSequence(variant string, steps []*way) []*way {
	if slices.Contains(steps, nil) {
		return nil
	}
	whole := &way{variant: variant, add: func(s *codegen.Sequence) {
		for _, w := range steps {
			w.add(s)
		}
	}}
	for _, w := range steps {
		whole.cycles += w.cycles
	}
	return []*way{whole}
}

// shareCard gives the parts of a pass SMs in proportion to their work. It returns nil if the shape does not suit one.
func shareCard(parts []*problem, shape config) []member {
	first, sms := parts[0], parts[0].gpu.SMs
	unit := shape.cluster() * first.sumUnit(shape)
	units, work := slices.Repeat([]int{1}, len(parts)), make([]float64, len(parts))
	if sms/unit < len(parts) || !first.holdsColumnSums(shape) {
		return nil
	}
	for i, p := range parts {
		c, ok := p.fit(shape)
		if !ok {
			return nil
		}
		work[i] = float64(p.workTiles(c)) * (float64(p.steps(c))*p.stepCycles(c) + p.epilogueCycles(c))
	}
	for range sms/unit - len(parts) {
		neediest := 0
		for i := range parts {
			if work[i]*float64(units[neediest]) > work[neediest]*float64(units[i]) {
				neediest = i
			}
		}
		units[neediest]++
	}
	var members []member
	firstBlock := 0
	for i, whole := range parts {
		p := whole.clone()
		p.conv, p.gpu.SMs, p.firstBlock = new(*p.conv), units[i]*unit, firstBlock
		p.jointScale = float64(len(parts))
		c, ok := p.fit(shape)
		if !ok {
			return nil
		}
		members, firstBlock = append(members, member{p, c}), firstBlock+p.blocks(c)
	}
	numberSumParts(members)
	return members
}
