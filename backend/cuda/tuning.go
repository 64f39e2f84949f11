package cuda

import (
	"fmt"
	"io"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/tune"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func (d *device) Tune(p *plan.Plan, progress io.Writer) error {
	return d.card.Do(func() error {
		for _, step := range p.Steps {
			if err := tune.Tune(d.card, step.Work, progress); err != nil {
				return fmt.Errorf("step %s of nodes %q: %w", step.Name, step.Sources, err)
			}
		}
		return nil
	})
}
