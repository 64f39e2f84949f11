package resident

import (
	"errors"
	"slices"
	"sync"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/frontend"
	"github.com/fusegraph/fusegraph/internal/gpu"
	"github.com/fusegraph/fusegraph/internal/gvalue"
)

// Client is a machine, a solver or an optimized graph. Between Lock and Unlock it has its graphs to
// itself, no other client writes its inputs' memory, and none reads what it writes. It serves one goroutine at a time.
type Client struct {
	Graphs []*G.ExprGraph
	Inputs []Input
	// Card, if set, is where a machine computes gradients. It lets solvers work there on weights in host memory.
	Card gpu.Device

	// The table's lock guards these.
	active, watching bool
	reads, writes    []gvalue.Span
}

// Access says how a call treats a client's resident inputs.
type Access bool

const (
	Using    Access = false
	Bringing Access = true // home, so that their nodes get their own tensors back
)

// NewClient returns a client that reads the inputs of a graph.
func NewClient(g *G.ExprGraph) *Client {
	nodes, graphs := frontend.Inputs(g)
	c := &Client{Graphs: graphs, Inputs: make([]Input, len(nodes))}
	for i, n := range nodes {
		c.Inputs[i].Node = n
	}
	return c
}

var released = sync.NewCond(&table)

// Lock waits for the client's claim, and takes all of it at once, so that clients cannot deadlock.
func (c *Client) Lock(a Access) {
	table.Lock()
	table.queue = append(table.queue, c)
	var snapshots bool
	for {
		// Only while no one has the graphs may their nodes be read.
		if !c.yields(c.sharesGraph) {
			if snapshots = c.survey(a); !c.yields(c.conflicts) {
				break
			}
		}
		released.Wait()
	}
	c.active = true
	table.Unlock()
	if snapshots {
		c.snapshot()
	}
}

// Unlock ends the claim.
func (c *Client) Unlock() {
	table.Lock()
	i := slices.Index(table.queue, c)
	table.queue, c.active = slices.Delete(table.queue, i, i+1), false
	waiting := len(table.queue) > 0
	table.Unlock()
	if waiting {
		released.Broadcast()
	}
}

// yields reports whether c clashes with a client that holds its claim, or asked first. A handle, which
// has no graph, passes those that wait: it may be read by a user's op, inside the run that they wait for.
func (c *Client) yields(clashes func(*Client) bool) bool {
	earlier := len(c.Graphs) > 0
	for _, other := range table.queue {
		if other == c {
			earlier = false
		} else if (earlier || other.active) && clashes(other) {
			return true
		}
	}
	return false
}

func (c *Client) sharesGraph(other *Client) bool {
	return slices.ContainsFunc(c.Graphs, func(g *G.ExprGraph) bool { return slices.Contains(other.Graphs, g) })
}

func (c *Client) conflicts(other *Client) bool {
	overlap := func(a, b []gvalue.Span) bool {
		return slices.ContainsFunc(a, func(s gvalue.Span) bool { return slices.ContainsFunc(b, s.Overlaps) })
	}
	return overlap(c.writes, other.reads) || overlap(other.writes, c.reads)
}

// survey notes the memory that the inputs have now, and reports whether any is bound to a Result's handle.
func (c *Client) survey(a Access) (results bool) {
	c.reads, c.writes = c.reads[:0], c.writes[:0]
	for i := range c.Inputs {
		in := &c.Inputs[i]
		v := in.Value
		if in.Node != nil {
			v = in.Node.Value()
		}
		h, covered := v.(*handle)
		if in.covered = covered; covered {
			v, results = h.own, results || h.result != nil && in.Node != nil
		}
		in.header, _ = v.(*tensor.Dense)
		in.at = gvalue.SpanOf(v)
		first := len(c.reads)
		if c.reads = append(c.reads, in.at); in.Tensor != nil && in.Tensor.span != in.at {
			c.reads = append(c.reads, in.Tensor.span)
		}
		if in.Written || in.Resident && a == Bringing {
			c.writes = append(c.writes, c.reads[first:]...)
		}
	}
	return results
}

