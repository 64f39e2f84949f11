package gemm

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// images have contiguous channels. Pairs are y and then x.
type images struct {
	buffer   *plan.Buffer
	offset   int
	count    int
	size     [2]int
	channels int
	strides  [3]int // between images, rows and pixels
}

func denseImages(at plan.View, count int, size [2]int, channels int) images {
	return images{at.Buffer, at.Offset, count, size, channels, [3]int{size[0] * size[1] * channels, size[1] * channels, channels}}
}

func (im images) view(rows, cols layout.Layout) plan.View {
	return plan.View{Buffer: im.buffer, Offset: im.offset, Rows: rows, Cols: cols}
}

// matrix has a row for each pixel of dense images.
func (im images) matrix() plan.View {
	return im.view(layout.Of(im.count*im.size[0]*im.size[1], im.strides[2]), layout.Dense(im.channels))
}

// windows slide over images. What they cover outside those is zero.
type windows struct {
	images
	positions, stride [2]int
	corner            [2]int // of the first
	taps, dilation    [2]int
}

func (w windows) tapCount() int    { return w.taps[0] * w.taps[1] }
func (w windows) windowCount() int { return w.count * w.positions[0] * w.positions[1] }

// matrix is that of the images if w are those. Otherwise it has only the size of what w reads.
func (w windows) matrix() plan.View {
	pixels := min(w.windowCount()*w.tapCount(), w.count*w.strides[0]/w.channels)
	return w.view(layout.Of(pixels, w.strides[2]), layout.Dense(w.channels))
}

// areImages reports whether each window is the pixel with its number, in dense images.
func (w windows) areImages() bool {
	return w.tapCount() == 1 && w.corner == [2]int{} && w.stride == [2]int{1, 1} && w.positions == w.size && w.strides[1] == w.size[1]*w.strides[2]
}

// bounds is the box of the windows' corners, as TMA takes it.
func (w windows) bounds() *kernel.Im2Col {
	var box kernel.Im2Col
	for i := range 2 {
		box.Lower[1-i], box.Step[1-i] = w.corner[i], w.stride[i]
		box.Upper[1-i] = w.corner[i] + (w.positions[i]-1)*w.stride[i] + 1 - w.size[i]
	}
	return &box
}

// check says why TMA cannot read w.
func (w windows) check() error {
	box := w.bounds()
	for i := range 2 {
		switch reach := (w.taps[i] - 1) * w.dilation[i]; {
		case w.stride[i] > arch.Im2ColMaxStride:
			return fmt.Errorf("the stride is %d, and TMA takes at most %d", w.stride[i], arch.Im2ColMaxStride)
		case reach > arch.Im2ColMaxTap || min(box.Lower[i], box.Upper[i]) < -arch.Im2ColMaxCorner || max(box.Lower[i], box.Upper[i]) >= arch.Im2ColMaxCorner:
			return fmt.Errorf("the windows or their padding span more than the %d pixels that TMA takes", arch.Im2ColMaxCorner)
		}
	}
	return nil
}

// im2col turns the map of w's matrix into one whose boxes are so many windows.
func (w windows) im2col(m kernel.TensorMap, count int) kernel.TensorMap {
	size := w.buffer.DType.Size()
	m.Sizes, m.Strides = []int{w.channels, w.size[1], w.size[0], w.count}, []int{w.strides[2] * size, w.strides[1] * size, w.strides[0] * size}
	m.Box, m.Im2Col = []int{m.Box[0], count}, w.bounds()
	return m
}
