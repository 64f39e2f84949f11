package report

import (
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/fusegraph/fusegraph/internal/base/lists"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/passes"
)

// Remark is a fusion or a near miss. Its Kind says what the passes did to the graph.
type Remark struct {
	Kind   passes.RemarkKind `json:"kind"`
	Rule   string            `json:"rule"`
	Detail string            `json:"detail,omitempty"`
	Names  []string          `json:"names,omitempty"`
	// Split is why the target runs a fusion as separate steps all the same.
	Split string `json:"split,omitempty"`
}

// outcome is r as people should read it, who ask what runs.
func (r Remark) outcome() Remark {
	if r.Split != "" {
		r.Kind, r.Detail = "matched, but runs as separate steps", r.Split
	}
	return r
}

// String returns one line for a report.
func (r Remark) String() string {
	r = r.outcome()
	return passes.Remark{Kind: r.Kind, Rule: r.Rule, Detail: r.Detail, Names: r.Names}.String()
}

// remarksOf adds the target's reason to each fusion that it runs as separate steps. Only the user's names tie a
// fusion to a step, so those of unnamed nodes, which nothing tells apart, take the refusals in order.
func remarksOf(remarks []passes.Remark, p *plan.Plan) []Remark {
	type fusion struct{ rule, result string }
	reasons := map[fusion][]string{}
	for _, step := range p.Steps {
		for _, r := range step.Declined {
			f := fusion{r.Name, last(r.Sources)}
			reasons[f] = append(reasons[f], r.Reason)
		}
	}
	return lists.Map(remarks, func(r passes.Remark) Remark {
		remark := Remark{Kind: r.Kind, Rule: r.Rule, Detail: r.Detail, Names: r.Names}
		if f := (fusion{r.Rule, last(r.Names)}); r.Kind == passes.Fused && len(reasons[f]) > 0 {
			remark.Split, reasons[f] = reasons[f][0], reasons[f][1:]
		}
		return remark
	})
}

// last is the name of the node that gives the result, if there is any.
func last(names []string) string {
	if len(names) == 0 {
		return ""
	}
	return names[len(names)-1]
}

// WriteChoices writes a line for each remark and each choice of precision, and one that counts the steps of each kernel family.
func (s *Subject) WriteChoices(w io.Writer) {
	for _, remark := range s.Remarks {
		fmt.Fprintln(w, remark)
	}
	for _, choice := range s.FP8 {
		fmt.Fprintln(w, "fp8:", choice)
	}
	if s.Plan == nil {
		return
	}
	steps := map[string]int{}
	for _, step := range s.Plan.Steps {
		if step.Family != "" {
			steps[step.Family]++
		}
	}
	if len(steps) > 0 {
		counts := lists.Join(slices.Sorted(maps.Keys(steps)), ", ", func(family string) string { return fmt.Sprint(steps[family], " ", family) })
		fmt.Fprintln(w, "steps by kernel family:", counts)
	}
}
