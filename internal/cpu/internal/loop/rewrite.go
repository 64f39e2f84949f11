package loop

import "github.com/fusegraph/fusegraph/internal/plan"

// Clone is l.Clone.
func Clone(l *plan.Loop) *plan.Loop { return l.Clone() }

// Views is l.Views.
func Views(l *plan.Loop) []*plan.View { return l.Views() }
