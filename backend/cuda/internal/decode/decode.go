// Package decode runs attention that has few queries, as in generating text. It
// shares the keys among blocks, since the queries alone would not fill the card.
package decode

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/attention"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/emit"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	warpSize, blockRows, warpKeys = 32, 16, 16

	// Beyond these the flash kernels' taller tiles pay.
	maxQueries, maxGroupRows = 16, 64
	// With several queries and fewer keys than this, there is nothing to split.
	manyKeys = 256
	// maxSplits bounds the second kernel's serial work.
	maxSplits = 128
	// raggedWaves is how many blocks follow each other on a multiprocessor when
	// sequences may differ in length, so that short ones make room for long ones.
	raggedWaves = 4
)

// Suits reports whether Recipe can run a, and should.
func Suits(a *plan.Attention, gpu kernel.GPU) bool {
	if attention.Check(a) != nil || a.Compute != graph.F32 || a.Dropout.Scale != 0 || (a.Sequences != nil && a.Sequences.Packed) {
		return false
	}
	few := a.Queries == 1 || (a.Queries <= maxQueries && groupRows(a) <= maxGroupRows && a.Keys >= manyKeys)
	return few && shapeOf(a, gpu).sharedBytes <= gpu.SharedBytes
}

func groupRows(a *plan.Attention) int { return a.Heads / a.KVHeads * a.Queries }

// shape says how the work is shared out.
type shape struct{ warps, stages, sharedBytes, splits, blocks int }

func shapeOf(a *plan.Attention, gpu kernel.GPU) shape {
	const padding = 8 // PaddedTile's, at most
	line := func(dim int) int { return (emit.CeilDiv(dim, 16)*16 + padding) * a.Q.Buffer.DType.Size() }
	seen := max(min(a.Keys, a.Hi-a.Lo+a.Queries), 1)
	s := shape{warps: min(emit.CeilPow2(emit.CeilDiv(seen, warpKeys)), 4), stages: 3}
	for {
		s.sharedBytes = blockRows*line(a.Dim) + s.stages*s.warps*warpKeys*(line(a.Dim)+line(a.ValueDim))
		if s.sharedBytes <= gpu.SharedBytes || s.stages == 2 {
			break
		}
		if s.warps > 1 {
			s.warps /= 2
		} else {
			s.stages--
		}
	}

	const mostResident, reserved = 4, 1 << 10 // the system keeps that much shared memory for each block
	slots := gpu.SMs * min(max((gpu.SharedBytes+reserved)/(s.sharedBytes+reserved), 1), mostResident)
	if a.Sequences != nil && a.Batch > 1 {
		slots *= raggedWaves
	}
	// A range is worth a block if it fills the ring, and a split is worth a launch if it saves several tiles.
	groups, tiles := a.Batch*a.KVHeads*emit.CeilDiv(groupRows(a), blockRows), emit.CeilDiv(seen, s.warps*warpKeys)
	s.splits = 1
	if tiles > 2*s.stages {
		s.splits = max(min(slots/groups, tiles/(s.stages-1), maxSplits), 1)
	}
	s.blocks = groups * s.splits
	return s
}

// Recipe gives the launches that run a, for which Suits holds.
func Recipe(a *plan.Attention, gpu kernel.GPU) (kernel.Recipe, error) {
	return recipe(a, gpu, shapeOf(a, gpu))
}

func recipe(a *plan.Attention, gpu kernel.GPU, sh shape) (kernel.Recipe, error) {
	s, rows := &emit.Sequence{GPU: gpu}, a.Batch*a.Heads*a.Queries
	partials := s.Scratch(graph.F32, 1)
	if sh.splits > 1 {
		partials = s.Scratch(graph.F32, rows*sh.splits*(a.ValueDim+2))
	}
	score, err := emit.New(scoreLoop(a, partials))
	if err != nil {
		return kernel.Recipe{}, fmt.Errorf("attention's scores: %w", err)
	}

	// A pointer to what the step lacks is never followed.
	or := func(b *plan.Buffer) kernel.Arg { return kernel.At(cmp.Or(b, partials), 0) }
	lengths := []kernel.Arg{or(nil), or(nil), or(nil)}
	if a.Sequences != nil {
		lengths = []kernel.Arg{or(a.Sequences.Queries), or(a.Sequences.Keys), kernel.Fault{}}
	}
	const resultParams, results = "P::Elem* out, f32* lse, const f32* sinks, decode::Partial<P>* partials", "decode::Results<P>{out, lse, sinks, partials}"
	o := attention.OperandsOf(a)
	resultArgs := []kernel.Arg{o.Out.Pointer(), or(a.LSE), or(a.Sinks), or(nil)}

	s.Add(emit.Kernel{
		Name: "decode_attention", Header: "decode.cuh", Definitions: problem(a, sh) + score.Struct("Scores", 1),
		Params: "const P::Elem* q, const P::Elem* k, const P::Elem* v, const i64* query_lengths, const i64* key_lengths, i64* fault, " +
			resultParams + ", " + score.Params(),
		Args:       slices.Concat([]kernel.Arg{o.Q.Pointer(), o.K.Pointer(), o.V.Pointer()}, lengths, resultArgs, score.Args()),
		Statements: "decode::attend(q, k, v, query_lengths, key_lengths, fault, Scores" + score.Init() + ", " + results + ");",
		Blocks:     sh.blocks, Threads: sh.warps * warpSize, Resident: 1, SharedBytes: sh.sharedBytes,
	})
	if sh.splits > 1 {
		s.Add(emit.Kernel{
			Name: "decode_combine", Header: "decode.cuh", Definitions: problem(a, sh), Params: resultParams, Args: resultArgs,
			Statements: "decode::combine(" + results + ");", Blocks: rows, Threads: emit.CeilDiv(a.ValueDim, warpSize) * warpSize,
		})
	}
	return s.Recipe()
}

