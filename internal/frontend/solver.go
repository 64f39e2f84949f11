package frontend

import (
	"fmt"
	"reflect"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/internal/frontend/method"
)

// SolverSettings reads the parameters of one of Gorgonia's solvers.
func SolverSettings(s G.Solver) (settings method.Settings, err error) {
	defer contain(&err, "reading the solver")
	a := attrs{reflect.Indirect(reflect.ValueOf(s))}
	switch s.(type) {
	case *G.VanillaSolver:
		settings = method.Settings{Method: method.Vanilla, Rate: a.float("eta")}
	case *G.Momentum:
		settings = method.Settings{Method: method.Momentum, Rate: a.float("eta"), Beta1: a.float("momentum")}
	case *G.RMSPropSolver:
		settings = method.Settings{Method: method.RMSProp, Rate: a.float("eta"), Eps: a.float("eps"), Beta2: a.float("decay")}
	case *G.AdamSolver:
		settings = method.Settings{
			Method: method.Adam, Rate: a.float("eta"), Eps: a.float("eps"), Beta1: a.float("beta1"), Beta2: a.float("beta2"),
		}
	case *G.AdamW:
		settings = method.Settings{ // its epsilon is the Latin ɛ; the Greek ε is never used
			Method: method.AdamW, Rate: a.float("η"), Eps: a.float("ɛ"), Beta1: a.float("β1"), Beta2: a.float("β2"),
			WeightDecay: a.float("λ"),
		}
	case *G.BarzilaiBorweinSolver:
		settings = method.Settings{Method: method.BarzilaiBorwein, Rate: a.float("eta")}
	default:
		return settings, fmt.Errorf("a %T has no settings that an option can reach", s)
	}
	optional := func(flag, name string) float64 {
		if a.bool(flag) {
			return a.float(name)
		}
		return 0
	}
	if settings.Clip = optional("useClip", "clip"); settings.Method == method.BarzilaiBorwein {
		return settings, nil
	}
	if settings.L2 = optional("useL2Reg", "l2reg"); settings.Method != method.RMSProp {
		settings.L1, settings.Batch = optional("useL1Reg", "l1reg"), a.float("batch")
	}
	return settings, nil
}
