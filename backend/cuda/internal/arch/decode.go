package arch

// DecodeCost shapes split-KV attention.
type DecodeCost struct {
	// ShortTiles is the most tiles of keys that are left whole where there is a block for every SM without splitting them.
	ShortTiles int
	// LastBlockBytes is the most partial results that one block merges faster than a launch would.
	LastBlockBytes int
	// PrefetchBytes of a cache are asked into L2 while the prior kernel runs.
	PrefetchBytes int
}

var h100Decode = DecodeCost{ShortTiles: 16, LastBlockBytes: 64 << 10, PrefetchBytes: 8 << 20}
