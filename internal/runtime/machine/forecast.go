package machine

import (
	"slices"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/runtime/checks"
	"github.com/fusegraph/fusegraph/internal/runtime/engine"
	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/passes"
)

// forecast checks a plan's indices on the host, before a run.
type forecast struct {
	of       *program
	compiled *engine.Compiled
	ranges   []checks.Range
	indices  []graph.Tensor
	sent     map[int]sent // by resident input
}

// sent is what a resident input held when it last changed. The device does not see what is written to it unannounced.
type sent struct {
	contents
	data []byte
}

// newForecast returns nil if only a run of p can tell whether it fails. So it is on a mesh, whose ranks must all decide alike.
func newForecast(p *program) (*forecast, error) {
	if p.Watches != nil || p.LossScale != nil || p.Sharding != nil {
		return nil, nil
	}
	g, ranges, err := checks.Forecast(p.Compiled.Program)
	if g == nil {
		return nil, err
	}
	f := &forecast{of: p, ranges: ranges, sent: map[int]sent{}}
	f.indices = lists.Map(g.Outputs, func(v *graph.Value) graph.Tensor { return graph.NewTensor(v.Type, nil) })
	host := cpu.Open()
	f.compiled, err = engine.Compile(g, &engine.Settings{Device: host, Target: host.Target(), Verbatim: true}, passes.Signature{}, nil)
	if err != nil {
		return nil, err
	}
	return f, nil
}

// succeeds reports whether the next run is sure to. What is wrong with it is left for the run to say.
func (f *forecast) succeeds() bool {
	if f == nil || f.compiled.Run(f.bind, philox.State{}) != nil {
		return false
	}
	for i, r := range f.ranges {
		if !r.Holds(mem.As[int64](f.indices[i].Bytes)) {
			return false
		}
	}
	return true
}

func (f *forecast) bind(role engine.Role, _ *plan.Buffer) ([]byte, target.Memory, error) {
	p, i := f.of, role.Index
	if role.Output {
		return f.indices[i].Bytes, nil, nil
	}
	held := p.held[i]
	if held == nil {
		data, err := p.data(i)
		return data.Bytes, nil, err
	}
	if err := held.Follow(p.Inputs[i]); err != nil {
		return nil, nil, err
	}
	if now := (contents{held.Tensor, held.Tensor.Version()}); f.sent[i].contents != now {
		data, err := p.data(i)
		if err != nil {
			return nil, nil, err
		}
		f.sent[i] = sent{now, slices.Clone(data.Bytes)}
	}
	return f.sent[i].data, nil, nil
}

func (f *forecast) close() error {
	if f == nil {
		return nil
	}
	return f.compiled.Close()
}
