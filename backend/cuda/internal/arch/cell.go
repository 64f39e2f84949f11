package arch

// CellCost is the model by which the step of a recurrence is tiled. Bytes are those of one block.
type CellCost struct {
	// LoadBytesPerCycle is the rate of its operands, and LateBytesPerCycle that of weights which find no room beside the step before.
	LoadBytesPerCycle, LateBytesPerCycle float64
	MultipliesPerCycle                   float64
	SplitsPerCycle                       float64 // of a float32 into three bf16
	// SumBytesPerCycle is the rate at which warps' sums are added, and ExchangeBytesPerCycle that at which a cluster's are.
	SumBytesPerCycle, ExchangeBytesPerCycle float64
	BlockCycles                             float64 // that each block adds to a launch
	// Beyond so many multiply-adds, of 16 bits and of 32, a GEMM and a loop are faster in spite of their second launch.
	Most16, Most32 int
	// StrandedSMs is the number of SMs that clusters of 1, 2, 4 and 8 blocks may leave idle.
	StrandedSMs [4]int
}

// h100Cell is fitted on an H200, to steps that follow one another in a CUDA graph.
var h100Cell = CellCost{
	LoadBytesPerCycle: 60, LateBytesPerCycle: 46, MultipliesPerCycle: 2250, SplitsPerCycle: 9.4,
	SumBytesPerCycle: 41, ExchangeBytesPerCycle: 15, BlockCycles: 10.8, StrandedSMs: [...]int{0, 0, 12, 20},
	Most16: 400e6, Most32: 160e6,
}
