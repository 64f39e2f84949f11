package gemm

import (
	"errors"
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// The images' gradient is a convolution of the result's gradient with the flipped filters. With a stride,
// a pixel meets only some of the taps. Those that meet the same are a phase, which is a GEMM of its own.

// maxPhases bounds the time to compile.
const maxPhases = 16

func (v *convolution) imageGrad() ([]*way, error) {
	const name = "conv_image_grad"
	stride, e := v.Stencil.Stride, &v.GEMM.Epilogue
	phases := stride[0] * stride[1]
	if phases > maxPhases {
		return nil, fmt.Errorf("a stride of %v has more than %d phases", stride, maxPhases)
	}
	dy, filters := v.resultGrad(), v.readable(v.filters())
	b := plan.Matrix{
		View:  filters.view(layout.Of(v.Filters, filters.strides[0]), layout.Dense(filters.channels)),
		Batch: layout.Of(filters.size[0]*filters.size[1], filters.channels),
	}
	whole, err := v.problem(plan.Matrix{View: dy.matrix()}, b, v.GEMM.N, v.GEMM.K)
	if err == nil {
		whole, err = whole.withEpilogue(e)
	}
	switch {
	case err != nil:
		return nil, err
	case phases > 1 && e.Has(plan.AbsMax) || phases > maxMembers && whole.epilogue.columnSums() > 0:
		return nil, errors.New("the epilogue reduces over phases that do not meet")
	}
	var parts []*problem
	for y := range min(stride[0], v.Height) {
		for x := range min(stride[1], v.Width) {
			p, err := whole.overWindows(v.phaseWindows(dy, [2]int{y, x}))
			if err != nil {
				return nil, err
			}
			p.setEpilogue(p.inPhase(phase{[3]int{v.Images, v.Height, v.Width}, [3]int{0, y, x}, [3]int{1, stride[0], stride[1]}}))
			parts = append(parts, p)
		}
	}
	if len(parts) == 1 {
		return parts[0].ways(name), nil
	}
	return phaseWays(name, parts), nil
}

// phaseWindows gives the windows of the phase that starts at a pixel.
func (v *convolution) phaseWindows(dy images, first [2]int) implicit {
	s, im := v.Stencil, implicit{windows: windows{images: dy, stride: [2]int{1, 1}}, backwards: v.Backwards}
	for i, size := range [2]int{v.Height, v.Width} {
		common, apart := layout.GCD(s.Stride[i], s.Dilation[i]), [2]int{s.Size[1], 1}[i]
		im.positions[i], im.dilation[i], im.filterTaps[i] = codegen.CeilDiv(size-first[i], s.Stride[i]), s.Dilation[i]/common, -apart*s.Stride[i]/common
		last := 0
		for tap := range s.Size[i] {
			if at := first[i] + s.Before[i] - tap*s.Dilation[i]; at%s.Stride[i] == 0 {
				im.taps[i], im.corner[i], last = im.taps[i]+1, at/s.Stride[i], tap
			}
		}
		im.firstFilterTap += last * apart
	}
	return im
}
