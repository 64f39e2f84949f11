package cuda

import (
	"io"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/tune"
	"github.com/fusegraph/fusegraph/internal/plan"
)

func (d *device) Tune(p *plan.Plan, progress io.Writer) (bool, error) {
	report := tune.Progress(progress)
	if report == nil {
		return false, nil
	}
	for _, step := range p.Steps {
		if err := d.planner.tuner.Tune(d.card, step.Work, report); err != nil {
			return false, stepError(step, err)
		}
	}
	return true, nil
}
