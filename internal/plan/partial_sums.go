package plan

// PartialSummer is a Target that sums columns in parts, and then needs a launch to total those.
// It also runs the two loops of SplitColumnSums as steps of their own.
type PartialSummer interface {
	// PartialSums is the number of parts that suits l.
	PartialSums(l *Loop) int
}

// SumParts is the number of rows that each of l's column sums fills: 1 unless SplitColumnSums has made l.
func (l *Loop) SumParts() int {
	parts := 1
	for _, k := range l.StoresOf(ColumnSum) {
		if rows := l.Stores[k].View.Rows; !rows.Fixed() {
			parts = rows.Len()
		}
	}
	return parts
}
