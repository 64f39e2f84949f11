package kernel

// Variant is one of several recipes for the same work, for the tuner to time.
type Variant struct {
	// Name tells it from the others, and is stored as the result of tuning. It
	// should mean the same for work of a slightly different size.
	Name   string
	Recipe Recipe
}
