package frontend

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/frontend/gvalue"
	"github.com/fusegraph/fusegraph/internal/frontend/irop"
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
	// has a matmul, so it may repay a trip to a GPU.
	Compile func(g *graph.Graph, heavy bool) irop.Runner
}

// Rebuilt is a Gorgonia graph whose ops run on our kernels.
type Rebuilt struct {
	Graph *G.ExprGraph
	// Nodes maps each of the source's nodes that still has a value of its own.
	Nodes map[*G.Node]*G.Node
	Heavy []Subgraph
}

// Subgraph is what one op computes.
type Subgraph struct {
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

	gradients map[derivative]*G.Node
	// wrapped has the user's ops that run inside ours, because Gorgonia's machines let their gradient overwrite an operand.
	wrapped map[*G.Node]bool
	// norms has the copies of BatchNorm that a saveVariance follows.
	norms map[*G.Node]*G.Node
}

// Rebuild makes a new graph with one node for each fusion. Other ops that the
// importer knows become ours too, which makes them right on Gorgonia's machines.
// The inputs share their values with the source, whose graph does not change.
func (s *Source) Rebuild(opts RebuildOptions) (out *Rebuilt, err error) {
	defer contain(&err, "rebuilding the graph")
	r := &rebuilder{
		Rebuilt: &Rebuilt{Graph: G.NewGraph(), Nodes: map[*G.Node]*G.Node{}},
		src:     s, opts: opts, gradients: map[derivative]*G.Node{}, wrapped: map[*G.Node]bool{},
		fusions: map[*G.Node]fusion{}, uses: map[*G.Node]int{}, kept: map[*G.Node]bool{}, norms: map[*G.Node]*G.Node{},
	}
	kept := s.results()
	for call, targets := range s.gradients.targets {
		kept = append(append(kept, targets...), call.costs...)
	}
	for _, n := range kept {
		r.kept[n] = true
	}
	r.survey()
	// The builder makes no IR here. It carries errors out of the recursion.
	_, err = graph.Build(func(b *graph.Builder) []*graph.Value {
		copier{r, b}.all()
		return nil
	})
	maps.Copy(r.Nodes, r.norms)
	separateHashes(r.Graph)
	return r.Rebuilt, err
}

// survey counts uses, and finds each fusion's nodes.
func (r *rebuilder) survey() {
	named := map[string]G.Nodes{}
	for _, n := range r.src.nodes {
		if r.src.back.made[n] || isLeaf(n) || kindOf(n) == "sizeOp" {
			continue
		}
		named[Name(n)], r.wrapped[n] = append(named[Name(n)], n), hasPlaceholderGradient(n)
		for _, x := range operands(n) {
			r.uses[x]++
		}
		if chain := convolutionChain(n); chain != nil {
			r.fusions[n] = fusion{string(graph.Conv2D), chain}
		} else if isLogSumExp(n) {
			r.fusions[n] = fusion{"LogSumExp", G.Nodes{n, operands(n)[0]}}
		}
	}
	for _, f := range r.opts.Fusions {
		var matched G.Nodes
		for _, name := range f.Names {
			matched = append(matched, named[name]...)
		}
		if len(matched) > 0 {
			root := slices.MaxFunc(matched, func(a, b *G.Node) int { return cmp.Compare(a.ID(), b.ID()) })
			r.fusions[root] = fusion{f.Op, append(matched, r.fusions[root].matched...)}
		}
	}
}

// compiles reports whether n can be part of one of our ops. The others have state, or a type that ours cannot give.
func (r *rebuilder) compiles(n *G.Node) bool {
	dt, _ := gvalue.NodeDtype(n)
	kind := kindOf(n)
	return !isLeaf(n) && (native(n) || r.wrapped[n]) && dt != G.Int64 && updater(n) == nil &&
		kind != "randomOp" && (kind != "BatchNormOp" || r.src.eval)
}

// isBackward reports whether n is replaced by a gradient in the new graph.
func (r *rebuilder) isBackward(n *G.Node) bool { return r.src.back.totals[n].of != nil }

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

