package graph

// Op names an operation.
type Op string
