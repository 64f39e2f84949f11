package arch

// AttentionCost holds the constants of the attention cost model.
type AttentionCost struct{}

var h100Attention = AttentionCost{}
