package solver

import (
	"errors"
	"maps"
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/frontend/method"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
)

// batch is the compiled update of the weights of one wave and group on one device.
type batch struct {
	loaded
	device          target.Device
	wave            int
	group           *group // nil for the solver's own settings
	weights         []*weight
	formula         formula
	forms           []form
	derived         [][]plan.Param // for each weight, the narrow or padded copies to refresh
	wide            [numVarying]float64
	single          [numVarying]float32
	inputs, outputs []target.Arg // of the step under way
}

// form is all that the code for one weight depends on, but for its derived copies.
type form struct {
	len    int
	scalar bool
	dtype  graph.DType
	grad   graph.DType // 0 if the host updates it
	clears bool
}

func (w *weight) form() form {
	f := form{len: ranks.ShardLen(w.device, w.part().Len()), scalar: w.typ.Rank() == 0, dtype: w.typ.DType, grad: w.grad.DType, clears: w.clears}
	if w.mapping.value != nil {
		f.grad = f.dtype
	}
	return f
}

// derived lists the copies on w's device other than the master.
func (w *weight) derived() []resident.Copy { return w.copies[min(1, len(w.copies)):] }

func paramOf(c resident.Copy) plan.Param {
	return plan.Param{Resident: true, DType: c.DType, Padding: c.Padding}
}

// suits reports whether the code was compiled for weights like the present ones.
func (b *batch) suits() bool {
	return slices.EqualFunc(b.weights, b.forms, func(w *weight, f form) bool { return w.form() == f }) &&
		slices.EqualFunc(b.weights, b.derived, func(w *weight, params []plan.Param) bool {
			return slices.EqualFunc(w.derived(), params, func(c resident.Copy, p plan.Param) bool { return paramOf(c) == p })
		})
}

// prepare compiles and allocates, so that run needs nothing that could run out.
func (b *batch) prepare(s method.Settings, step int) error {
	if len(b.weights) == 0 {
		return nil
	}
	if scale := s.Scale; b.group != nil {
		s = b.group.settings
		s.Scale = scale
	}
	b.wide = varying(s, step)
	for i, x := range b.wide {
		b.single[i] = float32(x)
	}
	// A GPU has arithmetic to spare, and compiles slowly. The CPU is the other way round.
	f := formula{s.Method, b.onHost() && s.L1 == 0 && s.L2 == 0 && s.Batch <= 1 && s.Clip <= 0 && s.Scale == 0}
	if b.compiled == nil || f != b.formula || !b.suits() {
		if err := errors.Join(b.close(), b.compile(f)); err != nil {
			return err
		}
	}
	// The order is that of the graph which compile builds; outputs that overwrite inputs come last, and need no Arg.
	inputs, outputs := append(b.inputs[:0], target.Arg{Host: mem.Bytes(b.wide[:])}, target.Arg{Host: mem.Bytes(b.single[:])}), b.outputs[:0]
	for _, w := range b.weights {
		value, grad := target.Arg{Host: w.data, Memory: w.mapping.value}, target.Arg{Host: w.diff, Memory: w.mapping.grad}
		if w.tensor != nil {
			value.Memory, grad.Memory = w.copies[0].Memory, w.grad.Memory
		}
		inputs = append(inputs, value, grad)
		for _, moment := range w.moments {
			memory, err := moment.ForUpdate(b.device, w.typ.DType)
			if err != nil {
				return err
			}
			inputs = append(inputs, target.Arg{Memory: memory})
		}
		for _, c := range w.derived() {
			outputs = append(outputs, target.Arg{Memory: c.Memory})
		}
	}
	b.inputs, b.outputs = inputs, outputs
	return nil
}

func (b *batch) bind(r engine.Role, _ *plan.Buffer) ([]byte, target.Memory, error) {
	if r.Output {
		return b.outputs[r.Index].Host, b.outputs[r.Index].Memory, nil
	}
	return b.inputs[r.Index].Host, b.inputs[r.Index].Memory, nil
}

func (b *batch) onHost() bool { return b.device.Name() == "cpu" }

func (b *batch) run() error {
	if len(b.weights) == 0 {
		return nil
	}
	return b.compiled.Run(b.bind, philox.State{})
}

// await returns once a card is done with the host's memory.
func (b *batch) await() error {
	if i := slices.IndexFunc(b.weights, func(w *weight) bool { return w.mapping.value != nil }); i >= 0 {
		return b.weights[i].mapping.card.Synchronize()
	}
	return nil
}

func (b *batch) compile(s formula) error {
	forms := lists.Map(b.weights, (*weight).form)
	derived := lists.Map(b.weights, func(w *weight) []plan.Param { return lists.Map(w.derived(), paramOf) })
	sig := passes.Signature{Update: map[int]int{}}
	g, err := graph.Build(func(builder *graph.Builder) (outputs []*graph.Value) {
		input := func(d graph.DType, n int, stored graph.DType) *graph.Value {
			sig.Inputs = append(sig.Inputs, plan.Param{Resident: stored != 0, DType: stored})
			return builder.Input(graph.Type{DType: d, Shape: graph.Shape{n}})
		}
		updates := map[int]*graph.Value{} // by the input that each overwrites
		numbers := map[graph.DType]*graph.Value{}
		for _, d := range []graph.DType{graph.F64, graph.F32} {
			numbers[d] = input(d, numVarying, 0)
		}
		for k, f := range forms {
			first, stored := len(sig.Inputs), graph.DType(0)
			if f.grad != 0 {
				stored = f.dtype
			}
			w, grad := input(f.dtype, f.len, stored), input(f.dtype, f.len, f.grad)
			moments := make([]*graph.Value, momentsOf(s.method))
			for i := range moments {
				moments[i] = input(f.dtype, f.len, f.dtype)
			}
			w, moments = rule{builder, s, numbers[f.dtype], f.scalar}.update(w, grad, moments)
			updates[first] = w
			if f.clears {
				updates[first+1] = builder.Fill(grad.Type, 0)
			}
			for i, m := range moments {
				updates[first+2+i] = m
			}
			for _, p := range derived[k] {
				outputs, sig.Outputs = append(outputs, w), append(sig.Outputs, p)
			}
		}
		for _, over := range slices.Sorted(maps.Keys(updates)) {
			sig.Update[len(outputs)] = over
			outputs, sig.Outputs = append(outputs, updates[over]), append(sig.Outputs, plan.Param{})
		}
		return outputs
	})
	if err != nil {
		return err
	}
	// The rules would only reorder Gorgonia's arithmetic.
	if err = b.load(g, &engine.Settings{Device: b.device, Target: b.device.Target(), Verbatim: true}, sig); err == nil {
		b.formula, b.forms, b.derived = s, forms, derived
	}
	return err
}
