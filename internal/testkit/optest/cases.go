package optest

import (
	"slices"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// Cases returns the whole table.
func Cases() []Case {
	return slices.Concat(unaryCases(), binaryCases(), matmulCases(), reductionCases(), shapeCases(),
		layerCases(), imageCases(), lossCases(), nnCases(), classifierCases(), linearCases(), userCases())
}

type (
	node   = *G.Node
	unary  = func(node) (node, error)
	binary = func(a, b node) (node, error)
	build  = func(*Kit) (node, error)
)

var must = G.Must

func reshape(x node, shape ...int) node { return must(G.Reshape(x, shape)) }

func unaryCases() (cases []Case) {
	add := func(name string, f unary, input func(*Kit, ...int) node, fault Fault) {
		cases = append(cases, Case{Name: name, Stock: fault, Build: func(k *Kit) (node, error) { return f(input(k, 3, 5)) }})
	}
	signed, positive, flat := (*Kit).Var, (*Kit).Positive, (*Kit).Data
	add("Abs", G.Abs, signed, None)
	add("Sign", G.Sign, flat, None)
	add("Ceil", G.Ceil, flat, None)
	add("Floor", G.Floor, flat, None)
	add("Sin", G.Sin, signed, None)
	add("Cos", G.Cos, signed, None)
	add("Exp", G.Exp, signed, None)
	add("Expm1", G.Expm1, signed, None)
	add("Log", G.Log, positive, None)
	add("Log2", G.Log2, positive, WrongGradient)
	add("Log1p", G.Log1p, positive, None)
	add("Neg", G.Neg, signed, None)
	add("Square", G.Square, signed, None)
	add("Cube", G.Cube, signed, None)
	add("Sqrt", G.Sqrt, positive, None)
	add("Inverse", G.Inverse, positive, None)
	add("InverseSqrt", G.InverseSqrt, positive, WrongGradient)
	add("Tanh", G.Tanh, signed, None)
	add("Sigmoid", G.Sigmoid, signed, None)
	add("Softplus", G.Softplus, signed, None)
	add("Mish", G.Mish, signed, None)
	add("Rectify", G.Rectify, signed, None)
	add("LeakyRelu", func(x node) (node, error) { return G.LeakyRelu(x, 0.25) }, signed, None)
	add("Log of a sigmoid", func(x node) (node, error) { return G.Log(must(G.Sigmoid(x))) }, signed, None)
	add("Neg of a difference", func(x node) (node, error) { return G.Neg(must(G.Sub(x, must(G.Cos(x))))) }, signed, None)
	return append(cases,
		Case{Name: "Tanh of a scalar", Build: func(k *Kit) (node, error) { return G.Tanh(k.Var()) }},
		Case{
			Name: "ConvType to float64 and back", Stock: Crashes,
			Build: func(k *Kit) (node, error) {
				return G.ConvType(must(G.Sin(must(G.ConvType(k.Var(5), k.Dtype, G.Float64)))), G.Float64, k.Dtype)
			},
			Reference: func(k *Kit) (node, error) { return G.Sin(k.Var(5)) },
		},
		Case{Name: "ConvType to Int and back", Build: func(k *Kit) (node, error) {
			whole := must(G.ConvType(must(G.Mul(k.Data(7), k.Const(8))), k.Dtype, G.Int))
			return G.ConvType(must(G.Add(whole, k.Ints([]float64{1, 2, 3, 4, 5, 6, 7}, 7))), G.Int, k.Dtype)
		}},
	)
}

func binaryCases() (cases []Case) {
	add := func(name string, b build) { cases = append(cases, Case{Name: name, Build: b}) }
	type broadcasting = func(a, b node, left, right []byte) (node, error)
	for _, op := range []struct {
		name      string
		plain     binary
		broadcast broadcasting
	}{
		{"Add", G.Add, G.BroadcastAdd}, {"Sub", G.Sub, G.BroadcastSub}, {"Pow", G.Pow, G.BroadcastPow},
		{"HadamardProd", G.HadamardProd, G.BroadcastHadamardProd}, {"HadamardDiv", G.HadamardDiv, G.BroadcastHadamardDiv},
	} {
		add(op.name, func(k *Kit) (node, error) { return op.plain(k.Positive(3, 5), k.Positive(3, 5)) })
		add(op.name+" of a scalar", func(k *Kit) (node, error) { return op.plain(k.Positive(), k.Positive(4)) })
		add(op.name+" by a scalar", func(k *Kit) (node, error) { return op.plain(k.Positive(2, 3), k.Positive()) })
		add("Broadcast"+op.name, func(k *Kit) (node, error) {
			return op.broadcast(k.Positive(3, 1), k.Positive(1, 5), []byte{1}, []byte{0})
		})
	}
	for _, op := range []struct {
		name      string
		plain     func(a, b node, same bool) (node, error)
		broadcast func(a, b node, same bool, left, right []byte) (node, error)
	}{
		{"Lt", G.Lt, G.BroadcastLt}, {"Gt", G.Gt, G.BroadcastGt}, {"Lte", G.Lte, G.BroadcastLte},
		{"Gte", G.Gte, G.BroadcastGte}, {"Eq", G.Eq, G.BroadcastEq}, {"Ne", G.Ne, G.BroadcastNe},
	} {
		left := func(k *Kit) node { return k.Given([]float64{1, 2, 3, 3, 2, 1}, 2, 3) }
		add(op.name+" as Bool", func(k *Kit) (node, error) {
			return op.plain(left(k), k.Given([]float64{2, 2, 2, 0, 5, 1}, 2, 3), false)
		})
		cases = append(cases, Case{Name: "Broadcast" + op.name, Flat: true, Build: func(k *Kit) (node, error) {
			return G.HadamardProd(must(op.broadcast(left(k), k.Given([]float64{2, 2, 1}, 3), true, nil, []byte{0})), k.Var(2, 3))
		}})
	}
	add("Add of a vector and a row", func(k *Kit) (node, error) { return G.Add(k.Data(4), k.Data(1, 4)) })
	add("Pow by a constant", func(k *Kit) (node, error) { return G.Pow(k.Var(6), k.Const(3)) })
	add("Pow of a sigmoid", func(k *Kit) (node, error) { return G.Pow(must(G.Sigmoid(k.Var(6))), must(G.Exp(k.Var(6)))) })
	add("HadamardProd of one operand twice", func(k *Kit) (node, error) { x := k.Var(4); return G.HadamardProd(x, x) })
	add("Div", func(k *Kit) (node, error) { return G.Div(k.Var(2, 3), k.Positive(2, 3)) })
	add("MinBetween", func(k *Kit) (node, error) { return G.MinBetween(k.Var(3, 5), k.Var(3, 5)) })
	add("MaxBetween", func(k *Kit) (node, error) { return G.MaxBetween(k.Var(3, 5), k.Var(3, 5)) })
	add("ReduceAdd", func(k *Kit) (node, error) { return G.ReduceAdd(G.Nodes{k.Var(4), k.Var(4), k.Var(4)}) })
	add("ReduceMul", func(k *Kit) (node, error) { return G.ReduceMul(G.Nodes{k.Var(), k.Var(2, 3), k.Var(3, 2)}) })
	add("Auto", func(k *Kit) (node, error) { return G.Auto(G.BroadcastAdd, k.Var(2, 3, 4), k.Var(1, 3, 1)) })
	add("Broadcast", func(k *Kit) (node, error) {
		a, b, err := G.Broadcast(k.Var(2, 3), k.Var(2), G.NewBroadcastPattern(nil, []byte{1}))
		return G.Sub(must(a, err), b)
	})
	return append(cases, Case{Name: "BroadcastAdd along axis 2 of 4", Stock: WrongGradient, Build: func(k *Kit) (node, error) {
		return G.BroadcastAdd(k.Var(2, 3, 4, 5), k.Var(2, 3, 1, 5), nil, []byte{2})
	}})
}

func matmulCases() []Case {
	of := func(f binary, a, b []int) build {
		return func(k *Kit) (node, error) { return f(k.Var(a...), k.Var(b...)) }
	}
	batched := func(transposes ...bool) binary {
		return func(a, b node) (node, error) { return G.BatchedMatMul(a, b, transposes...) }
	}
	contract := func(aAxes, bAxes []int) binary {
		return func(a, b node) (node, error) { return G.Tensordot(aAxes, bAxes, a, b) }
	}
	type s = []int
	return []Case{
		{Name: "Mul", Build: of(G.Mul, s{3, 4}, s{4, 5})},
		{Name: "Mul of a matrix and a vector", Build: of(G.Mul, s{3, 4}, s{4})},
		{Name: "Mul of a vector and a matrix", Build: of(G.Mul, s{3}, s{3, 4})},
		{Name: "Mul of vectors", Build: of(G.Mul, s{5}, s{5})},
		{Name: "Mul of a row", Build: of(G.Mul, s{1, 4}, s{4, 3})},
		{Name: "OuterProd", Build: of(G.OuterProd, s{4}, s{4}), Stock: WrongGradient},
		{Name: "BatchedMatMul", Build: of(batched(), s{2, 3, 4}, s{2, 4, 5})},
		{Name: "BatchedMatMul with A transposed", Build: of(batched(true), s{2, 4, 3}, s{2, 4, 5})},
		{Name: "BatchedMatMul with B transposed", Build: of(batched(false, true), s{2, 2, 3, 4}, s{2, 2, 5, 4})},
		{Name: "BatchedMatMul with both transposed", Build: of(batched(true, true), s{2, 4, 3}, s{2, 5, 4})},
		{Name: "Tensordot", Build: of(contract(s{1}, s{0}), s{2, 3, 4}, s{3, 5})},
		{Name: "Tensordot over two axes", Build: of(contract(s{2, 0}, s{0, 1}), s{2, 3, 4}, s{4, 2, 5})},
	}
}

func reductionCases() (cases []Case) {
	for _, op := range []struct {
		name string
		f    func(node, ...int) (node, error)
	}{{"Sum", G.Sum}, {"Mean", G.Mean}, {"Max", G.Max}} {
		cases = append(cases,
			Case{Name: op.name, Build: func(k *Kit) (node, error) { return op.f(k.Var(3, 4)) }},
			Case{Name: op.name + " of rows", Build: func(k *Kit) (node, error) { return op.f(k.Var(3, 4), 1) }},
			Case{Name: op.name + " over two axes", Build: func(k *Kit) (node, error) { return op.f(k.Var(2, 3, 4), 0, 2) }},
			Case{
				Name: op.name + " along axis 2 of 4", Stock: WrongValue,
				Build:     func(k *Kit) (node, error) { return op.f(k.Var(2, 3, 4, 5), 2) },
				Reference: func(k *Kit) (node, error) { return op.f(must(G.Transpose(k.Var(2, 3, 4, 5), 0, 1, 3, 2)), 3) },
			})
	}
	return append(cases,
		Case{Name: "Norm", Build: func(k *Kit) (node, error) { return G.Norm(k.Var(3, 4), 1, 2) }},
		Case{Name: "Norm of order 4", Build: func(k *Kit) (node, error) { return G.Norm(k.Var(3, 4), 0, 4) }},
		Case{
			Name: "Norm of order 1", Stock: WrongValue, Build: func(k *Kit) (node, error) { return G.Norm(k.Var(3, 4), 0, 1) },
			Reference: func(k *Kit) (node, error) { return G.Sum(must(G.Abs(k.Var(3, 4))), 0) },
		},
		Case{
			Name: "LogSumExp", Stock: WrongValue, Build: func(k *Kit) (node, error) { return G.LogSumExp(k.Var(5), 0) },
			Reference: func(k *Kit) (node, error) { return G.Log(sumOf(must(G.Exp(k.Var(5))))) },
		},
		Case{Name: "SizeOf", Flat: true, Build: func(k *Kit) (node, error) { return G.Mul(must(G.SizeOf(1, k.Data(2, 7))), k.Var(3)) }},
		Case{Name: "KeepDims", Build: func(k *Kit) (node, error) {
			return G.KeepDims(k.Var(3, 4), false, func(x node) (node, error) { return G.Sum(x, 1) })
		}},
	)
}

func shapeCases() []Case {
	slice := func(ranges ...tensor.Slice) build {
		return func(k *Kit) (node, error) { return G.Slice(k.Var(4, 6, 3), ranges...) }
	}
	indices := func(k *Kit) node { return k.Ints([]float64{2, 0, 2, 1, 2}, 5) }
	return []Case{
		{Name: "Reshape", Build: func(k *Kit) (node, error) { return G.Reshape(k.Var(2, 6), tensor.Shape{3, -1, 2}) }},
		{Name: "Ravel", Build: func(k *Kit) (node, error) { return G.Ravel(k.Var(2, 3)) }},
		{Name: "Transpose", Build: func(k *Kit) (node, error) { return G.Transpose(k.Var(2, 3, 4), 1, 2, 0) }},
		{Name: "Slice", Build: slice(G.S(1, 3), nil, G.S(1, 3))},
		{Name: "Slice of one index", Build: slice(nil, G.S(4))},
		{Name: "Slice with a step", Build: slice(G.S(0, 4, 2), G.S(0, 6, 3))},
		{Name: "Slice of one element", Build: slice(G.S(3), G.S(1), G.S(2))},
		{Name: "Concat", Build: func(k *Kit) (node, error) { return G.Concat(1, k.Var(2, 3), k.Var(2, 1), k.Var(2, 2)) }},
		{Name: "Concat of 256 columns", Stock: WrongGradient, Build: func(k *Kit) (node, error) {
			return G.Concat(1, k.Var(2, 256), k.Var(2, 256))
		}},
		{Name: "Unconcat", Build: func(k *Kit) (node, error) {
			parts, err := G.Unconcat(k.Var(2, 6), 1, 2)
			return G.HadamardProd(must(parts[0], err), parts[1])
		}},
		{Name: "ByIndices", Build: func(k *Kit) (node, error) { return G.ByIndices(k.Var(3, 4), indices(k), 0) }},
		{Name: "ByIndices along axis 1", Stock: WrongGradient, Build: func(k *Kit) (node, error) {
			return G.ByIndices(k.Var(6, 3), indices(k), 1)
		}},
		{
			Name: "At", Stock: Crashes,
			Build:     func(k *Kit) (node, error) { return G.At(k.Data(3, 4), 1, 2) },
			Reference: func(k *Kit) (node, error) { return G.Slice(k.Data(3, 4), G.S(1), G.S(2)) },
		},
		{Name: "DiagFlat", Build: func(k *Kit) (node, error) { return G.DiagFlat(k.Data(2, 2)) }},
		{Name: "OneHotVector", Flat: true, Build: func(k *Kit) (node, error) {
			return G.HadamardProd(k.Var(4), G.OneHotVector(2, 4, k.Dtype))
		}},
	}
}
