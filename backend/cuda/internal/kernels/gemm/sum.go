package gemm

import (
	"errors"
	"fmt"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
)

// The sum of an operand: see csrc/sm90/gemm_sum.cuh.
const (
	spareWarps = warpgroupWarps - 1
	stripCols  = 32
)

// checkSum says why the kernel cannot sum p's operand, if it is to.
func (p *problem) checkSum() error {
	switch {
	case p.Sum == nil:
		return nil
	case !sixteenBit(p.A.Buffer.DType) || p.Batch > 1 || len(p.b) > 1:
		return errors.New("only a single GEMM in 16 bits sums an operand")
	case p.epilogue.norms:
		return errors.New("a GEMM with a norm sums no operand")
	case p.Sum.OfA && p.a.kMajor || !p.Sum.OfA && p.b[0].kMajor:
		return errors.New("the operand to be summed is contiguous along K")
	}
	return nil
}

// holdsSum reports whether the tiles that load the same part of the summed operand have a spare warp for each strip of it.
func (p *problem) holdsSum(c config) bool {
	if !c.sums {
		return true
	}
	strips, sharers := c.width/stripCols, codegen.RoundUp(codegen.CeilDiv(p.M, c.tileM), c.clusterM)
	if p.Sum.OfA {
		strips, sharers = c.tileM/stripCols, codegen.RoundUp(codegen.CeilDiv(p.N, c.width), c.clusterN)
	}
	alone := p.jointScale == 1 // the members of a joined launch have no counters
	return strips <= spareWarps*sharers && (c.parts() == 1 || alone && p.counters(c) <= maxCounters)
}

// sumSource defines the members of Cfg that describe the sum.
func (p *problem) sumSource() string {
	const form = "  static constexpr Summed kSummed = Summed::k%s;\n"
	if p.Sum == nil {
		return fmt.Sprintf(form, "None")
	}
	operand := "B"
	if p.Sum.OfA {
		operand = "A"
	}
	return fmt.Sprintf(form+"  using Sum = %s;\n", operand, codegen.Type(p.Sum.Buffer.DType))
}
