// Package indexed runs gathers, scatters and overwrites.
package indexed

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/loop"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const blockThreads = 256

// maxHits is the most terms that one row adds atomically in its own type. That errs by a few parts in a million at worst.
const maxHits = 256

// hotRows bounds the number of rows that get more.
func hotRows(x *plan.Indexed) int { return min(x.Count/(maxHits+1), x.Size) }

// Gather gives the launch that runs g.
func Gather(g *plan.Gather, gpu arch.Arch) (kernel.Recipe, error) {
	return copyRows(&g.Indexed, "gather", gpu)
}

// Overwrite gives the launch that runs o.
func Overwrite(o *plan.Overwrite, gpu arch.Arch) (kernel.Recipe, error) {
	return copyRows(&o.Indexed, "overwrite", gpu)
}

func copyRows(x *plan.Indexed, function string, gpu arch.Arch) (kernel.Recipe, error) {
	s, width := &codegen.Sequence{GPU: gpu}, packWidth(x)
	k := call(x, function, width, x.Outer*x.Count*x.Inner/width)
	k.Params = fmt.Sprintf("%s* table, %s* selection, const i64* indices, i64* fault", codegen.Type(x.Table.DType), codegen.Type(x.Selection.DType))
	k.Args = []kernel.Arg{kernel.At(x.Table, 0), kernel.At(x.Selection, 0), kernel.At(x.Indices, 0), kernel.Fault{}}
	k.Statements = function + "<X>(table, selection, indices, fault);"
	s.Add(k)
	return s.Recipe()
}

// Scatter gives the launches that run x.
func Scatter(x *plan.Scatter, gpu arch.Arch) (kernel.Recipe, error) {
	s := &codegen.Sequence{GPU: gpu}
	if x.Deterministic {
		scatterInOrder(s, &x.Indexed)
	} else {
		scatterAtomically(s, &x.Indexed)
	}
	return s.Recipe()
}

func scatterAtomically(s *codegen.Sequence, x *plan.Indexed) {
	sums, n := x.Table, x.Outer*x.Size*x.Inner
	if sumType(x) != x.Table.DType {
		sums = s.Scratch(sumType(x), n)
	}
	fill(s, "scatter_clear", sums, n, plan.Instr{Kind: plan.Const})
	slots, hot := hotRows(x), sums // with no slots, nothing reads hot
	if slots > 0 {
		hot = s.Scratch(graph.I64, 1+x.Size+slots*(1+x.Outer*x.Inner)) // the words of a HotRows
		fill(s, "scatter_clear_hot", hot, hot.Len, plan.Instr{Kind: plan.Const})
		k := call(x, "find_hot", 1, x.Count)
		k.Params, k.Statements = "HotRows<X>* hot, const i64* indices", "find_hot_rows<X>(hot, indices);"
		k.Args = []kernel.Arg{kernel.At(hot, 0), kernel.At(x.Indices, 0)}
		s.Add(k)
	}
	k := call(x, "scatter_add", 1, x.Outer*x.Count*x.Inner)
	k.Params = fmt.Sprintf("X::Real* sums, HotRows<X>* hot, const %s* selection, const i64* indices, i64* fault", codegen.Type(x.Selection.DType))
	k.Args = []kernel.Arg{kernel.At(sums, 0), kernel.At(hot, 0), kernel.At(x.Selection, 0), kernel.At(x.Indices, 0), kernel.Fault{}}
	k.Statements = "scatter_add<X>(sums, hot, selection, indices, fault);"
	s.Add(k)
	if slots > 0 {
		k = call(x, "add_hot", 1, slots*x.Outer*x.Inner)
		k.Params, k.Statements = "X::Real* sums, const HotRows<X>* hot", "add_hot_rows<X>(sums, hot);"
		k.Args = []kernel.Arg{kernel.At(sums, 0), kernel.At(hot, 0)}
		s.Add(k)
	}
	if sums != x.Table {
		fill(s, "scatter_round", x.Table, n, plan.Instr{Kind: plan.Load, View: plan.Dense(sums, 1, n)})
	}
}

func scatterInOrder(s *codegen.Sequence, x *plan.Indexed) {
	spans := s.Scratch(graph.I64, 2*x.Size)
	fill(s, "scatter_clear", spans, spans.Len, plan.Instr{Kind: plan.Const})

	k := call(x, "find_spans", 1, x.Count)
	k.Params, k.Statements = "Span* spans, const i64* indices, i64* fault", "find_spans<X>(spans, indices, fault);"
	k.Args = []kernel.Arg{kernel.At(spans, 0), kernel.At(x.Indices, 0), kernel.Fault{}}
	s.Add(k)

	width := packWidth(x)
	k = call(x, "scatter_in_order", width, x.Size*codegen.RoundUp(x.Outer*x.Inner/width, arch.WarpSize))
	k.Params = fmt.Sprintf("%s* table, const %s* selection, const i64* indices, const Span* spans", codegen.Type(x.Table.DType), codegen.Type(x.Selection.DType))
	k.Args = []kernel.Arg{kernel.At(x.Table, 0), kernel.At(x.Selection, 0), kernel.At(x.Indices, 0), kernel.At(spans, 0)}
	k.Statements = "scatter_in_order<X>(table, selection, indices, spans);"
	s.Add(k)
}

// fill sets the first n elements of b to a value.
func fill(s *codegen.Sequence, name string, b *plan.Buffer, n int, value plan.Instr) {
	l := &plan.Loop{Rows: 1, Cols: n, Compute: graph.F32, Instrs: []plan.Instr{value}, Stores: []plan.Store{{View: plan.Dense(b, 1, n)}}}
	loop.Append(s, l, name)
}

func sumType(x *plan.Indexed) graph.DType {
	if x.Table.DType == graph.F64 || x.Selection.DType == graph.F64 {
		return graph.F64
	}
	return graph.F32
}

func packWidth(x *plan.Indexed) int {
	return codegen.Pow2Factor(x.Inner, codegen.VectorBytes/max(x.Table.DType.Size(), x.Selection.DType.Size()))
}

// call starts a kernel of common/indexed.cuh that has at least the given number of threads.
func call(x *plan.Indexed, name string, width, threads int) codegen.Kernel {
	wide := codegen.Wide(plan.View{Offset: max(x.Outer*max(x.Size, x.Count)*x.Inner, threads)})
	definition := fmt.Sprintf(`struct X {
  using Index = %s;
  using Real = %s;
  static constexpr Index kOuter = %d, kSize = %d, kCount = %d, kInner = %d;
  static constexpr int kWidth = %d, kMaxHits = %d, kHotRows = %d;
};
`, codegen.IndexType(wide), codegen.Type(sumType(x)), x.Outer, x.Size, x.Count, x.Inner, width, maxHits, hotRows(x))
	return codegen.Kernel{
		Name: name + "_rows", Header: "common/indexed.cuh", Definitions: definition,
		Blocks: codegen.CeilDiv(threads, blockThreads), Threads: blockThreads,
	}
}
