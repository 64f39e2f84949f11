package gemm

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
)

// signature collects a kernel's parameters and their values.
type signature struct {
	params []string
	args   []kernel.Arg
	member int // whose parameters are being added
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

// ownName matches the names of an epilogue's parameters.
var ownName = regexp.MustCompile(`\b(p\d+|random|state|tally)\b`)

// own renames the parameters in some code, so that they differ between members.
func (s *signature) own(code string) string {
	return ownName.ReplaceAllString(code, fmt.Sprintf("m%d_$1", s.member))
}

// member is a product, and how it runs in a launch.
type member struct {
	*problem
	config config
}

// right is B or B2. A stream along K has L2 fetch the next step's lines with this one's.
func (m member) right(i int) tiled {
	t := m.b[i].tiled
	t.WideLines = m.onlyStreams(m.config) && m.b[i].kMajor && !m.scattersReads(m.config)
	return t
}

func (p *problem) recipe(c config) kernel.Recipe {
	name := "gemm"
	if len(p.b) == 2 {
		name = "dual_gemm"
	}
	r := recipe(name, member{p, c})
	if p.copying != nil {
		return r.After(p.a.Base.Buffer, p.copying...)
	}
	return r
}

// recipe launches members whose configurations have one shape.
func recipe(name string, members ...member) kernel.Recipe {
	var sig signature
	var definitions, calls strings.Builder
	launch, shape := kernel.Launch{Name: name, Dependent: true}, members[0].config
	header, skeleton, source := "sm90/gemm.cuh", "Gemm", (*epilogue).source
	if shape.transposed {
		header, skeleton, source = "sm90/gemm_tf32.cuh", "GemmTF32", (*epilogue).transposedSource
	}
	for i, m := range members {
		sig.member = i
		a, b := sig.tensorMap(m.a.tiled), sig.tensorMap(m.right(0))
		b2 := b
		if len(m.b) == 2 {
			b2 = sig.tensorMap(m.right(1))
		}
		maps, init := m.epilogue.bind(&sig)
		maps += ", " + m.bindScales(&sig)
		launch.Grid[0] += m.blocks(m.config)
		// With room for two, blocks that start early would jointScale onto the first SMs to come free.
		launch.SharedBytes = max(launch.SharedBytes, m.sharedBytes(m.config), m.gpu.SharedBytes/2+barrierBytes)
		fmt.Fprintf(&definitions, "namespace m%d {\n%s%s}\n", i, m.configSource(m.config), source(m.epilogue))
		calls.WriteString("  ")
		if i < len(members)-1 {
			fmt.Fprintf(&calls, "if (blockIdx.x < %d) ", launch.Grid[0])
		}
		fmt.Fprintf(&calls, "return %s<m%d::Cfg, m%[2]d::Epilogue>::run({%s, %s, %s, %s}, [&] { return m%[2]d::Epilogue%[7]s; });\n",
			skeleton, i, a, b, b2, maps, init)
	}
	if shape.cluster() > 1 {
		launch.Cluster = shape.cluster()
	}
	launch.Block[0], launch.Args = shape.threads(), sig.args
	launch.Source = fmt.Sprintf("%s#include %q\n%sextern \"C\" __global__ void __launch_bounds__(%d, 1) %s(%s) {\n%s}\n",
		codegen.Includes, header, &definitions, shape.threads(), name, strings.Join(sig.params, ", "), &calls)
	return kernel.Recipe{Launches: []kernel.Launch{launch}}
}

// rightBytes is the size of one batch entry of B and B2.
func (p *problem) rightBytes() int { return p.B.Buffer.DType.Size() * p.K * p.N * len(p.b) }

func (p *problem) configSource(c config) string {
	warmSteps, warmEpilogueSteps := 0, 0
	if p.steps(c) > c.stages {
		warmEpilogueSteps = min(p.steps(c), 32)
	}
	if p.rightBytes() <= int(p.gpu.GEMM.PrefetchBytes) && p.waves(c) <= 2 {
		warmSteps = min(p.steps(c), 16)
	}
	var b strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&b, "  static constexpr "+format+";\n", args...) }
	fmt.Fprintf(&b, "struct Cfg {\n  using TA = %s;\n  using TB = %s;\n%s", codegen.Type(p.A.Buffer.DType), codegen.Type(p.B.Buffer.DType), p.scalesSource())
	line("int kBatch = %d, kM = %d, kN = %d, kK = %d, kProducts = %d", p.Batch, p.M, p.N, p.K, len(p.b))
	line("Major kMajorA = %s, kMajorB = %s", p.a.major(), p.b[0].major())
	line("int kBatchStepA = %d, kBatchStepB = %d, kBatchStepB2 = %d", p.a.batchStep, p.b[0].batchStep, p.b[len(p.b)-1].batchStep)
	line("int kTileM = %d, kTileN = %d, kClusterM = %d, kClusterN = %d", c.tileM, p.tileN(c), c.clusterM, c.clusterN)
	line("int kFirstBlock = %d, kBlocks = %d, kConsumers = %d, kStrip = %d, kSplitK = %d", p.firstBlock, p.blocks(c), c.consumers(), c.rasterGroup, c.splitK)
	line("bool kTakeTurns = %t, kMoveRegisters = %t", c.schedule == pingPong, c.movesRegisters())
	line("int kStages = %d, kStoreSlots = %d, kHeldStores = %d, kSharedBytes = %d", c.stages, c.storeSlots, c.heldStores, p.sharedBytes(c))
	line("int kPromote = %d, kSlice = %d", p.promote, c.slice)
	line("bool kScaled = %t", c.scaled)
	line("bool kSpreadChores = %t", p.spreadsChores(c))
	line("int kWarmSteps = %d, kWarmEpilogueSteps = %d", warmSteps, warmEpilogueSteps)
	resultBytes := 2 * p.Batch * p.M * p.N
	tables := slices.ContainsFunc(p.epilogue.loads, func(a access) bool { return a.route == staged && a.view.Buffer.Bytes() < resultBytes })
	line("Eviction kEvictionB = %s", eviction(p.streamsB(c)))
	line("Eviction kEvictionLoads = %s, kEvictionStores = %s", eviction(resultBytes > p.gpu.L2Bytes/2 && !tables), eviction(resultBytes > p.gpu.L2Bytes))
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
