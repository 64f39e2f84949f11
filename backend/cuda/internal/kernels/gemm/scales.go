package gemm

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// The scales of MXFP8: see csrc/sm90/gemm_scales.cuh.
const (
	stepBlocks  = rowBytes / plan.Block
	scaleStages = 3
)

func (c config) scaleBytes() int {
	if !c.scaled {
		return 0
	}
	return scaleStages * stepBlocks * (c.tileM + c.width) * 4
}

// scalesSource defines the members of Cfg that fetch scales.
func (p *problem) scalesSource() string {
	if !p.Scaled() {
		return ""
	}
	var b strings.Builder
	blocks := codegen.CeilDiv(p.K, plan.Block)
	for i, m := range p.Scales() {
		name := [...]string{"ScaleA", "ScaleB", "ScaleB2"}[i]
		if m == nil {
			fmt.Fprintf(&b, "  using %s = NoScales;\n", name)
			continue
		}
		v := m.View
		if i > 0 {
			v = v.Transpose()
		}
		whole := blocks%stepBlocks == 0 && codegen.Run(v, stepBlocks, m.Batch...) == stepBlocks
		fmt.Fprintf(&b, `  struct %s {
    using Index = %s;
    static FG_INLINE u32 fetch(const u8* base, Index batch, Index mn, u32 first) {
      return fetch_scales<%t, %d>(base, first, [=](Index block) { return Index(%d) + %s + %s + %s; });
    }
  };
`, name, codegen.IndexType(codegen.Wide(v, m.Batch...)), whole, blocks,
			v.Offset, codegen.Offset(m.Batch, "batch"), codegen.Offset(v.Rows, "mn"), codegen.Offset(v.Cols, "block"))
	}
	return b.String()
}

// bindScales adds the scales' parameters to sig, and returns their braced list.
func (p *problem) bindScales(sig *codegen.Signature) string {
	var names []string
	for _, m := range p.Scales() {
		name := "nullptr"
		if m != nil {
			name = sig.Add(codegen.Param{Type: "const u8*", Name: "scales", Arg: kernel.At(m.Buffer, 0)})
		}
		names = append(names, name)
	}
	return codegen.Braces(names...)
}
