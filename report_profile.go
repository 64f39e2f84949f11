package fusegraph

import (
	"github.com/fusegraph/fusegraph/internal/report"
	"github.com/fusegraph/fusegraph/internal/report/roofline"
	"github.com/fusegraph/fusegraph/internal/runtime/resident"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// Profile runs the graph once, with the effects of RunAll, and returns a report
// whose page and JSON hold each step's time. Call RunAll first, to warm up.
//
// On a GPU the steps run one at a time with a cold L2 cache, so their sum exceeds
// the time of an ordinary run. Each also gets its share of the card's ceiling,
// which the first profile in a process measures.
func (m *Machine) Profile() (r *Report, err error) {
	err = m.locked(resident.Using, func() error {
		profile := new(report.Profile)
		if err := m.run(func(p *program) (err error) {
			if card, ok := m.config.Device.(gpu.Device); ok {
				profile.Card = card.Model()
				if profile.Ceilings, err = roofline.Measure(card, p.Plan); err != nil {
					return err
				}
			}
			profile.Laps, err = p.Profile(p.bind, m.config.random)
			return err
		}); err != nil {
			return err
		}
		r = m.report()
		r.subject.Profile = profile
		return nil
	})
	return r, err
}
