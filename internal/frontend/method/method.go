// Package method names the solvers and their settings, apart from the code that runs them on a device.
package method

// Method is an update rule.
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

// Settings are a solver's parameters. Zero turns L1, L2, Clip and Batch off.
type Settings struct {
	Method       Method
	Rate, Eps    float64
	Beta1, Beta2 float64 // Momentum's momentum is Beta1, and RMSProp's decay is Beta2
	WeightDecay  float64 // AdamW
	L1, L2       float64
	Clip, Batch  float64
}
