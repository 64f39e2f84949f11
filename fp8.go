package fusegraph

import (
	"cmp"
	"fmt"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
)

// Scaling is how [FP8] fits the operands of matmuls into its range.
type Scaling int

const (
	// CurrentScaling scales each row of an activation, and each gradient, by its own largest
	// finite magnitude. Nothing saturates, and a result does not depend on earlier runs.
	CurrentScaling Scaling = iota
	// DelayedScaling gives the results of CurrentScaling: a row's scale is found in the pass that
	// casts it, and one from earlier runs would saturate what has grown. Package nn keeps a history of maxima.
	DelayedScaling
	// MXFP8 scales each 32 terms of a sum by a power of two. The H100 has no
	// instruction for it, so there only matmuls that are bound by memory take it, short of [ForceFP8].
	MXFP8
)

func (s Scaling) String() string {
	if s < CurrentScaling || s > MXFP8 {
		return fmt.Sprintf("Scaling(%d)", int(s))
	}
	return [...]string{"CurrentScaling", "DelayedScaling", "MXFP8"}[s]
}

func (o Option) needsFP8() Option {
	apply := o.apply
	o.apply = func(c *config) error {
		c.needsFP8 = o.name
		return apply(c)
	}
	return o
}

// WithScaling picks how [FP8] scales its operands. The default is [CurrentScaling].
func WithScaling(s Scaling) Option {
	return Option{"WithScaling", everyCall, func(c *config) error {
		if s < CurrentScaling || s > MXFP8 {
			return fmt.Errorf("want CurrentScaling, DelayedScaling or MXFP8, got %v", s)
		}
		c.fp8.Blocks = s == MXFP8
		return nil
	}}.needsFP8()
}

// WithoutFP8 keeps some nodes in BF16 under [FP8], with their gradients. Each is a
// matmul, an attention, or an input such as a weight, which stands for all that multiply it.
func WithoutFP8(nodes ...*G.Node) Option {
	return nodeSetting("WithoutFP8", everyCall, nodes, func(c *config) { c.WithoutFP8 = append(c.WithoutFP8, nodes...) }).needsFP8()
}

// ForceFP8 makes [FP8] apply even where it is slower than BF16, so that its
// accuracy can be judged on a small model.
func ForceFP8() Option {
	return setting("ForceFP8", everyCall, func(c *config) { c.fp8.Force = true }).needsFP8()
}

// WithPromotion sets how many terms an FP8 tensor core sums, with its 14 significant bits,
// before that sum is added into float32. The interval is a multiple of 32, by default 128,
// and 0 turns promotion off. It applies to [FP8], and to graphs that quantize for themselves.
func WithPromotion(interval int) Option {
	return Option{"WithPromotion", everyCall, func(c *config) error {
		if c.Promote = cmp.Or(interval, engine.NoPromotion); interval < 0 || interval%plan.Block != 0 {
			return fmt.Errorf("want a multiple of %d, or 0 for no promotion, got %d", plan.Block, interval)
		}
		return nil
	}}
}
