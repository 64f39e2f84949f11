// Package method names the solvers and their settings, apart from the code that runs them on a device.
package method

// Method is an update rule. Checkpoints store its number.
type Method uint8

const (
	Vanilla Method = iota
	Momentum
	RMSProp
	Adam
	AdamW
	AdaGrad
	BarzilaiBorwein
)

func (m Method) String() string {
	if m > BarzilaiBorwein {
		return "an unknown method"
	}
	return [...]string{"Vanilla", "Momentum", "RMSProp", "Adam", "AdamW", "AdaGrad", "Barzilai-Borwein"}[m]
}

// Settings are a solver's parameters. Zero turns L1, L2, Clip, Batch and Scale off.
type Settings struct {
	Method       Method
	Rate, Eps    float64
	Beta1, Beta2 float64 // Momentum's momentum is Beta1, and RMSProp's decay is Beta2
	WeightDecay  float64 // AdamW
	L1, L2       float64
	Clip, Batch  float64
	Scale        float64 // of the gradient, before all else
}
