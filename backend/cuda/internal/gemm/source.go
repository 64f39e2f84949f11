package gemm

import (
	"fmt"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/emit"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
)

const (
	l2Bytes = 50 << 20
	// warmBytes is the largest B that is fetched into L2 ahead of the prior kernel's end.
	warmBytes = 4 << 20
)

func (p *problem) recipe(c config) kernel.Recipe {
	params, args := []string{mapParam("a"), mapParam("b")}, []kernel.Arg{p.a.TensorMap, p.b[0].TensorMap}
	name, second := "gemm", "b"
	if len(p.b) == 2 {
		name, second = "dual_gemm", "b2"
		params, args = append(params, mapParam(second)), append(args, p.b[1].TensorMap)
	}
	ownParams, ownArgs, init := p.epilogue.bind()
	launch := kernel.Launch{
		Name: name, Grid: [3]int{p.blocks(c)}, Block: [3]int{c.threads()},
		SharedBytes: p.sharedBytes(c), Overlaps: true, Args: append(args, ownArgs...),
	}
	if c.cluster() > 1 {
		launch.Cluster = c.cluster()
	}
	launch.Source = emit.Includes + "#include \"gemm.cuh\"\n" + p.configSource(c) + p.epilogue.source() + fmt.Sprintf(
		"extern \"C\" __global__ void __launch_bounds__(%d, 1) %s(%s) {\n"+
			"  Gemm<Cfg, Epilogue>::run({a, b, %s}, [&] { return Epilogue%s; });\n}\n",
		c.threads(), name, strings.Join(append(params, ownParams...), ", "), second, init)
	return kernel.Recipe{Launches: []kernel.Launch{launch}}
}

// rightBytes is the size of one batch entry of B and B2.
func (p *problem) rightBytes() int { return 2 * p.K * p.N * len(p.b) }

func (p *problem) configSource(c config) string {
	eviction, warmSteps := "kNormal", 0
	if p.M <= c.tileM*c.clusterM && p.rightBytes() > l2Bytes {
		eviction = "kFirst" // read once, and too large to be there for the next run
	}
	if p.rightBytes() <= warmBytes && p.waves(c) <= 2 {
		warmSteps = min(p.steps(c), 16)
	}
	var b strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&b, "  static constexpr "+format+";\n", args...) }
	fmt.Fprintf(&b, "struct Cfg {\n  using T = %s;\n", emit.Type(p.A.Buffer.DType))
	line("int kBatch = %d, kM = %d, kN = %d, kK = %d, kProducts = %d", p.Batch, p.M, p.N, p.K, len(p.b))
	line("Major kMajorA = %s, kMajorB = %s", p.a.major(), p.b[0].major())
	line("int kBatchStepA = %d, kBatchStepB = %d, kBatchStepB2 = %d", p.a.batchStep, p.b[0].batchStep, p.b[len(p.b)-1].batchStep)
	line("int kTileM = %d, kTileN = %d, kClusterM = %d, kClusterN = %d", c.tileM, p.tileN(c), c.clusterM, c.clusterN)
	line("int kBlocks = %d, kConsumers = %d, kStrip = %d, kSplitK = %d", p.blocks(c), c.consumers(), c.strip, c.splitK)
	line("bool kTakeTurns = %t, kMoveRegisters = %t", c.schedule == takeTurns, c.movesRegisters())
	line("int kStages = %d, kLoadDepth = %d, kStoreSlots = %d, kSharedBytes = %d", c.stages, c.loadDepth, c.storeSlots, p.sharedBytes(c))
	line("int kWarmSteps = %d", warmSteps)
	line("Eviction kEvictionB = Eviction::%s", eviction)
	return b.String() + "};\n"
}

func (o operand) major() string {
	if o.kMajor {
		return "Major::kK"
	}
	return "Major::kMN"
}
