package passes

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/passes/internal/match"
	"github.com/fusegraph/fusegraph/passes/internal/probe"
	"github.com/fusegraph/fusegraph/passes/internal/rules"
)

// pass is a sweep of rules over the graph, or some other step. Each sweep also
// merges common subexpressions and drops dead code.
type pass struct {
	name  string
	rules []*match.Rule
	// repeat sweeps again if a rule has become possible because a later user of a value is gone.
	repeat bool
	step   func(r *Result) error
	// needs spares the pass to graphs that were given without any of these ops.
	needs []graph.Op
	// having spares the pass to graphs in which no such op is left.
	having graph.Op
}

var (
	canonical = slices.Concat(rules.Constants, rules.Views, rules.Algebra, rules.Assembly)
	cleanup   = slices.Concat(canonical, rules.Products)
	dropouts  = []graph.Op{graph.Dropout}
	gradients = []graph.Op{graph.Grad, graph.Watch}
)

var pipeline = []pass{
	{name: "canonicalize", rules: canonical, repeat: true},
	// Before the fusions, which want each of these as one node with one operand.
	{name: "recognize", rules: slices.Concat(canonical, rules.Activations, rules.Softmax)},
	{name: "fuse residuals", rules: rules.Residual, needs: dropouts},
	{name: "drop idle dropouts", rules: slices.Concat(canonical, rules.IdleDropout), needs: dropouts},
	{name: "fuse products", rules: slices.Concat(rules.Attention, rules.GivenMasks, rules.GLU)},
	{name: "level unfused masks", rules: rules.UnfusedMasks, having: graph.Softmax},
	{name: "count", step: count},
	// Before differentiation too, since a simpler node has a simpler gradient.
	{name: "simplify", rules: slices.Concat(cleanup, rules.JoinHeads), repeat: true},
	// After the fusions: backward nodes hold on to every intermediate, and would block them.
	{name: "differentiate", step: differentiate},
	{name: "simplify gradients", rules: cleanup, repeat: true, needs: gradients},
}

// maxSweeps bounds the repeats of a pass.
const maxSweeps = 3

// Run optimizes g, which it does not change.
func Run(g *graph.Graph, opts Options) (*Result, error) {
	if g == nil {
		return nil, errors.New("passes: the graph is nil")
	}
	if err := CheckRules(opts.Without); err != nil {
		return nil, err
	}
	if err := graph.Verify(g); err != nil {
		return nil, fmt.Errorf("passes: %w", err)
	}
	r, oracle := &Result{Graph: g}, probe.New(g, opts.Value)
	for _, p := range pipeline {
		if p.needs != nil && !slices.ContainsFunc(g.Nodes, func(n *graph.Node) bool { return slices.Contains(p.needs, n.Op) }) {
			continue
		}
		if p.having != "" && !slices.ContainsFunc(r.Graph.Nodes, func(n *graph.Node) bool { return n.Op == p.having }) {
			continue
		}
		start, before := time.Now(), len(r.Graph.Nodes)
		err := p.run(r, opts.Without, oracle)
		if err == nil && opts.Verify {
			err = graph.Verify(r.Graph)
		}
		if err != nil {
			return nil, fmt.Errorf("pass %q: %w", p.name, err)
		}
		slog.Debug("fusegraph: ran a pass", "pass", p.name, "nodes_before", before, "nodes_after", len(r.Graph.Nodes), "took", time.Since(start))
	}
	for _, guard := range oracle.Guards() {
		r.Guards = append(r.Guards, Guard(guard))
	}
	return r, nil
}

func (p pass) run(r *Result, without []string, oracle *probe.Oracle) error {
	if p.step != nil {
		return p.step(r)
	}
	enabled := slices.DeleteFunc(slices.Clone(p.rules), func(rule *match.Rule) bool { return slices.Contains(without, rule.Name) })
	for range maxSweeps {
		out, err := match.Sweep(r.Graph, enabled, oracle)
		if err != nil {
			return err
		}
		r.Graph = out.Graph
		for _, remark := range out.Remarks {
			r.remark(remark)
		}
		if !p.repeat || !out.Again {
			break
		}
	}
	return nil
}

var kinds = map[match.Kind]RemarkKind{match.Fused: Fused, match.Declined: Declined, match.Pending: Pending}

// remark adds a remark, unless an earlier sweep already waits for the same input.
func (r *Result) remark(m match.Remark) {
	repeats := func(old Remark) bool { return old.Kind == Pending && old.Rule == m.Rule && old.Detail == m.Detail }
	if m.Kind != match.Pending || !slices.ContainsFunc(r.Remarks, repeats) {
		r.Remarks = append(r.Remarks, Remark{kinds[m.Kind], m.Rule, m.Detail, m.Names})
	}
}

func count(r *Result) error {
	r.Counts = map[graph.Op]int{}
	for _, n := range r.Graph.Nodes {
		if !n.WideAttention() {
			r.Counts[n.Op]++
		}
	}
	return nil
}

func differentiate(r *Result) (err error) {
	r.Graph, err = graph.Differentiate(r.Graph)
	return err
}

// CheckRules returns an error, which lists the known rules, if a name is not one of them.
func CheckRules(names []string) error {
	known := ruleNames()
	for _, name := range names {
		if !slices.Contains(known, name) {
			return fmt.Errorf("there is no rule %q; the rules are %s", name, strings.Join(known, ", "))
		}
	}
	return nil
}

func ruleNames() []string {
	var names []string
	for _, p := range pipeline {
		for _, rule := range p.rules {
			names = append(names, rule.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
