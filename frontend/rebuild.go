package frontend

import (
	"cmp"
	"fmt"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/gvalue"
	"github.com/fusegraph/fusegraph/internal/irop"
	"github.com/fusegraph/fusegraph/internal/philox"
)

// Fusion is a pattern that the passes found in a Program.
type Fusion struct {
	Op    string
	Names []string // of the nodes that it covers
}

// RebuildOptions say how to rebuild a graph.
type RebuildOptions struct {
	Fusions []Fusion
	Random  philox.State
	// Compile prepares an op's graph, or its gradient's. A heavy op is a fused one or
	// has a matrix product, so it may repay a trip to a GPU.
	Compile func(g *graph.Graph, heavy bool) irop.Runner
}

// Rebuilt is a Gorgonia graph whose ops run on our kernels.
type Rebuilt struct {
	Graph *G.ExprGraph
	// Nodes maps each of the source's nodes that still has a value of its own.
	Nodes map[*G.Node]*G.Node
	Heavy []Piece
}

// Piece is what one op computes.
type Piece struct {
	Graph    *graph.Graph
	Operands G.Nodes // of the source, one for each of the graph's inputs
}

// rebuilder copies nodes on demand.
type rebuilder struct {
	*Rebuilt
	src     *Source
	opts    RebuildOptions
	fusions map[*G.Node]fusion // by the node that gives the result
	uses    map[*G.Node]int
	kept    map[*G.Node]bool
	inputs  map[*G.Node]G.Nodes // of each region, by its root
	// useByUse follows Gorgonia's sums, as the importer does, and so keeps every node.
	useByUse bool
}

// Rebuild makes a new graph with one node for each fusion. Other ops that the
// importer knows become ours too, which makes them right on Gorgonia's machines.
// The inputs share their values with the source, whose graph does not change.
func (s *Source) Rebuild(opts RebuildOptions) (out *Rebuilt, err error) {
	defer contain(&err, "rebuilding the graph")
	req := s.gradientRequest()
	r := &rebuilder{
		Rebuilt: &Rebuilt{Graph: G.NewGraph(), Nodes: map[*G.Node]*G.Node{}},
		src:     s, opts: opts, useByUse: len(req.targets) > 0 && (req.costs == nil || req.partial),
		fusions: map[*G.Node]fusion{}, uses: map[*G.Node]int{}, kept: map[*G.Node]bool{}, inputs: map[*G.Node]G.Nodes{},
	}
	for _, n := range slices.Concat(s.results(), req.targets, req.costs) {
		r.kept[n] = true
	}
	r.survey()
	// The builder makes no IR here. It carries errors out of the recursion.
	_, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		copier{r, b}.all(req)
		return nil
	})
	return r.Rebuilt, err
}

// survey counts uses, and finds each fusion's nodes.
func (r *rebuilder) survey() {
	named := map[string]G.Nodes{}
	for _, n := range r.src.nodes {
		if r.src.back.made[n] || isLeaf(n) || kindOf(n) == "sizeOp" {
			continue
		}
		named[Name(n)] = append(named[Name(n)], n)
		for _, x := range operands(n) {
			r.uses[x]++
		}
		if chain := convolutionChain(n); chain != nil && !r.useByUse {
			r.fusions[n] = fusion{string(graph.Conv2D), chain}
		}
	}
	for _, f := range r.opts.Fusions {
		var matched G.Nodes
		for _, name := range f.Names {
			matched = append(matched, named[name]...)
		}
		if len(matched) > 0 && !r.useByUse {
			root := slices.MaxFunc(matched, func(a, b *G.Node) int { return cmp.Compare(a.ID(), b.ID()) })
			r.fusions[root] = fusion{f.Op, append(matched, r.fusions[root].matched...)}
		}
	}
}

// compiles reports whether n can be part of one of our ops. The others have state, or a type that ours cannot give.
func (r *rebuilder) compiles(n *G.Node) bool {
	dt, _ := gvalue.NodeDtype(n)
	kind := kindOf(n)
	return !isLeaf(n) && native(n) && dt != G.Int64 && updater(n) == nil &&
		kind != "randomOp" && (kind != "BatchNormOp" || r.src.eval)
}

// isBackward reports whether n is replaced by a gradient in the new graph. One
// that has a gradient of its own is copied, since that follows its operands.
func (r *rebuilder) isBackward(n *G.Node) bool {
	_, isShare := r.src.back.shares[n]
	return (isShare || r.src.back.totals[n] != nil) && n.Deriv() == nil
}

