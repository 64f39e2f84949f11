package skinny

import (
	"fmt"
	"slices"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/layout"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// redirected is a loop that also stores to the tables of the overwrites which take its results.
type redirected struct {
	loop   *plan.Loop
	body   *codegen.Body
	writes []rowWrite
}

// rowWrite is an overwrite, as a store whose row is the index.
type rowWrite struct {
	*plan.Overwrite
	store int
}

// redirect starts from l, which has so many rows for each of A's.
func (r *redirected) redirect(l *plan.Loop, heads int, c *plan.Chain) (err error) {
	r.loop = l.Clone()
	r.loop.Stores = nil
	for _, s := range l.Stores {
		cols := l.Cols
		if s.Kind == plan.PerRow {
			cols = 1
		}
		for _, o := range c.Overwrites {
			if o.Selection == s.View.Buffer && o.Outer == 1 && o.Count*heads == l.Rows && o.Inner == heads*cols && isDense(s.View, l.Rows, cols) {
				r.writes = append(r.writes, rowWrite{o, len(r.loop.Stores)})
				r.loop.Stores = append(r.loop.Stores, plan.Store{Kind: s.Kind, Value: s.Value, View: plan.Dense(o.Table, o.Size*heads, cols)})
			}
		}
		if !slices.Contains(c.Private, s.View.Buffer) {
			r.loop.Stores = append(r.loop.Stores, s)
		}
	}
	r.body, err = codegen.New(r.loop)
	return err
}

func isDense(v plan.View, rows, cols int) bool {
	return v.Offset == 0 && slices.Equal(v.Flatten(rows, cols).Cols, layout.Dense(rows*cols))
}

func (r *redirected) runs(o *plan.Overwrite) bool {
	return slices.ContainsFunc(r.writes, func(w rowWrite) bool { return w.Overwrite == o })
}

// writeCode declares the overwrites' pointers, declares and loads a row's indices, and makes all stores from those, which are in `ahead`.
type writeCode struct{ pointers, indices, loads, stores string }

// code is given the statement that makes the loop's k-th store in a row.
func (r *redirected) code(store func(k int, row string) string) (c writeCode) {
	for k := range r.loop.Stores {
		i := slices.IndexFunc(r.writes, func(w rowWrite) bool { return w.store == k })
		if i < 0 {
			c.stores += fmt.Sprintf("    %s\n", store(k, "row"))
			continue
		}
		c.pointers += fmt.Sprintf("const i64* indices%d; i64* fault%[1]d; ", k)
		c.indices += fmt.Sprintf("i64 index%d; ", k)
		c.loads += fmt.Sprintf(", indices%d[row]", k)
		c.stores += fmt.Sprintf("    if (skinny::written_row<%d>(ahead.index%d, fault%[2]d)) %s\n", r.writes[i].Size, k, store(k, fmt.Sprint("ahead.index", k)))
	}
	return c
}

// fields adds the parameters of the body and of the pointers, and returns the expressions that build them.
func (r *redirected) fields(sig *codegen.Signature) []string {
	fields := []string{r.body.Bind(sig, 0)}
	for _, w := range r.writes {
		fields = append(fields, sig.Add(codegen.In("indices", w.Indices)), sig.Add(codegen.Param{Type: "i64*", Name: "fault", Arg: kernel.Fault{}}))
	}
	return fields
}
