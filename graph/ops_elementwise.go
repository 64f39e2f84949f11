package graph

// Elementwise ops take operands of one floating-point type and shape.
// Comparisons give 1 or 0 in that type.
const (
	Neg      Op = "neg"
	Abs      Op = "abs"
	Sign     Op = "sign" // -1, 0 or 1
	Ceil     Op = "ceil"
	Floor    Op = "floor"
	Sin      Op = "sin"
	Cos      Op = "cos"
	Exp      Op = "exp"
	Expm1    Op = "expm1"
	Log      Op = "log"
	Log2     Op = "log2"
	Log1p    Op = "log1p"
	Sqrt     Op = "sqrt"
	Rsqrt    Op = "rsqrt"
	Tanh     Op = "tanh"
	Sigmoid  Op = "sigmoid"
	Softplus Op = "softplus"
	Erf      Op = "erf"

	Add Op = "add"
	Sub Op = "sub"
	Mul Op = "mul"
	Div Op = "div"
	Pow Op = "pow"
	Max Op = "max" // NaN if either operand is
	Min Op = "min" // NaN if either operand is
	Lt  Op = "lt"
	Le  Op = "le"
	Gt  Op = "gt"
	Ge  Op = "ge"
	Eq  Op = "eq"
	Ne  Op = "ne"

	Select Op = "select" // the second operand where the first is not 0, else the third
)
