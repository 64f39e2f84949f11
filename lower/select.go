package lower

import "github.com/fusegraph/fusegraph/internal/plan"

// Select has the target choose the kernel of each of p's steps, and lays out p's memory, which
// includes the kernels' scratch. Lower ends with it. It may be repeated once the target knows more, as
// after tuning: the steps and the parameters stay as they are, and so do p's Preparations.
func Select(p *plan.Plan, target plan.Target) error {
	if err := target.Select(p.Steps); err != nil {
		return err
	}
	allocate(p)
	return nil
}

// decline notes, for reports, why the target will not run g's GEMM with all that g holds.
func (g *fusionGroup) decline(reason error) {
	head, name := g.nodes[0], g.name()
	if g.second() != nil && head.source.Origin != "" { // the fusion that falls apart, whatever follows it
		name = string(head.source.Origin)
	}
	head.declined = append(head.declined, plan.Refusal{Name: name, Sources: head.source.Names, Reason: reason.Error()})
}
