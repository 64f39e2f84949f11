package cuda

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention/backward"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention/decode"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/gemm"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/gemm/portable"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/indexed"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/loop"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/blas"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// Target plans for a typical card of an architecture, such as "sm_90a" or
// "sm_80". It needs neither a GPU nor any CUDA library.
func Target(name string) (plan.Target, error) {
	a, err := arch.Named(name)
	if err != nil {
		return nil, err
	}
	return planner{a}, nil
}

// planner decides which kernel family runs each step.
type planner struct{ gpu arch.Arch }

// method is how a step runs: a call of cuBLASLt, or else a recipe, which is empty for a host step or a collective.
type method struct {
	call   *blas.Call
	recipe kernel.Recipe
	// ordinal is what the recipe's random ordinals are relative to.
	ordinal int
}

// choose picks the method for some work. Kernels take name where they have none of their own.
func (t planner) choose(work plan.Work, name string) (m method, err error) {
	work, m.ordinal = rebased(work)
	switch w := work.(type) {
	case *plan.Loop:
		m.recipe, err = loop.Recipe(w, name, t.gpu)
	case *plan.GEMM:
		if call, ok := blas.Describe(w); ok && !gemm.Preferred(w, t.gpu) {
			return method{call: &call}, nil
		}
		m.recipe, err = t.ownProduct(w, name)
	case *plan.Joined:
		m.recipe, err = gemm.JoinedRecipe(w, t.gpu)
	case *plan.Attention:
		if decode.Suits(w, t.gpu) {
			m.recipe, err = decode.Recipe(w, t.gpu)
		} else {
			m.recipe, err = attention.Recipe(w, t.gpu)
		}
	case *plan.AttentionGrad:
		m.recipe, err = backward.Recipe(w, t.gpu)
	case *plan.Gather:
		m.recipe, err = indexed.Gather(w, t.gpu)
	case *plan.Overwrite:
		m.recipe, err = indexed.Overwrite(w, t.gpu)
	case *plan.Scatter:
		m.recipe, err = indexed.Scatter(w, t.gpu)
	case *plan.Host, *plan.Collective:
	default:
		err = fmt.Errorf("no CUDA kernel runs a %T", work)
	}
	return m, err
}

func (t planner) ownProduct(p *plan.GEMM, name string) (kernel.Recipe, error) {
	if gemm.Supports(p, t.gpu) {
		return gemm.Recipe(p, t.gpu)
	}
	return portable.Recipe(p, name, t.gpu)
}

func (t planner) Needs(w plan.Work) (plan.Needs, error) {
	m, err := t.choose(w, "step")
	if _, collective := w.(*plan.Collective); collective || m.call != nil {
		return plan.Needs{Launches: 1}, nil
	}
	return plan.Needs{Launches: len(m.recipe.Launches), Scratch: m.recipe.Scratch}, err
}

func (t planner) EmulatesFP8() bool { return !t.gpu.WGMMA }

func (t planner) Joins(j *plan.Joined) bool { return gemm.Joins(j, t.gpu) }

// Fuses keeps a product whole unless cuBLASLt and a separate loop should be faster.
func (t planner) Fuses(p *plan.GEMM) bool {
	switch {
	case p.Swap() != 0: // only the Hopper kernel swaps columns
		return gemm.Preferred(p, t.gpu)
	case p.A.Buffer.DType.IsFP8(): // no epilogue is worth the fall to the portable kernel
		return gemm.Supports(p, t.gpu) || !gemm.Reads(p, t.gpu)
	case !blas.Reads(p): // the product is ours anyway, as a convolution is
		return true
	case gemm.Supports(p, t.gpu):
		return gemm.Preferred(p, t.gpu)
	}
	// The portable kernel multiplies more slowly than the library. It wins where
	// little arithmetic goes into each element, since a separate loop writes and reads
	// it once more, and where the whole product costs less than that loop's launch.
	const shallow, short, launchWorth = 64, 256, 1 << 23
	return p.K <= shallow || p.K <= short && p.Batch*p.M*p.N*p.K <= launchWorth
}
