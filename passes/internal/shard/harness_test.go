package shard_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/base/mem"
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/passes/internal/shard"
)

// cursor copies one rank's graph into a graph of all ranks, a collective at a time.
type cursor struct {
	nodes []*graph.Node
	image map[*graph.Value]*graph.Value
}

func (c *cursor) lookup(values []*graph.Value) (images []*graph.Value) {
	for _, v := range values {
		images = append(images, c.image[v])
	}
	return images
}

// advance copies nodes up to the next collective, which it returns, or to the end.
func (c *cursor) advance(b *graph.Builder) *graph.Node {
	for len(c.nodes) > 0 {
		n := c.nodes[0]
		if c.nodes = c.nodes[1:]; n.Op.Class() == graph.Collective {
			return n
		}
		for i, v := range b.Node(n.Op, *n.Attrs, c.lookup(n.In)...).Out {
			c.image[n.Out[i]] = v
		}
	}
	return nil
}

// collect is what a collective gives one member of a group, in terms of all the members' operands.
func collect(b *graph.Builder, n *graph.Node, operands []*graph.Value, member int) *graph.Value {
	if n.Op == graph.Exchange {
		if from := member - n.Comm.Shift; from >= 0 && from < len(operands) {
			return operands[from]
		}
		return b.Fill(n.Out[0].Type, 0)
	}
	for i, x := range operands {
		operands[i] = b.Reshape(x, 1, x.Len())
	}
	result := b.Concat(0, operands...)
	switch {
	case n.Comm.Max:
		result = b.Reduce(graph.ReduceMax, result, 0)
	case n.Op == graph.AllReduce:
		result = b.Reduce(graph.ReduceSum, result, 0)
	case n.Op == graph.ReduceScatter:
		result = b.Slice(b.Reduce(graph.ReduceSum, result, 0), 1, member*n.Out[0].Len(), 1, n.Out[0].Len())
	}
	return b.Reshape(result, n.Out[0].Shape...)
}

// joined is one graph with the inputs and outputs of every rank in turn. It is an
// error unless all ranks run just the collectives that are listed, in that order.
func joined(parts []*shard.Result) (*graph.Graph, error) {
	return graph.Build(func(b *graph.Builder) (outputs []*graph.Value) {
		var cursors []*cursor
		for _, p := range parts {
			c := &cursor{p.Graph.Nodes, map[*graph.Value]*graph.Value{}}
			for i, v := range b.InputsLike(p.Graph) {
				c.image[p.Graph.Inputs[i]] = v
			}
			cursors = append(cursors, c)
		}
		for order, listed := range parts[0].Collectives {
			var nodes []*graph.Node
			for rank, c := range cursors {
				n := c.advance(b)
				if nodes = append(nodes, n); n == nil || n.Op != listed.Op || n.Comm.Order != order || n.Comm != nodes[0].Comm || !n.In[0].Equal(nodes[0].In[0].Type) {
					b.Fail(fmt.Errorf("rank %d does not run collective %d, %v", rank, order, listed))
				}
			}
			for rank, n := range nodes {
				group := parts[0].Mesh.Group(rank, n.Axes)
				var operands []*graph.Value
				for _, r := range group {
					operands = append(operands, cursors[r].image[nodes[r].In[0]])
				}
				cursors[rank].image[n.Out[0]] = collect(b, n, operands, slices.Index(group, rank))
			}
		}
		for rank, c := range cursors {
			if c.advance(b) != nil {
				b.Fail(errors.New("a collective is not listed"))
			}
			outputs = append(outputs, c.lookup(parts[rank].Graph.Outputs)...)
		}
		return outputs
	})
}

func cut(m mesh.Mesh, whole []float64, spec mesh.Spec, rank int) []float64 {
	part := graph.NewTensor(graph.Type{DType: graph.F64, Shape: graph.Shape{len(whole)}}, whole)
	size := len(whole)
	for _, a := range spec.Axes() {
		size /= m[a].Size
	}
	out := mem.Alloc(8 * size)
	m.Cut(out, part.Bytes, spec, rank, 8)
	return mem.As[float64](out)
}

func near(got, want float64) bool {
	return got == want || math.Abs(got-want) <= 1e-11*max(1, math.Abs(want)) || math.IsNaN(got) && math.IsNaN(want)
}

// verify runs every rank's part of g in the interpreter, compares each shard of each
// output with the unsharded result, and returns rank 0's part.
func verify(g *graph.Graph, inputs [][]float64, opts shard.Options) (*shard.Result, error) {
	const seed, run = 7, 3
	var parts []*shard.Result
	var shards [][]float64
	for opts.Rank = range opts.Mesh.Size() {
		p, err := shard.Partition(g, opts)
		if err != nil {
			return nil, err
		}
		if parts = append(parts, p); !reflect.DeepEqual(p.Collectives, parts[0].Collectives) || !slices.Equal(p.Inputs, parts[0].Inputs) || !slices.Equal(p.Outputs, parts[0].Outputs) {
			return nil, fmt.Errorf("ranks 0 and %d disagree", opts.Rank)
		}
		for i, whole := range inputs {
			shards = append(shards, cut(opts.Mesh, whole, p.Inputs[i], opts.Rank))
		}
	}
	want, err := graph.Eval(g, inputs, seed, run)
	if err != nil {
		return nil, err
	}
	all, err := joined(parts)
	if err != nil {
		return nil, err
	}
	got, err := graph.Eval(all, shards, seed, run)
	if err != nil {
		return nil, err
	}
	for k, shard := range got {
		rank, i := k/len(want), k%len(want)
		if !slices.EqualFunc(shard, cut(opts.Mesh, want[i], parts[0].Outputs[i], rank), near) {
			return nil, fmt.Errorf("output %d is wrong on rank %d, whose graph is\n%v", i, rank, parts[rank].Graph)
		}
	}
	return parts[0], nil
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// meshOf reads a mesh such as "dp=2 tp=4".
func meshOf(t testing.TB, text string) (m mesh.Mesh) {
	for field := range strings.FieldsSeq(text) {
		var a mesh.Axis
		_, err := fmt.Sscan(strings.Replace(field, "=", " ", 1), &a.Name, &a.Size)
		check(t, err)
		m = append(m, a)
	}
	return m
}

// specOf reads a spec such as "dp,-,tp".
func specOf(t testing.TB, m mesh.Mesh, shape graph.Shape, text string) mesh.Spec {
	spec, err := m.Spec(shape, strings.Split(text, ","))
	check(t, err)
	return spec
}

// randomInputs draws integers from [0, 4), and other values from (-1, 1).
func randomInputs(g *graph.Graph) (inputs [][]float64) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, v := range g.Inputs {
		data := make([]float64, v.Len())
		for i := range data {
			if data[i] = 2*random.Float64() - 1; !v.DType.IsFloat() {
				data[i] = float64(random.IntN(4))
			}
		}
		inputs = append(inputs, data)
	}
	return inputs
}

// summary lists the collectives, as in "all_reduce/tp[8,4]".
func summary(r *shard.Result) string {
	var parts []string
	for _, c := range r.Collectives {
		parts = append(parts, fmt.Sprintf("%s/%s%v", c.Op, r.Mesh.Names(c.Axes), c.Type.Shape))
	}
	return strings.Join(parts, " ")
}

func formats(m mesh.Mesh, values []*graph.Value, specs []mesh.Spec) string {
	var parts []string
	for i, v := range values {
		parts = append(parts, m.Format(specs[i], v.Shape))
	}
	return strings.Join(parts, " ")
}
