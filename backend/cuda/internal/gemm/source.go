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

// signature collects a kernel's parameters and their values.
type signature struct {
	params []string
	args   []kernel.Arg
}

func (s *signature) add(declarations string, args ...kernel.Arg) {
	s.params, s.args = append(s.params, declarations), append(s.args, args...)
}

// tensorMap adds a map, and returns its name.
func (s *signature) tensorMap(t tiled) string {
	name := fmt.Sprint("map", len(s.args))
	s.add("const __grid_constant__ TensorMap "+name, t.TensorMap)
	return name
}

func (p *problem) recipe(c config) kernel.Recipe {
	var sig signature
	a, b := sig.tensorMap(p.a.tiled), sig.tensorMap(p.b[0].tiled)
	name, b2 := "gemm", b
	if len(p.b) == 2 {
		name, b2 = "dual_gemm", sig.tensorMap(p.b[1].tiled)
	}
	maps, init := p.epilogue.bind(&sig)
	launch := kernel.Launch{
		Name: name, Grid: [3]int{p.blocks(c)}, Block: [3]int{c.threads()},
		Overlaps: true, Args: sig.args,
		// Blocks that start early would otherwise crowd onto the first SMs to come free.
		SharedBytes: max(p.sharedBytes(c), p.gpu.SharedBytes/2+barrierBytes),
	}
	if c.cluster() > 1 {
		launch.Cluster = c.cluster()
	}
	launch.Source = emit.Includes + "#include \"gemm.cuh\"\n" + p.configSource(c) + p.epilogue.source() + fmt.Sprintf(
		"extern \"C\" __global__ void __launch_bounds__(%d, 1) %s(%s) {\n"+
			"  Gemm<Cfg, Epilogue>::run({%s, %s, %s, %s}, [&] { return Epilogue%s; });\n}\n",
		c.threads(), name, strings.Join(sig.params, ", "), a, b, b2, maps, init)
	return kernel.Recipe{Launches: []kernel.Launch{launch}}
}

// rightBytes is the size of one batch entry of B and B2.
func (p *problem) rightBytes() int { return 2 * p.K * p.N * len(p.b) }

func (p *problem) configSource(c config) string {
	warmSteps, warmEpilogueSteps := 0, 0
	if p.steps(c) > c.stages {
		warmEpilogueSteps = min(p.steps(c), 32)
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
	line("int kStages = %d, kStoreSlots = %d, kHeldStores = %d, kSharedBytes = %d", c.stages, c.storeSlots, c.heldStores, p.sharedBytes(c))
	line("bool kSpreadChores = %t", p.spreadsChores(c))
	line("int kWarmSteps = %d, kWarmEpilogueSteps = %d", warmSteps, warmEpilogueSteps)
	resultBytes := 2 * p.Batch * p.M * p.N
	line("Eviction kEvictionB = %s", eviction(p.M <= c.tileM*c.clusterM && p.rightBytes() > l2Bytes))
	line("Eviction kEvictionLoads = %s, kEvictionStores = %s", eviction(resultBytes > l2Bytes/2), eviction(resultBytes > l2Bytes))
	return b.String() + "};\n"
}

// eviction keeps streams, which are used once and too large to stay in L2, from pushing the rest out.
func eviction(stream bool) string {
	if stream {
		return "Eviction::kFirst"
	}
	return "Eviction::kNormal"
}

func (o operand) major() string {
	if o.kMajor {
		return "Major::kK"
	}
	return "Major::kMN"
}
