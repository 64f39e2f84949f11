package attention

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Kernels add positions to the band's bounds in 32 bits.
const maxExtent = 1 << 28

// Check reports why no kernel can run a, or its gradient.
func Check(a *plan.Attention) error {
	elem := a.Q.Buffer.DType
	switch {
	case min(a.Batch, a.Heads, a.KVHeads, a.Queries, a.Keys, a.Dim, a.ValueDim) < 1:
		return fmt.Errorf("every size must be positive in %v", a)
	case max(a.Dim, a.ValueDim) > graph.MaxHeadSize:
		return fmt.Errorf("head sizes are %d and %d, and the kernels hold at most %d; use more and smaller heads", a.Dim, a.ValueDim, graph.MaxHeadSize)
	case max(a.Batch, a.Heads, a.Queries, a.Keys, -a.Lo/2, a.Lo/2, -a.Hi/2, a.Hi/2) > maxExtent:
		return fmt.Errorf("an axis or bound exceeds %d in %v; split the input", maxExtent, a)
	case a.Heads%a.KVHeads != 0:
		return fmt.Errorf("%d heads cannot share %d KV heads evenly", a.Heads, a.KVHeads)
	case a.K.Buffer.DType.IsFP8():
		if err := checkFP8(a); err != nil {
			return err
		}
	case a.FP8 != plan.FP8{}:
		return fmt.Errorf("descales and promotion need K and V in e4m3, not %v", a.K.Buffer.DType)
	case !elem.IsFloat() || elem.Size() == 1 || a.K.Buffer.DType != elem || a.V.Buffer.DType != elem || a.Out.Buffer.DType != elem:
		return fmt.Errorf("want one floating-point type for Q, K, V and the output, got %v, %v, %v and %v",
			elem, a.K.Buffer.DType, a.V.Buffer.DType, a.Out.Buffer.DType)
	}
	compute := graph.F32
	if elem == graph.F64 {
		compute = graph.F64
	}
	if a.Compute != compute {
		return fmt.Errorf("%v operands are computed in %v, not %v", elem, compute, a.Compute)
	}
	for _, b := range []*plan.Buffer{a.ScaleAt.Buffer, a.Bias.Buffer, a.Sinks, a.LSE} {
		if b != nil && b.DType != compute {
			return fmt.Errorf("want the scale, bias, sinks and LSE in %v, but b%d is %v", compute, b.ID, b.DType)
		}
	}
	return errors.Join(checkSequences(a), checkScore(a))
}

func checkSequences(a *plan.Attention) error {
	s := a.Sequences
	if s == nil {
		return nil
	}
	bounds, batch := s.Count, s.Count
	if s.Packed {
		bounds, batch = s.Count+1, 1
	}
	if s.Count < 1 || s.Count > maxExtent || a.Batch != batch {
		return fmt.Errorf("%d sequences do not suit a batch of %d", s.Count, a.Batch)
	}
	for _, b := range []*plan.Buffer{s.Queries, s.Keys} {
		if b.DType != graph.I64 || b.Len < bounds {
			return fmt.Errorf("want %d lengths or offsets in i64, but b%d has %d in %v", bounds, b.ID, b.Len, b.DType)
		}
	}
	return nil
}

// CheckWGMMA reports why no wgmma kernel can run a with the given operands, or its gradient.
func CheckWGMMA(a *plan.Attention, gpu arch.Arch, operands ...Operand) error {
	switch {
	case !gpu.WGMMA:
		return fmt.Errorf("%s has no wgmma", gpu.Name)
	case a.Q.Buffer.DType == graph.F64:
		return errors.New("wgmma does not take f64")
	case a.Score != nil && len(a.Score.Draws()) > 0:
		return errors.New("the score function draws random numbers, and that call cannot stand among wgmma instructions")
	case slices.ContainsFunc(operands, func(o Operand) bool { return !o.mappable() }):
		return errors.New("TMA needs every tensor's rows on 16-byte boundaries, and no axis broadcast or reversed")
	}
	return nil
}

// checkHopper reports why the Hopper forward kernel cannot run a.
func checkHopper(a *plan.Attention, gpu arch.Arch) error {
	if err := Check(a); err != nil {
		return err
	}
	o, stored := OperandsOf(a), a.K.Buffer.DType
	if err := CheckWGMMA(a, gpu, o.Q, o.K, o.V, o.Out); err != nil {
		return err
	}
	switch {
	case stored.IsFP8() && !inFP8(a):
		return fmt.Errorf("the keys and values are in FP8, but the queries in %v", a.Q.Buffer.DType)
	case (o.DescaleK.stride(2) != 0 || o.DescaleV.stride(2) != 0) && !alignsRows(a):
		return errors.New("the keys or the values of a head do not share a descale, and cannot be shifted to one")
	case stored == graph.F32 && !a.TF32:
		return errors.New("float32 operands may not be rounded to TF32")
	case stored == graph.F32 && a.LSE != nil:
		return errors.New("the backward kernel rounds to TF32 in another way, so large scores would not match this kernel's LSE")
	case a.Batch*a.Heads*codegen.CeilDiv(a.Queries, consumerRows) > math.MaxInt32:
		return errors.New("its tiles of queries cannot be numbered in 32 bits")
	}
	return nil
}