// copier adds to the new graph.
type copier struct {
	*rebuilder
	b *graph.Builder
}

func (c copier) check(at *G.Node, err error) {
	if err != nil {
		c.b.Fail(fmt.Errorf("node %q: %w", Name(at), err))
	}
}

func (c copier) all(req request) {
	s := c.src
	for _, n := range s.nodes {
		if n.Op() == nil {
			c.node(n)
		}
	}
	if len(req.targets) > 0 && !c.useByUse {
		var seeds G.Nodes
		for _, n := range req.costs {
			seeds = append(seeds, c.seed(n))
		}
		_, err := G.Backpropagate(c.nodes(req.costs), seeds, c.nodes(req.targets))
		c.check(req.costs[0], err)
	}
	for _, n := range s.learned {
		if c.gradient(n); sameSize(n.Deriv(), n) {
			c.node(n.Deriv())
		}
	}
	c.nodes(s.wanted)
	for _, n := range s.nodes {
		switch kindOf(n) {
		case "readOp":
			c.Nodes[n] = G.Read(c.node(operands(n)[0]), attrsOf(n.Op()).readTarget())
		case "letOp":
			c.Nodes[n] = G.Set(c.node(operands(n)[0]), c.node(operands(n)[1]))
		}
	}
}

func (c copier) nodes(old G.Nodes) G.Nodes {
	fresh := make(G.Nodes, len(old))
	for i, n := range old {
		fresh[i] = c.node(n)
	}
	return fresh
}

func (c copier) node(n *G.Node) *G.Node {
	if c.Nodes[n] == nil {
		fresh := c.copy(n)
		if *nodeName.of(fresh) == "" && fresh.Op() != nil {
			*nodeName.of(fresh) = *nodeName.of(n)
		}
		c.Nodes[n] = fresh
	}
	return c.Nodes[n]
}

func (c copier) copy(n *G.Node) *G.Node {
	switch back, kind := c.src.back, kindOf(n); {
	case c.isBackward(n) && back.totals[n] != nil:
		return c.shaped(c.gradient(back.totals[n]), n)
	case c.isBackward(n):
		return c.shaped(c.share(back.shares[n]), n)
	case isConstant(n):
		return c.Graph.AddNode(standIn(n, c.Graph, nil))
	case c.compiles(n) && kind != "sizeOp" && (kind != "sliceOp" || c.fusions[n].name != ""): // a slice's bounds stay settable
		return c.compiled(n)
	case updater(n) != nil:
		g, err := c.translate(region{n, G.Nodes{n}, operands(n)}, false, 0)
		c.check(n, err)
		c.Heavy = append(c.Heavy, Piece{g, operands(n)})
		return c.add(n, updater(n).Func, true, c.nodes(operands(n)))
	case len(operands(n)) == 0:
		fresh := G.NewUniqueNode(G.WithShape(n.Shape()...), G.WithType(n.Type()), G.WithOp(n.Op()),
			G.WithName(*nodeName.of(n)), G.In(c.Graph))
		if n.Op() == nil {
			bindValue(fresh, n.Value())
		}
		return fresh
	}
	op := n.Op()
	if _, modal := op.(G.TrainModeOp); modal || kindOf(n) != "" {
		op = copyOp(op)
	}
	fresh, err := G.ApplyOp(op, c.nodes(operands(n))...)
	c.check(n, err)
	return fresh
}

func (c copier) compiled(n *G.Node) *G.Node {
	reg := c.grow(n)
	f, g, err := c.function(reg)
	c.check(n, err)
	heavy := c.fusions[n].name != "" || slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool {
		return n.Op == graph.MatMul || n.Op == graph.Attention || n.Op == graph.Conv2D
	})
	if heavy {
		c.Heavy = append(c.Heavy, Piece{g, reg.inputs})
	}
	c.inputs[n] = reg.inputs
	return c.add(n, f, heavy, c.nodes(reg.inputs))
}

// add applies an op of our own to new nodes, on behalf of an old one.
func (c copier) add(at *G.Node, f irop.Func, heavy bool, in G.Nodes) *G.Node {
	compile := c.opts.Compile
	f.Compile = func(g *graph.Graph) irop.Runner { return compile(g, heavy) }
	fresh, err := irop.Apply(c.Graph, f, in...)
	c.check(at, err)
	return fresh
}
