package graph

// Norms over Attrs.Axes, with Attrs.Value added to the mean square. They exist for their
// gradients, whose sums are independent of each other, where those of their parts are not.
const (
	// Standardize is the RMSNormalize of x less its mean.
	Standardize Op = "standardize"
	// RMSNormalize divides x by the root of its mean square.
	RMSNormalize Op = "rms_normalize"
)

// Mean averages x over some axes, which keep size 1.
func (b *Builder) Mean(x *Value, axes ...int) *Value {
	sum := b.Reduce(ReduceSum, x, axes...)
	return b.Scalar(Mul, sum, float64(sum.Len())/float64(x.Len()))
}

// centred is x, less its mean if the norm n takes that off.
func (b *Builder) centred(n *Node, x *Value) *Value {
	if n.Op == RMSNormalize {
		return x
	}
	return b.Op(Sub, x, b.Broadcast(b.Mean(x, n.Axes...), x.Shape))
}

// normalized returns the result of the norm n, and the factor that gives it.
func (b *Builder) normalized(n *Node) (y, factor *Value) {
	x := b.centred(n, n.In[0])
	factor = b.Broadcast(b.Op(Rsqrt, b.Scalar(Add, b.Mean(b.square(x), n.Axes...), n.Value)), x.Shape)
	return b.Op(Mul, x, factor), factor
}

func init() {
	for _, op := range []Op{Standardize, RMSNormalize} {
		defs[op] = &def{
			class: Composite, arity: 1, attrs: "axes value",
			infer: func(in []Type, a *Attrs) ([]Type, error) {
				if err := checkAxes(in[0], a.Axes, 0); err != nil {
					return nil, err
				}
				return sameFloat(in, a)
			},
			decompose: func(b *Builder, n *Node) []*Value {
				y, _ := b.normalized(n)
				return []*Value{y}
			},
			grad: unary(func(b *Builder, n *Node, dy *Value) *Value {
				y, factor := b.normalized(n)
				along := b.Op(Mul, y, b.Broadcast(b.Mean(b.Op(Mul, dy, y), n.Axes...), y.Shape))
				return b.Op(Mul, b.Op(Sub, b.centred(n, dy), along), factor)
			}),
		}
	}
}
