package arch

// AttentionCost holds the constants of the attention cost models. Times are in an SM's cycles.
type AttentionCost struct {
	// The forward kernel, for one warpgroup and one tile of keys.
	IssueCycles       float64 // starting the QK and PV GEMMs
	QReloadShare      float64 // the QK GEMM slows to this plus QReloadKeys/keys if it reads Q from shared memory
	QReloadKeys       float64
	SoftmaxPerKey     float64
	ModifierPerKey    float64 // a bias or a score function
	DropoutPerKey     float64
	PromotePerColumn  float64 // adding FP8 accumulators into float32
	SlicedPVShare     float64 // of the PV GEMM, which a sliced softmax waits for
	SoftmaxShare      float64 // of the softmax's time, in which no other warpgroup's can issue
	SoftmaxPerStep    float64
	Contention        float64 // the share of the shorter of the GEMMs and the softmax that the longer does not hide, unless four warpgroups take turns
	ChainPVShare      float64 // of the PV GEMM, which lies on a warpgroup's own chain of work
	ChainPerStep      float64
	LoadBytesPerCycle float64 // of keys and values, into one SM

	// The forward kernel, for one work item.
	PerItem     float64
	DirectStore float64 // more, if the output is not staged for TMA

	// The backward kernel.
	GradPerStep      float64 // the softmax and the waits that the GEMMs do not hide
	GradPerJob       float64 // filling the pipeline, and storing dK and dV
	GradPerReduction float64 // reducing dK and dV across jobs
	GradDrainSteps   float64 // the first loads and the last dQ, which nothing hides

	// The rest are thresholds: they shape a kernel, and are no terms of an estimate.

	// L2Share is the part of L2 that keys and values in use may fill. Each half of
	// the cache keeps its own copy, and queries and outputs pass through.
	L2Share          float64 `fit:"-"`
	GradRunTiles     float64 `fit:"-"` // consecutive key tiles that start together, and so share queries in L2
	GradDiscardBand  float64 `fit:"-"` // the width of a band below which L2 drops dQ's accumulators once they are read
	GradL2Share      float64 `fit:"-"` // the part of L2 that a section's queries and their gradients may fill
	GradMinSection   float64 `fit:"-"` // with fewer heads, too many of each one's jobs would run at once
	DecodeMaxQueries float64 `fit:"-"` // beyond these two, the taller tiles of the flash kernels pay
	DecodeMaxRows    float64 `fit:"-"` // the queries of all heads that share a KV head
	DecodeMinKeys    float64 `fit:"-"` // with several queries and fewer keys, there is nothing to split
	DecodeMaxSplits  float64 `fit:"-"` // bounds the combining kernel's serial work
	DecodeWaves      float64 `fit:"-"` // blocks for each SM where lengths may differ, so that short sequences make room for long ones
}

var h100Attention = AttentionCost{
	IssueCycles:       40,
	QReloadShare:      0.5,
	QReloadKeys:       40,
	SoftmaxPerKey:     11,
	ModifierPerKey:    10,
	DropoutPerKey:     18,
	PromotePerColumn:  1,
	SlicedPVShare:     0.6,
	SoftmaxShare:      0.47,
	SoftmaxPerStep:    150,
	Contention:        0.15,
	ChainPVShare:      0.4,
	ChainPerStep:      350,
	LoadBytesPerCycle: 48,

	PerItem:     1500,
	DirectStore: 1400,

	GradPerStep:      700,
	GradPerJob:       3000,
	GradPerReduction: 9000,
	GradDrainSteps:   1.5,

	L2Share:          0.32,
	GradRunTiles:     32,
	GradDiscardBand:  512,
	GradL2Share:      0.55,
	GradMinSection:   32,
	DecodeMaxQueries: 16,
	DecodeMaxRows:    64,
	DecodeMinKeys:    256,
	DecodeMaxSplits:  128,
	DecodeWaves:      4,
}
