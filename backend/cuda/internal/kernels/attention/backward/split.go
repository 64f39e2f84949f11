package backward

import (
	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
)

const splitHeader = "sm90/attention_split_grad.cuh"

// splitCandidates offers the Hopper kernel for float32.
func splitCandidates(p problem, gpu arch.Arch) ([]kernel.Candidate, error) {
	if err := attention.CheckSplit(&p.Attention, gpu, p.q, p.k, p.v, p.dOut); err != nil {
		return nil, err
	}
	var all []kernel.Candidate
	for _, t := range attention.SplitTilings(&p.Attention, gpu, max(p.Queries, p.Keys), true) {
		all = append(all, kernel.Candidate{Variant: t.Name(), Recipe: codegen.Recipe(gpu, func(s *codegen.Sequence) { addSplit(s, p, t) })})
	}
	return all, nil
}

func addSplit(s *codegen.Sequence, p problem, t attention.SplitTiling) {
	const threadsAQuery = 4
	g := grid{queryTile: t.Rows()}
	tensors := p.sweepTensors(s, g)

	prepare := codegen.Kernel{
		Name: "attention_grad_delta", Header: splitHeader, Definitions: p.source(g),
		Blocks: p.Batch * p.Heads * codegen.CeilDiv(p.Queries, attention.SplitRows), Threads: threadsAQuery * attention.SplitRows,
	}
	prepare.Statements = codegen.Call("prepare_split<Grad>", tensors.bind(&prepare))
	s.Add(prepare)

	owningKeys := p.KVHeads * codegen.CeilDiv(p.Keys, t.Rows())
	if !t.Joint(&p.Attention) {
		owningKeys *= 2
	}
	k := t.Kernel(&p.Attention, s.GPU, p.Batch*(owningKeys+p.Heads*codegen.CeilDiv(p.Queries, t.Rows())))
	k.Name, k.Header, k.Definitions = "attention_grad_split", splitHeader, p.source(g)+k.Definitions
	k.Statements = codegen.Call("split_attention_grad<Grad, Tiling>", tensors.bind(&k))
	s.Add(k)
}