// snapshot gives each input that was Let a Result's handle the value that the Result has now.
// If that fails the handle stays, and gives the error to whoever reads it.
func (c *Client) snapshot() {
	for _, in := range c.Inputs {
		if in.Node == nil {
			continue
		}
		if h, ok := in.Node.Value().(*handle); ok && h.result != nil {
			if dense, err := h.Fetch(); err == nil {
				frontend.Bind(in.Node, dense)
			}
		}
	}
}

// Watch makes the nodes of a locked client get a handle whenever their value leaves the host, until Close.
func (c *Client) Watch() {
	table.Lock()
	defer table.Unlock()
	if table.watchers == nil {
		table.watchers = map[*Client]bool{}
	}
	table.watchers[c], c.watching = true, true
	for _, in := range c.Inputs {
		if isAway(in.at) {
			cover(in.Node)
		}
	}
}

// Trainer returns the Card of the open machines on c's graphs, or nil unless there is just one.
func (c *Client) Trainer() (card gpu.Device) {
	table.Lock()
	defer table.Unlock()
	for other := range table.watchers {
		switch {
		case other.Card == nil || !c.sharesGraph(other):
		case card != nil && card != other.Card:
			return nil
		default:
			card = other.Card
		}
	}
	return card
}

// Close brings home the resident inputs of a client that is locked for Bringing, and lets go of them.
func (c *Client) Close() (err error) {
	for i := range c.Inputs { // in an order that all ranks share
		if in := &c.Inputs[i]; in.Resident && c.watching {
			err = errors.Join(err, in.Download())
		}
	}
	err = errors.Join(err, c.release())
	for _, in := range c.Inputs {
		if in.Resident && c.watching {
			rebind(in.at, func(n *G.Node) {
				if within(in.at) == nil { // no device has it any more, so nobody is training it there
					uncover(n)
				}
			})
		}
	}
	return err
}

// Abandon is Close for a client that is no longer reachable, and not locked. It leaves
// the nodes alone, since their user may be reading them; their handles go on working.
func (c *Client) Abandon(also func() error) error {
	table.Lock()
	for i := range c.Inputs {
		c.Inputs[i].Node = nil
	}
	table.Unlock()
	c.Lock(Using)
	defer c.Unlock()
	return errors.Join(also(), c.release())
}

// Unwatch ends Watch, from any goroutine.
func (c *Client) Unwatch() {
	table.Lock()
	defer table.Unlock()
	delete(table.watchers, c)
}

func (c *Client) release() (err error) {
	c.Unwatch()
	for i := range c.Inputs {
		err = errors.Join(err, c.Inputs[i].release())
	}
	return err
}

// isAway reports whether some of a span is current only on a device. The caller has the table's lock.
func isAway(s gvalue.Span) bool {
	return ahead.Load() > 0 && slices.ContainsFunc(within(s), (*Tensor).isAhead)
}

// rebind calls f for the nodes that clients last saw with some of a span, which the caller has claimed for writing.
func rebind(s gvalue.Span, f func(*G.Node)) {
	table.Lock()
	defer table.Unlock()
	visit := func(c *Client) {
		for i := range c.Inputs {
			if in := &c.Inputs[i]; in.at.Overlaps(s) && in.Node != nil && gvalue.SpanOf(in.Node.Value()).Overlaps(s) {
				f(in.Node)
			}
		}
	}
	for c := range table.watchers {
		visit(c)
	}
	for _, c := range table.queue {
		if c.active && !c.watching {
			visit(c)
		}
	}
}

func cover(n *G.Node) {
	if dense, ok := n.Value().(*tensor.Dense); ok {
		frontend.Bind(n, &handle{Tensor: dense, own: dense})
	}
}

// uncover is called with the table's lock. A node that has more of the memory may still wait for some.
func uncover(n *G.Node) {
	h, ok := n.Value().(*handle)
	if ok && h.own != nil && !isAway(gvalue.SpanOf(h)) {
		frontend.Bind(n, h.own)
	}
}
