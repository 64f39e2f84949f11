package cuda

import (
	"io"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/tune"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func (d *device) Tune(p *plan.Plan, progress io.Writer) error {
	return d.card.Do(func() error {
		for _, step := range p.Steps {
			if err := tune.Tune(d.card, step.Work, progress); err != nil {
				return stepError(step, err)
			}
		}
		return nil
	})
}
