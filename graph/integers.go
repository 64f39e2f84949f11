package graph

import (
	"errors"
	"fmt"
	"math"
)

// ErrDivisionByZero fails a run that divides an integer by 0, or raises 0 to a negative power.
var ErrDivisionByZero = errors.New("integer division by zero")

// integerOps holds the elementwise ops that take integers. They wrap as Go's do.
var integerOps = map[Op]func(x, y, z int64) int64{
	Neg:  func(x, _, _ int64) int64 { return -x },
	Abs:  func(x, _, _ int64) int64 { return max(x, -x) },
	Sign: func(x, _, _ int64) int64 { return max(-1, min(x, 1)) },
	Add:  func(x, y, _ int64) int64 { return x + y },
	Sub:  func(x, y, _ int64) int64 { return x - y },
	Mul:  func(x, y, _ int64) int64 { return x * y },
	Div:  quotient,
	Pow:  power,
	Max:  func(x, y, _ int64) int64 { return max(x, y) },
	Min:  func(x, y, _ int64) int64 { return min(x, y) },
	Lt:   func(x, y, _ int64) int64 { return int64(truth(x < y)) },
	Le:   func(x, y, _ int64) int64 { return int64(truth(x <= y)) },
	Gt:   func(x, y, _ int64) int64 { return int64(truth(x > y)) },
	Ge:   func(x, y, _ int64) int64 { return int64(truth(x >= y)) },
	Eq:   func(x, y, _ int64) int64 { return int64(truth(x == y)) },
	Ne:   func(x, y, _ int64) int64 { return int64(truth(x != y)) },
	Select: func(cond, x, y int64) int64 {
		if cond != 0 {
			return x
		}
		return y
	},
}

// Integer is Scalar for integers, or nil if op takes none. An I32 result is the low
// half of this one. Where the run must fail with ErrDivisionByZero it gives 0.
func (op Op) Integer() func(x, y, z int64) int64 { return integerOps[op] }

func quotient(x, y, _ int64) int64 {
	if y == 0 {
		return 0
	}
	return x / y
}

// power truncates the fraction that a negative exponent gives.
func power(x, y, _ int64) int64 {
	if y < 0 && x != 1 && x != -1 {
		return 0
	}
	result := int64(1)
	for n := uint64(y); n != 0; n, x = n/2, x*x {
		if n%2 == 1 {
			result *= x
		}
	}
	return result
}

// Truncate converts x to an integer type. NaN and what does not fit, which Go leaves
// to the processor, give the least value, as on amd64. That is never a valid index.
func Truncate[T int32 | int64](x float64) T {
	least := T(math.MinInt32)
	if least-1 < least {
		least *= -2 * least // T has 64 bits
	}
	if x >= float64(least) && x < -float64(least) {
		return T(x)
	}
	return least
}

// sameNumbers is sameFloat for an op that takes integers too.
func sameNumbers(in []Type, _ *Attrs) ([]Type, error) {
	for _, t := range in {
		if t.DType == Bool || !t.Equal(in[0]) {
			return nil, fmt.Errorf("want floating-point or integer operands of one type, got %v", in)
		}
	}
	return in[:1], nil
}

// elementwiseRule returns the shape rule of an elementwise op.
func elementwiseRule(op Op) func([]Type, *Attrs) ([]Type, error) {
	if integerOps[op] != nil {
		return sameNumbers
	}
	return sameFloat
}
