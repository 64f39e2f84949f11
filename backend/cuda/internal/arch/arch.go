// Package arch describes GPU architectures: what their instructions can do, how
// much fits in them, and how fast they are. No other package knows a card by name.
package arch

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/internal/plan"
)

// Sizes that are the same on every card.
const (
	WarpSize         = 32
	WarpgroupThreads = 4 * WarpSize
	RegistersPerSM   = 1 << 16 // of 32 bits
	SectorBytes      = 32      // the unit in which memory is read and written
	MaxParamBytes    = 4096    // all the parameters of a kernel

	TMAAlign        = 16      // bytes: addresses and strides are multiples of it
	TMASwizzleBytes = 128     // the widest row of a swizzled box
	TMAMaxStride    = 1 << 39 // elements
	Im2ColMaxStride = 8       // pixels between the windows of an im2col box
	Im2ColMaxCorner = 128     // between an image's corner and that of its windows' box
	Im2ColMaxTap    = 255     // between a window's corner and a tap
	MaxBoxRows      = 256     // the longest side of a TMA box
)

// Arch is all that kernel families know of a card.
type Arch struct {
	Name string // NVRTC's, such as "sm_90a" or "sm_80"
	Features
	Limits
	Rates
	// The constants that each cost model was fitted with.
	GEMM      GEMMCost
	Skinny    SkinnyCost
	Cell      CellCost
	Attention AttentionCost
	Decode    DecodeCost
	Loop      LoopCost
	Portable  PortableCost
	FP8       plan.FP8Cost
	Block     plan.RowBlock
}

// Features are the instructions that kernels may use beyond those of sm_80.
type Features struct {
	Path  string // what users know the kernels that use them by
	WGMMA bool   // warpgroup MMA, with the TMA and clusters that feed it, and FP8 operands
	PDL   bool   // programmatic dependent launch
	// VectorAtomics add up to four float32s in one instruction.
	VectorAtomics bool
}

// Limits are a card's sizes.
type Limits struct {
	SMs         int
	SharedBytes int // the most shared memory that one block may have
	L2Bytes     int
	MaxCluster  int // the most blocks in a cluster
	// SaturatingBytes is the traffic from which one kernel fills the card.
	SaturatingBytes int
	// LibraryWorkspaceBytes is what NVIDIA recommends for cuBLASLt.
	LibraryWorkspaceBytes int
}

// Rates are a card's speeds. Only an H100 SXM's are measured, and they stand in for those of other cards.
type Rates struct {
	FlopsPerCycle     float64 // of one SM's tensor cores, in 16 bits
	DRAMBytesPerCycle float64 // in one cycle of an SM
	BusBytesPerSecond float64 // from pinned host memory
}

// PortableCost says where the portable GEMM with its epilogue beats cuBLASLt and a separate loop.
type PortableCost struct {
	// Up to ShallowK so little arithmetic goes into an element that writing and reading it once more costs more.
	ShallowK int
	// Up to ShortK, a GEMM of at most LaunchMultiplies takes less time than the loop's launch.
	ShortK, LaunchMultiplies int
}

// h100 is the card that was measured. Every other one starts as a copy of it.
var h100 = Arch{
	Limits:    Limits{MaxCluster: 8, SaturatingBytes: 32 << 20, LibraryWorkspaceBytes: 32 << 20},
	Rates:     Rates{FlopsPerCycle: 4096, DRAMBytesPerCycle: 1750, BusBytesPerSecond: 46e9},
	GEMM:      h100GEMM,
	Skinny:    h100Skinny,
	Cell:      h100Cell,
	Attention: h100Attention,
	Decode:    h100Decode,
	Loop:      h100Loop,
	Portable:  PortableCost{ShallowK: 64, ShortK: 256, LaunchMultiplies: 1 << 23},
	Block:     plan.RowBlock{Rows: 4096, Bytes: 128 << 20},
	FP8: plan.FP8Cost{
		Card: "H100", GEMM16: 760e6, GEMM8: 1250e6, GEMMInBlocks: 480e6, Attention16: 680e6, Attention8: 790e6,
		Bandwidth: 2.8e6, Launch: 2.5, RowAlignment: TMAAlign, MinHead: 128, MinQueries: 128, MinKeys: 512,
	},
}

// card is what tells architectures apart, beside their features.
type card struct{ major, sms, sharedBytes, l2Bytes int }

// typical holds the card that stands for each architecture.
var typical = map[string]card{
	"sm_80":  {8, 108, 163 << 10, 40 << 20},   // A100
	"sm_86":  {8, 82, 99 << 10, 6 << 20},      // RTX 3090
	"sm_89":  {8, 128, 99 << 10, 72 << 20},    // RTX 4090
	"sm_90":  {9, 132, 227 << 10, 50 << 20},   // H100, on the portable path
	"sm_90a": {9, 132, 227 << 10, 50 << 20},   // H100
	"sm_100": {10, 148, 227 << 10, 126 << 20}, // B200
	"sm_120": {12, 170, 99 << 10, 96 << 20},   // RTX 5090
}

// features holds the architectures that have any.
var features = map[string]Features{"sm_90a": {Path: "Hopper", WGMMA: true, PDL: true, VectorAtomics: true}}

// Named describes a typical card of an architecture.
func Named(name string) (Arch, error) {
	c, ok := typical[name]
	if !ok {
		return Arch{}, fmt.Errorf("unknown GPU target %q; use one of %s", name, strings.Join(slices.Sorted(maps.Keys(typical)), ", "))
	}
	return describe(name, c), nil
}

// Reference describes the card whose choices of precision a device with no costs of its own follows.
func Reference() Arch { return describe("sm_90a", typical["sm_90a"]) }

// Of describes a card by its compute capability and its own SMs and shared memory.
// If portable is set, it has only the features of sm_80.
func Of(major, minor, sms, sharedBytes int, portable bool) Arch {
	name := fmt.Sprintf("sm_%d%d", major, minor)
	if _, specific := typical[name+"a"]; specific && !portable {
		name += "a"
	}
	return describe(name, card{major, sms, sharedBytes, typical[name].l2Bytes})
}

func describe(name string, c card) Arch {
	a := h100
	a.Name, a.Features, a.SMs, a.SharedBytes, a.L2Bytes = name, cmp.Or(features[name], Features{Path: "portable"}), c.sms, c.sharedBytes, c.l2Bytes
	if !a.WGMMA {
		a.MaxCluster = 1
	}
	if c.major < 9 { // PCIe 4; the driver does not describe the link
		a.BusBytesPerSecond /= 2
	}
	return a
}
