// Package arch describes GPU architectures: what their instructions can do, how
// much fits in them, and how fast they are. No other package knows a card by name.
package arch

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Arch is all that kernel families know of a card.
type Arch struct {
	Name string // NVRTC's, such as "sm_90a" or "sm_80"
	Features
	Limits
	Rates
	// The constants that each cost model was fitted with.
	GEMM      GEMMCost
	Attention AttentionCost
}

// Features are the instructions that kernels may use beyond those of sm_80.
type Features struct {
	WGMMA bool // warpgroup MMA, with the TMA and clusters that feed it, and FP8 operands
	PDL   bool // programmatic dependent launch
}

// Limits are a card's sizes.
type Limits struct {
	SMs         int
	SharedBytes int // the most shared memory that one block may have
	L2Bytes     int
}

// Rates are for an SM's cycle. Only an H100 SXM's are measured, and they stand in for those of other cards.
type Rates struct {
	FlopsPerCycle     float64 // of one SM's tensor cores, in 16 bits
	DRAMBytesPerCycle float64
}

var h100Rates = Rates{FlopsPerCycle: 4096, DRAMBytesPerCycle: 1750}

// typical holds the card that stands for each architecture.
var typical = map[string]Limits{
	"sm_80":  {108, 163 << 10, 40 << 20},  // A100
	"sm_86":  {82, 99 << 10, 6 << 20},     // RTX 3090
	"sm_89":  {128, 99 << 10, 72 << 20},   // RTX 4090
	"sm_90":  {132, 227 << 10, 50 << 20},  // H100, on the portable path
	"sm_90a": {132, 227 << 10, 50 << 20},  // H100
	"sm_100": {148, 227 << 10, 126 << 20}, // B200
	"sm_120": {170, 99 << 10, 96 << 20},   // RTX 5090
}

// Named describes a typical card of an architecture.
func Named(name string) (Arch, error) {
	limits, ok := typical[name]
	if !ok {
		return Arch{}, fmt.Errorf("unknown GPU target %q; use one of %s", name, strings.Join(slices.Sorted(maps.Keys(typical)), ", "))
	}
	return describe(name, limits), nil
}

// Of describes a card by its compute capability and its own SMs and shared memory.
// If portable is set, it has only the features of sm_80.
func Of(major, minor, sms, sharedBytes int, portable bool) Arch {
	name := fmt.Sprintf("sm_%d%d", major, minor)
	if _, specific := typical[name+"a"]; specific && !portable {
		name += "a"
	}
	return describe(name, Limits{sms, sharedBytes, typical[name].L2Bytes})
}

func describe(name string, limits Limits) Arch {
	a := Arch{Name: name, Limits: limits, Rates: h100Rates, GEMM: h100GEMM, Attention: h100Attention}
	if name == "sm_90a" {
		a.Features = Features{WGMMA: true, PDL: true}
	}
	return a
}
