package attention

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// param is a kernel parameter that fills a member of Optional, in common/attention_operands.cuh.
type param struct {
	typ, name string
	arg       kernel.Arg // nil leaves the member null
}

// members lists Optional's pointers. The first four are always passed: one that a
// lacks is never followed, and stands at Q.
func members(a *plan.Attention) []param {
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
	descale := func(name string, d plan.Heads) param {
		if d.Buffer == nil {
			return param{}
		}
		return param{"const " + codegen.Type(d.Buffer.DType) + "*", name, kernel.At(d.Buffer, d.Offset)}
	}
	return []param{
		{reals, "scale", or(a.ScaleAt.Buffer, a.ScaleAt.Offset)}, {reals, "bias", or(a.Bias.Buffer, a.Bias.Offset)},
		{"Problem::Real*", "lse", or(a.LSE, 0)}, {"const RandomState*", "random", kernel.State{}},
		{reals, "sinks", sinks}, {"const i64*", "query_bounds", queries}, {"const i64*", "key_bounds", keys},
		{"i64*", "fault", fault}, {"const u32*", "live", live},
		descale("descale_q", a.DescaleQ), descale("descale_k", a.DescaleK), descale("descale_v", a.DescaleV),
	}
}

// captures lists the members of the score function.
func captures(a *plan.Attention) []param {
	if a.Score == nil {
		return nil
	}
	var all []param
	for i, in := range a.Score.Instrs {
		if in.Kind == plan.Load {
			all = append(all, param{"const " + codegen.Type(in.View.Buffer.DType) + "*", fmt.Sprint("loaded", i), kernel.At(in.View.Buffer, 0)})
		}
	}
	return append(all, param{"const RandomState*", "draws", kernel.State{}})
}

// OptionalParams declares the kernel parameters from which OptionalInit builds an Optional.
func OptionalParams(a *plan.Attention) string {
	var decls []string
	for _, p := range append(members(a), captures(a)...) {
		if p.arg != nil {
			decls = append(decls, p.typ+" "+p.name)
		}
	}
	return strings.Join(decls, ", ")
}

// OptionalArgs supplies OptionalParams.
func OptionalArgs(a *plan.Attention) []kernel.Arg {
	var args []kernel.Arg
	for _, p := range append(members(a), captures(a)...) {
		if p.arg != nil {
			args = append(args, p.arg)
		}
	}
	return args
}

// OptionalInit is the braced list that builds an Optional<Problem> from OptionalParams.
func OptionalInit(a *plan.Attention) string {
	list := func(params []param) string {
		names := make([]string, len(params))
		for i, p := range params {
			if names[i] = p.name; p.arg == nil {
				names[i] = "nullptr"
			}
		}
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("{%s, {%s}}", list(members(a)), list(captures(a)))
}
