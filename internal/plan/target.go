package plan

// FP8Cost is what decides where FP8 pays on a card, running this compiler's kernels.
type FP8Cost struct {
	Card string // the one that was measured
	// Emulated says that no kernel multiplies FP8 faster than 16 bits.
	Emulated bool
	// Operations in a microsecond, by the bits of the operands. MXFP8 scales every Block terms of a sum.
	GEMM16, GEMM8, GEMMInBlocks float64
	Attention16, Attention8     float64
	Bandwidth                   float64 // bytes in a microsecond
	Launch                      float64 // microseconds that one more kernel adds
	// RowAlignment is the number of bytes on which the fast kernels' rows start.
	RowAlignment int
	// With fewer of any of these, attention's time goes to its softmax and to partly hidden tiles.
	MinHead, MinQueries, MinKeys int
}
