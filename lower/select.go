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
