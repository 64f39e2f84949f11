package arch

// LoopCost holds the measured thresholds by which a loop's work is shared among threads.
type LoopCost struct {
	// FlightBytes is what each thread should be loading at any time. An H100
	// needs about 20 KiB in flight on each SM to reach its bandwidth.
	FlightBytes int
	// BusyThreads on each SM are enough to hide that latency. Smaller loops give each thread less to do instead.
	BusyThreads int
	// AmaxElements make a block's work long enough to hide the atomics that publish its amax.
	AmaxElements int
	// ShortColumn is the most rows that one block sums alone. A second launch costs about as long as that takes.
	ShortColumn int
	// Rows that are read several times gain by one block to an SM, if those blocks' rows fill such a share of L2.
	LeastRereadShare, MostRereadShare float64
}

// h100Loop is measured on an H100 SXM.
var h100Loop = LoopCost{
	LeastRereadShare: 0.45, MostRereadShare: 0.7,
	FlightBytes: 64, BusyThreads: 1024, AmaxElements: 8192, ShortColumn: 2048,
}
