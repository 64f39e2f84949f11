package backward

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
)

// splitCandidates offers the Hopper kernel for float32.
func splitCandidates(p problem, gpu arch.Arch) ([]kernel.Candidate, error) {
	if err := attention.CheckSplit(&p.Attention, gpu); err != nil {
		return nil, err
	}
	var all []kernel.Candidate
	for _, t := range attention.SplitTilings(&p.Attention, gpu, max(p.Queries, p.Keys), true) {
		all = append(all, kernel.Candidate{Variant: t.Name(), Recipe: codegen.Recipe(gpu, func(s *codegen.Sequence) { addSplit(s, p, t) })})
	}
	return all, nil
}

func addSplit(s *codegen.Sequence, p problem, t attention.SplitTiling) {
	const statsAQuery = 4
	g := grid{queryTile: t.Rows()}
	tensors := p.sweepTensors(s, g, statsAQuery)
	launch := func(name, function string, blocks int) {
		k := t.Kernel(&p.Attention, s.GPU, p.Batch*blocks)
		k.Name, k.Header, k.Definitions = name, "sm90/attention_split_grad.cuh", p.source(g)+k.Definitions
		k.Statements = codegen.Call(function+"<Grad, Tiling>", tensors.bind(&k))
		s.Add(k)
	}
	owningQueries, owningKeys := p.Heads*codegen.CeilDiv(p.Queries, t.Rows()), p.KVHeads*codegen.CeilDiv(p.Keys, t.Rows())
	if !t.Joint(&p.Attention) {
		owningKeys *= 2
	}
	launch("attention_grad_stats", "find_query_stats", owningQueries)
	launch("attention_grad_split", "split_attention_grad", owningKeys+owningQueries)
}
