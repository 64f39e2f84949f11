package classifier

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	// maxHeld keys are in a thread's registers, so a block takes a span of at most maxSpan.
	maxHeld = 16
	maxSpan = blockThreads * maxHeld
	// Lists of up to maxRelisted keys are so much shorter than their spans that it pays to list their largest in turn.
	maxRelisted = maxSpan / 4
)

// level is one launch of list_largest.
type level struct {
	count, stride, width int // of a row
	spans, span, listed  int
	threads, held        int
}

func newLevel(count, stride, width, k int) level {
	l := level{count: count, stride: stride, width: width, spans: codegen.CeilDiv(count, maxSpan)}
	l.span = codegen.RoundUp(codegen.CeilDiv(count, l.spans), width)
	l.spans, l.listed = codegen.CeilDiv(count, l.span), min(k, l.span)
	packs := codegen.CeilPow2(l.span / width)
	l.threads = min(max(packs, arch.WarpSize), blockThreads)
	l.held = codegen.CeilDiv(packs, l.threads)
	return l
}

// TopK adds the launches that run t.
func TopK(s *codegen.Sequence, t *plan.TopK) {
	d := t.In.Buffer.DType
	key, keyBytes := "Key<"+realOf(d)+">", 2*max(d.Size(), graph.F32.Size())
	begin := func(name string, l level) codegen.Kernel {
		return codegen.Kernel{Name: name, Header: "common/top_k.cuh", Definitions: fmt.Sprintf(`struct X {
  using Real = %s;
  static constexpr u32 kCount = %d, kSpans = %d, kSpan = %d, kListed = %d, kK = %d;
  static constexpr u64 kStride = %d;
  static constexpr int kWidth = %d, kThreads = %d, kHeld = %d;
};
`, realOf(d), l.count, l.spans, l.span, l.listed, t.K, l.stride, l.width, l.threads, l.held)}
	}
	from := func(k *codegen.Kernel) string { return pointer(k, "matrix", t.In) }
	for l := newLevel(t.Cols, stride(t.In), packWidth(t.In), t.K); ; l = newLevel(l.spans*l.listed, l.spans*l.listed, 1, t.K) {
		k := begin(s.Name, l)
		k.Blocks, k.Threads = t.Rows*l.spans, l.threads
		if k.SharedBytes = (l.threads/arch.WarpSize + 2) * keyBytes; l.listed > 1 {
			k.SharedBytes += l.threads * l.held * l.width * keyBytes
		}
		if l.spans == 1 {
			k.Statements = codegen.Call("list_largest<X>", from(&k), results(&k, t))
			s.Add(k)
			return
		}
		lists := codegen.Param{Type: key + "*", Name: "lists", Arg: s.Reserve(k.Blocks * l.listed * keyBytes)}
		k.Name += "_of_spans"
		k.Statements = codegen.Call("list_largest<X>", from(&k), "Lists<X>"+codegen.Braces(k.Signature.Add(lists)))
		s.Add(k)
		from = func(k *codegen.Kernel) string { return k.Signature.Add(lists) }
		if t.K > maxRelisted {
			k = begin(s.Name, l)
			k.Blocks, k.Threads = codegen.CeilDiv(t.Rows*l.spans*l.listed, blockThreads), blockThreads
			k.Statements = codegen.Call(fmt.Sprintf("merge_lists<X, %d>", t.Rows), from(&k), results(&k, t))
			s.Add(k)
			return
		}
	}
}

// results returns the sink that stores t's results.
func results(k *codegen.Kernel, t *plan.TopK) string {
	value := "void"
	if t.Values.Buffer != nil {
		value = codegen.Type(t.Values.Buffer.DType)
	}
	return fmt.Sprintf("Results<%d, %d, %s, %s>", t.K, stride(t.In), codegen.Type(t.In.Buffer.DType), value) + codegen.Braces(
		pointer(k, "matrix", t.In), pointer(k, "values", t.Values), pointer(k, "columns", t.Columns))
}
