package emit

import "github.com/fusegraph/fusegraph/internal/plan"

// PatchStruct is Struct for patches.cuh, which evaluates a pack in each of height
// rows at once. The first `down` reductions run down the columns, so `reduced` holds
// kWidth values of each. The loop has neither PerRow stores nor column sums.
//
//	static constexpr int kHeight;
//	void store_patch(const Results (&)[kHeight], Index row, Index col) const;
func (b *Body) PatchStruct(name string, width, height, down int) string {
	return (&writer{Body: b, width: width, height: height, down: down}).define(name)
}

// RunDown is Run for the rows of v.
func RunDown(v plan.View, limit int) int {
	v.Rows, v.Cols = v.Cols, v.Rows
	return Run(v, limit)
}

func lastDigit(d plan.Dims) plan.Dim {
	if len(d) == 0 {
		return plan.Dim{Size: 1}
	}
	return d[len(d)-1]
}

func (w *writer) patchStores() {
	w.line("  static constexpr int kHeight = %d;", w.height)
	w.line("  FG_INLINE void store_patch(const Results (&out)[kHeight], Index row, Index col) const {")
	for k, s := range w.loop.Stores {
		if s.Mode != plan.Each {
			continue
		}
		v, last, across := s.View, lastDigit(s.View.Rows), lastDigit(s.View.Cols)
		switch run := RunDown(v, min(w.height, VectorBytes/v.Buffer.DType.Size())); {
		case last.Stride == 0 && last.Size%w.height == 0: // such as a block's scale
			w.line("    if (row %% Index(%d) == 0) store_s%d(out[0].s%[2]d, row, col);", last.Size, k)
		case across.Stride == 0 && across.Size%w.width == 0:
			w.line("#pragma unroll")
			w.line("    for (Index h = 0; h < kHeight; ++h) {")
			w.line("      if (col %% Index(%d) == 0) %s[Index(%d) + %s + %s] = out[h].s%d.raw(0);",
				across.Size, w.pointer(v.Buffer), v.Offset, Offset(v.Rows, "(row + h)"), Offset(v.Cols, "col"), k)
			w.line("    }")
		case run > 1 && last.Size%w.height == 0:
			w.line("#pragma unroll")
			w.line("    for (Index i = 0; i < kWidth; ++i) {")
			w.line("      %s column;", pack(v, w.height))
			w.line("#pragma unroll")
			w.line("      for (int h = 0; h < kHeight; ++h) column.set_raw(h, out[h].s%d.raw(i));", k)
			w.line("      store_pack<kHeight, %d>(%s, column, [=](Index h) { return %s + h; });", run, w.pointer(v.Buffer), w.offset(v))
			w.line("    }")
		default:
			w.line("#pragma unroll")
			w.line("    for (int h = 0; h < kHeight; ++h) store_s%d(out[h].s%[1]d, row + h, col);", k)
		}
	}
	w.line("  }")
}
