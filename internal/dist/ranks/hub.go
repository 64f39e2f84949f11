package ranks

import (
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"slices"
	"sync"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// hub carries the collectives of ranks that are goroutines of one process. It is
// the reference for them: it sums in float64, in the order of the ranks.
type hub struct {
	mu       sync.Mutex
	meetings map[string]*meeting // by group
	stopped  chan struct{}       // closed when a rank fails
	// hosting is held while a rank runs an op of the user's, which they all share.
	hosting sync.Mutex
}

// meeting is a collective that some of its group have reached.
type meeting struct {
	in, out [][]byte // by member
	arrived int
	done    chan struct{}
}

var errStopped = errors.New("another rank failed")

func newHub() *hub { return &hub{meetings: map[string]*meeting{}, stopped: make(chan struct{})} }

// onHost returns a rank's plan with a host step in place of each collective.
func (h *hub) onHost(p *plan.Plan, m mesh.Mesh, rank int) *plan.Plan {
	local := *p
	local.Steps = slices.Clone(p.Steps)
	for i, s := range p.Steps {
		step := *s
		switch w := s.Work.(type) {
		case *plan.Collective:
			group := m.Group(rank, w.Axes)
			key, member := fmt.Sprint(group), slices.Index(group, rank)
			step.Work = &plan.Host{Name: s.Name, In: []*plan.Buffer{w.In}, Out: []*plan.Buffer{w.Out}, Do: func(in, out [][]byte) error {
				return h.meet(key, member, w, in[0], out[0])
			}}
		case *plan.Host:
			step.Work = &plan.Host{Name: w.Name, In: w.In, Out: w.Out, Do: func(in, out [][]byte) error {
				h.hosting.Lock()
				defer h.hosting.Unlock()
				return w.Do(in, out)
			}}
		}
		local.Steps[i] = &step
	}
	return &local
}

// meet waits for the whole group. The last to arrive computes everyone's result.
func (h *hub) meet(group string, member int, c *plan.Collective, in, out []byte) error {
	h.mu.Lock()
	m := h.meetings[group]
	if m == nil {
		m = &meeting{in: make([][]byte, c.Comm.Ranks), out: make([][]byte, c.Comm.Ranks), done: make(chan struct{})}
		h.meetings[group] = m
	}
	m.in[member], m.out[member] = in, out
	m.arrived++
	last := m.arrived == c.Comm.Ranks
	if last {
		delete(h.meetings, group)
	}
	h.mu.Unlock()
	if last {
		combine(c, m.in, m.out)
		close(m.done)
	}
	select {
	case <-m.done:
		return nil
	case <-h.stopped:
		return errStopped
	}
}

func combine(c *plan.Collective, in, out [][]byte) {
	switch c.Op {
	case graph.AllGather:
		for i, part := range in {
			copy(out[0][i*len(part):], part)
		}
	case graph.AllReduce:
		reduce(c, out[0], in, 0)
	case graph.ReduceScatter:
		for i := range out {
			reduce(c, out[i], in, i*c.Out.Len)
		}
		return
	default:
		for i := range out {
			clear(out[i])
			if from := i - c.Comm.Shift; from >= 0 && from < len(in) {
				copy(out[i], in[from])
			}
		}
		return
	}
	for _, other := range out[1:] {
		copy(other, out[0])
	}
}

// reduce fills out from the operands' elements, from the given one on.
func reduce(c *plan.Collective, out []byte, in [][]byte, first int) {
	tensor := func(bytes []byte) graph.Tensor {
		return graph.Tensor{Type: graph.Type{DType: c.In.DType}, Bytes: bytes}
	}
	if c.In.DType.IsInt() {
		combine := graph.Add.Integer()
		if c.Comm.Max {
			combine = graph.Max.Integer()
		}
		for i := range c.Out.Len {
			total := tensor(in[0]).Int(first + i)
			for _, operand := range in[1:] {
				total = combine(total, tensor(operand).Int(first+i), 0)
			}
			tensor(out).SetInt(i, total)
		}
		return
	}
	for i := range c.Out.Len {
		total := tensor(in[0]).At(first + i)
		for _, operand := range in[1:] {
			if x := tensor(operand).At(first + i); c.Comm.Max {
				total = math.Max(total, x)
			} else {
				total += x
			}
		}
		tensor(out).Set(i, total)
	}
}

// run calls f for each rank at once. If one fails or panics the others stop at
// their next collective, and the error is that of the least such rank.
func (h *hub) run(size int, f func(rank int) error) error {
	clear(h.meetings)
	h.stopped = make(chan struct{})
	stop := sync.OnceFunc(func() { close(h.stopped) })
	errs := make([]error, size)
	var all sync.WaitGroup
	for rank := range size {
		all.Go(func() {
			errs[rank] = errors.New("it ended its goroutine")
			defer func() {
				if r := recover(); r != nil {
					errs[rank] = fmt.Errorf("panic: %v\n%s", r, debug.Stack())
				}
				if errs[rank] != nil {
					stop()
				}
			}()
			errs[rank] = f(rank)
		})
	}
	all.Wait()
	if rank := slices.IndexFunc(errs, func(err error) bool { return err != nil && !errors.Is(err, errStopped) }); rank >= 0 {
		return fmt.Errorf("rank %d: %w", rank, errs[rank])
	}
	return nil
}
