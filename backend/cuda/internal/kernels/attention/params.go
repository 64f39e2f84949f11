package attention

import (
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// In is the parameter that points to the operand, which the kernel only reads.
func (o Operand) In(name string) codegen.Param {
	return Param("const "+codegen.Type(o.Buffer.DType)+"*", name, o.Pointer())
}

// Out is the parameter that points to the operand, which the kernel writes.
func (o Operand) Out(name string) codegen.Param {
	return Param(codegen.Type(o.Buffer.DType)+"*", name, o.Pointer())
}

// Param makes a parameter of any type.
func Param(typ, name string, arg kernel.Arg) codegen.Param {
	return codegen.Param{Type: typ, Name: name, Arg: arg}
}

// MapParam passes a tensor map by value.
func MapParam(name string, m kernel.TensorMap) codegen.Param {
	return Param("const __grid_constant__ TensorMap", name, m)
}

// Bind adds parameters to k, and lists their names. One with no argument is left out, and is null in the list.
func Bind(k *codegen.Kernel, params ...codegen.Param) string {
	return codegen.Join(params, ", ", func(_ int, p codegen.Param) string {
		if p.Arg == nil {
			return "nullptr"
		}
		return k.Signature.Add(p)
	})
}

// BindOptional adds the parameters of an Optional<Problem>, of common/attention_operands.cuh,
// to k, and returns the braced list that builds it.
func BindOptional(k *codegen.Kernel, a *plan.Attention) string {
	return codegen.Braces(Bind(k, members(a)...), codegen.Braces(Bind(k, captures(a)...)))
}

// members lists Optional's pointers. The first four are always passed: one that a
// lacks is never followed, and stands at Q.
func members(a *plan.Attention) []codegen.Param {
	const reals = "const Problem::Real*"
	or := func(b *plan.Buffer, offset int) kernel.Pointer {
		if b == nil {
			return kernel.At(a.Q.Buffer, 0)
		}
		return kernel.At(b, offset)
	}
	var sinks, queries, keys, fault, live kernel.Arg
	if a.Sinks != nil {
		sinks = kernel.At(a.Sinks, 0)
	}
	if s := a.Sequences; s != nil {
		queries, keys, fault = kernel.At(s.Queries, 0), kernel.At(s.Keys, 0), kernel.Fault{}
	}
	if SkipsTiles(a) {
		live = kernel.Pointer{}
	}
	descale := func(name string, d plan.Heads) codegen.Param {
		if d.Buffer == nil {
			return codegen.Param{}
		}
		return Operand{Heads: d}.In(name)
	}
	return []codegen.Param{
		Param(reals, "scale", or(a.ScaleAt.Buffer, a.ScaleAt.Offset)), Param(reals, "bias", or(a.Bias.Buffer, a.Bias.Offset)),
		Param("Problem::Real*", "lse", or(a.LSE, 0)), Param("const RandomState*", "random", kernel.State{}),
		Param(reals, "sinks", sinks), Param("const i64*", "query_bounds", queries), Param("const i64*", "key_bounds", keys),
		Param("i64*", "fault", fault), Param("const u32*", "live", live),
		descale("descale_q", a.DescaleQ), descale("descale_k", a.DescaleK), descale("descale_v", a.DescaleV),
	}
}

// captures lists the members of the score function.
func captures(a *plan.Attention) []codegen.Param {
	if a.Score == nil {
		return nil
	}
	var all []codegen.Param
	for i, in := range a.Score.Instrs {
		if in.Kind == plan.Load {
			all = append(all, codegen.In(fmt.Sprint("loaded", i), in.View.Buffer))
		}
	}
	return append(all, Param("const RandomState*", "draws", kernel.State{}))
}
