package plan

import "fmt"

// CheckLabels copies I64 labels. The first that is Size or more, or negative if Strict, fails the run with an IndexError.
type CheckLabels struct {
	Size    int
	Strict  bool
	In, Out *Buffer
}

// CrossEntropy computes graph.CrossEntropy, graph.CrossEntropyGrad or both, in one visit of each row. Every
// view has one stride between its rows, and those of Logits and Gradient are contiguous.
type CrossEntropy struct {
	Rows, Cols int
	Smoothing  float64
	Logits     View
	Labels     View // a column of I64
	Losses     View // a column; it has no buffer if it is not wanted
	// Gradient is that of the logits, given the column Upstream, which is that of the losses.
	// It may lie over them. Neither has a buffer if it is not wanted.
	Upstream, Gradient View
}

// TopK computes graph.TopK. In has one stride between its rows, which are contiguous.
type TopK struct {
	Rows, Cols, K int
	In            View
	// These are row-major, from their offsets on. Values has no buffer if they are not wanted.
	Values, Columns View
}

// Buffers implements Work.
func (c *CheckLabels) Buffers() (reads, writes []*Buffer) { return []*Buffer{c.In}, []*Buffer{c.Out} }

// Buffers implements Work.
func (c *CrossEntropy) Buffers() (reads, writes []*Buffer) {
	return present(c.Logits.Buffer, c.Labels.Buffer, c.Upstream.Buffer), present(c.Losses.Buffer, c.Gradient.Buffer)
}

// Buffers implements Work.
func (t *TopK) Buffers() (reads, writes []*Buffer) {
	return []*Buffer{t.In.Buffer}, present(t.Values.Buffer, t.Columns.Buffer)
}

func (c *CheckLabels) String() string {
	return fmt.Sprintf("check labels b%d[%d] below %d to b%d", c.In.ID, c.In.Len, c.Size, c.Out.ID)
}

func (c *CrossEntropy) String() string {
	text := fmt.Sprintf("cross entropy %dx%d smoothing=%v logits=%v labels=%v", c.Rows, c.Cols, c.Smoothing, c.Logits, c.Labels)
	if c.Losses.Buffer != nil {
		text += fmt.Sprint(" losses=", c.Losses)
	}
	if c.Gradient.Buffer != nil {
		text += fmt.Sprint(" upstream=", c.Upstream, " gradient=", c.Gradient)
	}
	return text
}

func (t *TopK) String() string {
	text := fmt.Sprintf("top %d of %dx%d %v columns=%v", t.K, t.Rows, t.Cols, t.In, t.Columns)
	if t.Values.Buffer != nil {
		text += fmt.Sprint(" values=", t.Values)
	}
	return text
}
