package frontend

import (
	"fmt"
	"reflect"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/gvalue"
	"github.com/fusegraph/fusegraph/internal/solver/method"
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
	default:
		return settings, fmt.Errorf("a %T cannot run on the device: use Gorgonia's Vanilla, Momentum, RMSProp, Adam or AdamW solver", s)
	}
	optional := func(flag, name string) float64 {
		if a.bool(flag) {
			return a.float(name)
		}
		return 0
	}
	settings.L2, settings.Clip = optional("useL2Reg", "l2reg"), optional("useClip", "clip")
	if settings.Method != method.RMSProp {
		settings.L1, settings.Batch = optional("useL1Reg", "l1reg"), a.float("batch")
	}
	return settings, nil
}

// The name of this type is what a stock solver's error shows.
type gradientIsResidentUseADeviceSolverOrDownloadIt uint8

var withheld = tensor.Dtype{Type: reflect.TypeFor[gradientIsResidentUseADeviceSolverOrDownloadIt]()}

// Withhold stands in for Deliver when a gradient stays on the device. It gives the
// input a gradient that makes stock solvers fail, where they would train nothing.
// They panic on any such gradient for a scalar, so that is an error.
func (o *Output) Withhold() error {
	if _, dense := o.Node.Value().(*tensor.Dense); !dense {
		return fmt.Errorf("input %q is a scalar with a gradient, and cannot be resident: leave it out of WithResident", o.Name)
	}
	if d := dualOf(o.Node); d == nil || !isWithheld(d.grad) {
		bindGradient(o.Node, gvalue.Dense(withheld, []int{2}, make([]byte, 2)))
	}
	return nil
}

func isWithheld(grad G.Value) bool { return grad != nil && grad.Dtype() == withheld }
