package machine

import (
	"slices"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/passes"
)

// renew returns a plan like p that also keeps current the nodes which another machine has given a value,
// as a forward machine does a prediction. They stay on the device. If that would cost a fusion it
// returns p, whose run takes their old values away.
func (m *Machine) renew(p *program) *program {
	more := m.source.Renewable(p.Program)
	if more = slices.DeleteFunc(more, func(n *G.Node) bool { return m.fused[n] }); len(more) == 0 {
		return p
	}
	before := m.renewed
	m.setRenewed(slices.Concat(before, more))
	if wider, err := m.choose(); err == nil && wider.fusions() >= p.fusions() {
		return wider
	}
	for _, n := range more {
		m.fused[n] = true
		delete(m.resident, n)
	}
	m.setRenewed(before)
	return p
}

func (m *Machine) setRenewed(nodes G.Nodes) {
	m.renewed = nodes
	m.source.Renew(nodes)
	for _, n := range nodes {
		m.resident[n] = !n.IsScalar()
	}
}

func (p *program) fusions() (count int) {
	for _, r := range p.Remarks {
		if r.Kind == passes.Fused {
			count++
		}
	}
	return count
}
