package mesh

// Label names one of an op's loops, as a letter does in an einsum.
type Label int

// Whole is the label of a factor that the op must see all of.
const Whole Label = 0

// Factor is one mode of a tensor's row-major position. It need not be an axis
// of the tensor: the heads of grouped attention are two factors, and all of an
// elementwise operand is one.
type Factor struct {
	Label Label
	Size  int
	// Ratio, if set, is the one that a stripe of this tensor has when one mesh axis splits the label into runs.
	// The label cannot be split in any other way.
	Ratio Ratio
}

// Rule says how an op can be split. Ranks may divide any label but Whole among
// them, and each then runs the op on its share of the tensors that have the label,
// and on all of the others. A result that lacks the label is then a partial sum.
type Rule struct {
	// In and Out factor each operand and result, outermost first. A label has one
	// size, and stands at most once in a tensor.
	In, Out [][]Factor
	// Max makes partial results combine by their maximum.
	Max bool
	// Range, unless it is Whole, is a label of which each rank needs one unbroken range.
	Range Label
	// Refusal, if set, is the error for a first operand that is split in a way
	// that the labels do not allow. Otherwise such an operand is gathered.
	Refusal string
}