// problem declares the P of decode.cuh.
func problem(a *plan.Attention, s shape) string {
	o := attention.OperandsOf(a)
	return fmt.Sprintf(`struct P {
  using Elem = %v;
  using Q = %s;
  using K = %s;
  using V = %s;
  using Out = %s;
  static constexpr int kHeads = %d, kKVHeads = %d, kQueries = %d, kKeys = %d, kDim = %d, kValueDim = %d, kLo = %d, kHi = %d;
  static constexpr bool kSequences = %t, kBottomRight = %t, kSinks = %t, kLSE = %t, kTF32 = %t;
  static constexpr int kWarps = %d, kStages = %d, kSplits = %d, kSharedBytes = %d;
};
`, a.Q.Buffer.DType, o.Q.Type(), o.K.Type(), o.V.Type(), o.Out.Type(),
		a.Heads, a.KVHeads, a.Queries, a.Keys, a.Dim, a.ValueDim, a.Lo, a.Hi,
		a.Sequences != nil, a.Sequences != nil && a.Sequences.BottomRight, a.Sinks != nil, a.LSE != nil, a.TF32,
		s.warps, s.stages, s.splits, s.sharedBytes)
}

// scoreLoop applies the scale, the score function and the bias to Q·Kᵀ. Its store
// only names the result and its type: the kernel never makes it.
func scoreLoop(a *plan.Attention, anyF32 *plan.Buffer) *plan.Loop {
	l := &plan.Loop{Rows: a.Batch * a.Heads * a.Queries, Cols: a.Keys, Compute: graph.F32}
	add := func(in plan.Instr) int {
		l.Instrs = append(l.Instrs, in)
		return len(l.Instrs) - 1
	}
	apply := func(op graph.Op, x int, y plan.Instr) int {
		return add(plan.Instr{Kind: plan.Apply, Op: op, Args: []int{x, add(y)}})
	}
	scale := plan.Instr{Kind: plan.Const, Value: a.Scale}
	if a.ScaleAt.Buffer != nil {
		scale = plan.Instr{Kind: plan.Load, View: plan.View{Buffer: a.ScaleAt.Buffer, Offset: a.ScaleAt.Offset}}
	}
	value := apply(graph.Mul, add(plan.Instr{Kind: plan.First}), scale)
	if a.Score != nil {
		moved := make([]int, len(a.Score.Instrs))
		for i, in := range a.Score.Instrs {
			in.Args = slices.Clone(in.Args)
			for k, arg := range in.Args {
				in.Args[k] = moved[arg]
			}
			if moved[i] = value; in.Kind != plan.First {
				moved[i] = add(in)
			}
		}
		value = moved[a.Score.Value]
	}
	if b := a.Bias; b.Buffer != nil {
		rows := plan.Dims{{Size: a.Batch, Stride: b.Stride[0]}, {Size: a.Heads, Stride: b.Stride[1]}, {Size: a.Queries, Stride: b.Stride[2]}}
		cols := plan.Dims{{Size: a.Keys, Stride: b.Stride[3]}}
		value = apply(graph.Add, value, plan.Instr{Kind: plan.Load, View: plan.View{Buffer: b.Buffer, Offset: b.Offset, Rows: rows.Merged(), Cols: cols.Merged()}})
	}
	l.Stores = []plan.Store{{Value: value, View: plan.View{Buffer: anyF32}}}
	return l
}
