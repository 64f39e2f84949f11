package codegen

import (
	"fmt"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// A struct whose Shape has a Height has these further members. The loop has neither PerRow stores nor column sums.
//
//	static constexpr int kHeight;
//	void store_patch(const Results (&)[kHeight], Index row, Index col) const;  // all but the staged store
//	Staged staged_column(const Results (&)[kHeight], Index i) const;
//	void store_staged(const Staged&, Index row, Index col) const;

// RunDown is Run for the rows of v.
func RunDown(v plan.View, limit int) int { return Run(v.Transpose(), limit) }

// columnStore defines how one column of store k is picked from a patch, and written.
func (w *writer) columnStore(k int, pick, store string) {
	v, height := w.loop.Stores[k].View, w.Height
	w.line("  FG_INLINE %s %s(const Results (&out)[kHeight], Index i) const {", pack(v, height), pick)
	w.line("    %s x;", pack(v, height))
	w.line("#pragma unroll")
	w.line("    for (int h = 0; h < kHeight; ++h) x.set_raw(h, out[h].s%d.raw(i));", k)
	w.line("    return x;")
	w.line("  }")
	w.line("  FG_INLINE void %s(const %s& x, Index row, Index col) const {", store, pack(v, height))
	w.line("    store_pack<kHeight, %d>(%s, x, [=](Index h) { return Index(%d) + %s + %s + h; });",
		RunDown(v, min(height, VectorBytes/v.Buffer.DType.Size())), w.pointer(v.Buffer), v.Offset, Offset(v.Rows, "row"), Offset(v.Cols, "col"))
	w.line("  }")
}

func (w *writer) patchStores() {
	const eachRow, eachColumn = "for (Index h = 0; h < kHeight; ++h) ", "for (Index i = 0; i < kWidth; ++i) "
	w.line("  static constexpr int kHeight = %d;", w.Height)
	var statements []string
	add := func(format string, args ...any) { statements = append(statements, fmt.Sprintf(format, args...)) }
	for k, s := range w.loop.Stores {
		v, down, along := s.View, s.View.Rows.Inner(), s.View.Cols.Inner()
		switch whole := down.Size%w.Height == 0; {
		case s.Kind != plan.Each:
		case &w.loop.Stores[k] == w.Staged:
			w.line("  using Staged = %s;", pack(v, w.Height))
			w.columnStore(k, "staged_column", "store_staged")
		case whole && down.Stride == 0: // such as a block's scale
			add("    if (row %% Index(%d) == 0) store_s%d(out[0].s%[2]d, row, col);", down.Size, k)
		case along.Stride == 0 && along.Size%w.Width == 0:
			add("#pragma unroll\n    %sif (col %% Index(%d) == 0) %s[Index(%d) + %s + %s] = out[h].s%d.raw(0);",
				eachRow, along.Size, w.pointer(v.Buffer), v.Offset, Offset(v.Rows, "(row + h)"), Offset(v.Cols, "col"), k)
		case whole && RunDown(v, w.Height) > 1:
			w.columnStore(k, fmt.Sprint("column_s", k), fmt.Sprint("store_column_s", k))
			add("#pragma unroll\n    %sif (%s) store_column_s%d(column_s%[3]d(out, i), row, col + i);", eachColumn, w.masked("true", "false"), k)
		default:
			add("#pragma unroll\n    %sstore_s%d(out[h].s%[2]d, row + h, col);", eachRow, k)
		}
	}
	w.line("  FG_INLINE void store_patch(const Results (&out)[kHeight], Index row, Index col) const {")
	for _, statement := range statements {
		w.line("%s", statement)
	}
	w.line("  }")
}
