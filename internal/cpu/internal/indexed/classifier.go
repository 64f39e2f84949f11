package indexed

import (
	"slices"
	"unsafe"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/simd"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/tile"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/plan"
)

type checkLabels struct {
	*plan.CheckLabels
	step    *plan.Step
	in, out *work.Binding
}

// CompileCheckLabels prepares a step whose work is c.
func CompileCheckLabels(env *work.Env, step *plan.Step, c *plan.CheckLabels) work.Step {
	return &checkLabels{c, step, env.Bind(c.In), env.Bind(c.Out)}
}

// Run implements work.Step.
func (c *checkLabels) Run(*work.Team) error {
	labels := unsafe.Slice((*int64)(c.in.At), c.In.Len)
	for row, label := range labels {
		if label >= int64(c.Size) || label < 0 && c.Strict {
			return &plan.IndexError{Step: c.step, Index: label, Size: c.Size, Row: row}
		}
	}
	copy(unsafe.Slice((*int64)(c.out.At), c.Out.Len), labels)
	return nil
}

// topK is a job with a task for each row.
type topK struct {
	*plan.TopK
	set             *simd.Set
	in              *tile.View
	values, columns *work.Binding
	piece, kept     work.Area
}

// candidate is an element of a row.
type candidate struct {
	value  float64
	column int
}

const (
	pieceLen = 1024 // elements of a row that are loaded at once
	minSpare = 32   // candidates that pile up between two sorts
)

// CompileTopK prepares a step whose work is t.
func CompileTopK(env *work.Env, t *plan.TopK) work.Step {
	p := &topK{TopK: t, set: env.ISA.F32, columns: env.Bind(t.Columns.Buffer)}
	if t.In.Buffer.DType == graph.F64 {
		p.set = env.ISA.F64
	}
	if t.Values.Buffer != nil {
		p.values = env.Bind(t.Values.Buffer)
	}
	p.in, p.piece = tile.NewView(env, p.set, t.In), env.Reserve(p.set.Pad(pieceLen)*p.set.Size)
	p.kept = env.Reserve(p.capacity() * int(unsafe.Sizeof(candidate{})))
	return p
}

func (t *topK) capacity() int { return t.K + max(t.K, minSpare) }

// Run implements work.Step.
func (t *topK) Run(team *work.Team) error {
	team.Do(t, t.Rows, work.Cycles(float64(t.Rows)*float64(2*t.Cols+50*t.capacity())))
	return nil
}

// Task implements work.Job.
func (t *topK) Task(w *work.Worker, row int) {
	best := ranking{k: t.K, kept: unsafe.Slice((*candidate)(w.Scratch(t.kept)), t.capacity())[:0]}
	for col := 0; col < t.Cols; col += pieceLen {
		n, piece := min(pieceLen, t.Cols-col), w.Scratch(t.piece)
		t.in.Load(t.set.Dense(piece, n), tile.Rect{Row: row, Col: col, Rows: 1, Cols: n})
		if t.set.DType == graph.F64 {
			offer(&best, unsafe.Slice((*float64)(piece), n), col)
		} else {
			offer(&best, unsafe.Slice((*float32)(piece), n), col)
		}
	}
	best.trim()
	for rank, c := range best.kept {
		unsafe.Slice((*int64)(t.columns.At), t.Columns.Buffer.Len)[t.Columns.At(row, rank)] = int64(c.column)
		if b := t.Values.Buffer; b != nil {
			graph.Tensor{Type: graph.Type{DType: b.DType}, Bytes: unsafe.Slice((*byte)(t.values.At), b.Bytes())}.Set(t.Values.At(row, rank), c.value)
		}
	}
}

// ranking keeps the elements that may be among the k first. It is offered them by ascending column.
type ranking struct {
	k       int
	kept    []candidate
	trimmed bool // kept[k-1] is then the one to beat
}

func offer[T float32 | float64](r *ranking, piece []T, first int) {
	for i, x := range piece {
		if r.trimmed && (float64(x) <= r.kept[r.k-1].value || graph.Descending(float64(x), r.kept[r.k-1].value) >= 0) {
			continue
		}
		if r.kept = append(r.kept, candidate{float64(x), first + i}); len(r.kept) == cap(r.kept) {
			r.trim()
		}
	}
}

func (r *ranking) trim() {
	slices.SortFunc(r.kept, func(a, b candidate) int {
		if order := graph.Descending(a.value, b.value); order != 0 {
			return order
		}
		return a.column - b.column
	})
	r.kept, r.trimmed = r.kept[:r.k], true
}