func (c copier) all() {
	s := c.src
	for _, n := range s.nodes {
		if n.Op() == nil {
			c.node(n)
		}
	}
	for _, n := range s.learned {
		if g := c.gradient(s.back.own(n)); c.node(n).Deriv() == nil {
			G.SetDerivOf(g, c.node(n))
		}
		if d := n.Deriv(); (isLeaf(d) || s.back.totals[d] == s.back.own(n) || !s.back.derived(n)) && s.back.clashes[d] == nil {
			c.node(d)
		}
	}
	c.nodes(s.wanted)
	for _, n := range s.nodes {
		switch kindOf(n) {
		case "readOp":
			c.Nodes[n] = G.Read(c.operands(n)[0], attrsOf(n.Op()).readTarget())
		case "letOp":
			c.Nodes[n] = G.Set(c.operands(n)[0], c.operands(n)[1])
		}
	}
}

func (c copier) nodes(old G.Nodes) G.Nodes { return lists.Map(old, c.node) }

// operands returns the new nodes that n is meant to see.
func (c copier) operands(n *G.Node) G.Nodes {
	in := c.nodes(operands(n))
	for i, x := range in {
		if op := c.src.repairs[use{n, i}]; op != "" {
			repair := func(b *graph.Builder, in []*graph.Value, _ irop.Env) *graph.Value { return b.Op(op, in[0]) }
			in[i] = c.add(n, irop.Func{Name: string(op), Body: repair}, false, G.Nodes{x})
		}
	}
	return in
}

func (c copier) node(n *G.Node) *G.Node {
	if c.Nodes[n] == nil {
		fresh := c.copy(n)
		if *nodeName.of(fresh) == "" && fresh.Op() != nil {
			*nodeName.of(fresh) = *nodeName.of(n)
		}
		c.Nodes[n] = fresh
		c.nodes(c.src.placeholders[n]) // they come before the nodes that read what they write
	}
	return c.Nodes[n]
}

func (c copier) copy(n *G.Node) *G.Node {
	switch kind := kindOf(n); {
	case c.isBackward(n):
		return c.shaped(c.gradient(c.src.back.totals[n]), n)
	case isConstant(n):
		return c.Graph.AddNode(standIn(n, c.Graph, nil))
	case c.compiles(n) && kind != "sizeOp" && (kind != "sliceOp" || c.fusions[n].name != ""): // a slice's bounds stay settable
		return c.compiled(n)
	case updater(n) != nil:
		g, err := c.translate(region{n, G.Nodes{n}, operands(n)}, false, 0)
		c.check(n, err)
		c.Heavy = append(c.Heavy, Subgraph{g, operands(n)})
		return c.add(n, updater(n).Func, true, c.operands(n))
	case len(operands(n)) == 0:
		fresh := G.NewUniqueNode(G.WithShape(n.Shape()...), G.WithType(n.Type()), G.WithOp(n.Op()),
			G.WithName(*nodeName.of(n)), G.In(c.Graph))
		if n.Op() == nil {
			Bind(fresh, n.Value())
		}
		return fresh
	}
	op := n.Op()
	if kindOf(n) == "sliceOp" && dropsLastStep(n) {
		c.check(n, errors.New("the step does not divide the span, so on the first axis Gorgonia's machines leave out the last element; "+
			"take the elements with ByIndices"))
	}
	if _, modal := op.(G.TrainModeOp); modal || kindOf(n) != "" {
		op = copyOp(op)
	}
	fresh, err := G.ApplyOp(op, c.operands(n)...)
	c.check(n, err)
	if norm, ok := op.(*G.BatchNormOp); ok && fresh.Shape()[2:].TotalSize() > 1 {
		c.norms[n] = fresh
		fresh, err = G.ApplyOp(&saveVariance{norm, norm}, fresh)
		c.check(n, err)
	}
	return fresh
}

func (c copier) compiled(n *G.Node) *G.Node {
	reg := c.grow(n)
	f, g, err := c.function(reg)
	c.check(n, err)
	heavy := c.fusions[n].name != "" || slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return n.Op.Has(graph.Multiplies) })
	if heavy {
		c.Heavy = append(c.Heavy, Subgraph{g, reg.inputs})
	}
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
