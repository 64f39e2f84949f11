package frontend

import (
	"fmt"
	"hash"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegraph/fusegraph/internal/frontend/irop"
)

// saveVariance is an identity that follows a BatchNorm of images on Gorgonia's machines.
// Their gradient reads the batch's sum of squares even in evaluation, when it is 0, so this op puts the running one there.
type saveVariance struct {
	G.Op // the norm, for its type and shape
	norm *G.BatchNormOp
}

func (op *saveVariance) Do(in ...G.Value) (G.Value, error) {
	if a := attrsOf(op.norm); !a.bool("training") {
		_, running := op.norm.Stats()
		saved, count := a.dense("saveVariance"), in[0].Size()/running.Size()
		if err := tensor.Copy(saved, running); err != nil {
			return nil, err
		}
		for i := range saved.Size() {
			switch v := saved.Get(i).(type) {
			case float32:
				saved.Set(i, v*float32(count))
			case float64:
				saved.Set(i, v*float64(count))
			}
		}
	}
	return G.CloneValue(in[0])
}

func (*saveVariance) DiffWRT(int) []bool { return []bool{true} }

func (*saveVariance) SymDiff(_ G.Nodes, _, grad *G.Node) (G.Nodes, error) { return G.Nodes{grad}, nil }

func (*saveVariance) String() string { return "save variance" }

func (op *saveVariance) WriteHash(h hash.Hash) { _, _ = fmt.Fprint(h, op) }

func (op *saveVariance) Hashcode() uint32 { return irop.Hash(op) }
