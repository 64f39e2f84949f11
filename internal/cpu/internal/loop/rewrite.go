package loop

import "github.com/fusegraph/fusegraph/internal/plan"

// Views is l.Views.
func Views(l *plan.Loop) []*plan.View { return l.Views() }
