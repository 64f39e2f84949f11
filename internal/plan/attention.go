package plan

import (
	"fmt"

	"github.com/fusegraph/fusegraph/graph"
)

// Heads addresses a buffer by batch entry, head, position and column. The last
// stride is 1 for everything but a bias; an axis of size 1 has any stride.
type Heads struct {
	Buffer *Buffer
	Offset int
	Stride [4]int
}

// At is the index in the buffer of an element.
func (h Heads) At(batch, head, row, col int) int {
	return h.Offset + batch*h.Stride[0] + head*h.Stride[1] + row*h.Stride[2] + col*h.Stride[3]
}

func (h Heads) String() string { return fmt.Sprintf("%s%v", place(h.Buffer, h.Offset), h.Stride) }

// Attention computes Out = dropout(softmax(scale·Q·Kᵀ + Bias))·V over the keys
// that each query sees. A row that sees none, or whose bias is -Inf throughout,
// gives zeros and an LSE of -Inf.
type Attention struct {
	Batch, Heads, KVHeads int // head h reads KV head h / (Heads/KVHeads)
	Queries, Keys         int
	Dim, ValueDim         int // each at most 256

	// Query i sees key j if Lo <= j-i <= Hi. An open side has Lo = 1-Queries or
	// Hi = Keys-1, and neither bound is looser than that.
	Lo, Hi int

	Compute graph.DType // F32 or F64: the type of scores, Scale, Bias and LSE
	Q, K, V Heads       // one element type
	Scale   float64     // any sign, or zero; applies if ScaleAt.Buffer is nil
	ScaleAt View        // a scale that is only known at run time
	Bias    Heads       // [batch, head, query, key], strides often 0; absent if Buffer is nil
	Dropout Dropout

	Out Heads   // the type of Q
	LSE *Buffer // [batch, head, query]: the natural log of each row's sum of exponentials; nil if unused

	TF32 bool // F32 operands may be rounded to TF32
}

// Dropout zeroes attention weights. Element numbers run row-major over
// [batch, head, query, key]. It is off if Scale is 0.
type Dropout struct {
	Ordinal   int
	Threshold uint32
	Scale     float64 // multiplies what is kept
}

// AttentionGrad computes the gradients of Q, K and V, all in the type of Q.
// It reads the forward step's operands, Out and LSE.
type AttentionGrad struct {
	Attention
	DOut       Heads
	DQ, DK, DV Heads
	// Deterministic forbids atomics whose order changes the result.
	Deterministic bool
}

func present(all ...*Buffer) []*Buffer {
	var out []*Buffer
	for _, b := range all {
		if b != nil {
			out = append(out, b)
		}
	}
	return out
}

// Buffers implements Work.
func (a *Attention) Buffers() (reads, writes []*Buffer) {
	return present(a.Q.Buffer, a.K.Buffer, a.V.Buffer, a.ScaleAt.Buffer, a.Bias.Buffer), present(a.Out.Buffer, a.LSE)
}

// Buffers implements Work.
func (g *AttentionGrad) Buffers() (reads, writes []*Buffer) {
	operands, results := g.Attention.Buffers()
	return append(append(operands, results...), g.DOut.Buffer), []*Buffer{g.DQ.Buffer, g.DK.Buffer, g.DV.Buffer}
}

func (a *Attention) String() string {
	text := fmt.Sprintf("attention batch=%d heads=%d/%d queries=%d keys=%d dim=%d/%d band=[%d,%d] Q=%v K=%v V=%v",
		a.Batch, a.Heads, a.KVHeads, a.Queries, a.Keys, a.Dim, a.ValueDim, a.Lo, a.Hi, a.Q, a.K, a.V)
	if a.ScaleAt.Buffer != nil {
		text += " scale=" + place(a.ScaleAt.Buffer, a.ScaleAt.Offset)
	} else {
		text += fmt.Sprint(" scale=", a.Scale)
	}
	if a.Bias.Buffer != nil {
		text += fmt.Sprint(" bias=", a.Bias)
	}
	if a.Dropout.Scale != 0 {
		text += fmt.Sprintf(" dropout=#%d>=%d", a.Dropout.Ordinal, a.Dropout.Threshold)
	}
	text += fmt.Sprint(" out=", a.Out)
	if a.LSE != nil {
		text += " lse=" + place(a.LSE, 0)
	}
	return text
}

func (g *AttentionGrad) String() string {
	return fmt.Sprintf("gradient dOut=%v dQ=%v dK=%v dV=%v\n  of %v", g.DOut, g.DQ, g.DK, g.DV, &g.Attention)
}
