package arch

// GEMMCost holds the constants of the GEMM cost model.
type GEMMCost struct{}

var h100GEMM = GEMMCost{}
