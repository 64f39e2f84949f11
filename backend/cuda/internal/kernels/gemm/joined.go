package gemm

import (
	"errors"
	"fmt"
	"math"
	"sort"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/codegen"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	// maxMembers bounds the time to compile, since each member has its own copy of the kernel's code.
	maxMembers = 4
	// A tensor map with its padding takes at most mapBytes of a kernel's parameters.
	mapBytes = 192
)

// JoinedCandidates gives the way to run j in one launch, or says why there is none. Each GEMM
// gets a share of the SMs, so all move down A at the same pace, and it is read from memory once.
func JoinedCandidates(j *plan.Joined, gpu arch.Arch) ([]kernel.Candidate, error) {
	problems, err := analyzeJoined(j, gpu)
	if err != nil {
		return nil, err
	}
	members, cycles := bestJoined(problems)
	if members == nil {
		return nil, errors.New("no tile suits all the GEMMs")
	}
	return []kernel.Candidate{{Cycles: cycles, Recipe: codegen.Recipe(gpu, func(s *codegen.Sequence) { addKernel(s, "joined_gemm", members...) })}}, nil
}

func analyzeJoined(j *plan.Joined, gpu arch.Arch) ([]*problem, error) {
	if n := len(j.GEMMs); n < 1 || n > maxMembers {
		return nil, fmt.Errorf("there are %d GEMMs, and a launch holds 1 to %d", n, maxMembers)
	}
	var problems []*problem
	paramBytes := 0
	for _, g := range j.GEMMs {
		p, err := analyze(g, gpu)
		if err != nil {
			return nil, err
		}
		if first := j.GEMMs[0]; p.promote != interval(first) || g.Scaled() != first.Scaled() {
			return nil, errors.New("the GEMMs are promoted or scaled in different ways")
		}
		if (p.Sum == nil) != (j.GEMMs[0].Sum == nil) {
			return nil, errors.New("only some of the GEMMs sum an operand")
		}
		if p.epilogue.norms || p.epilogue.rowAmaxes != nil {
			return nil, errors.New("a GEMM that reduces rows takes a launch of its own")
		}
		if p.copying != nil {
			return nil, errors.New("the left operand must first be transposed")
		}
		e := p.epilogue
		paramBytes += mapBytes*(1+len(p.b)+count(e.loads, staged)+count(e.stores, staged)) + 8*(len(e.loads)+len(e.stores)+maxAmaxes+7)
		problems = append(problems, p)
	}
	if paramBytes > arch.MaxParamBytes {
		return nil, errors.New("the GEMMs use more buffers than a kernel has parameters")
	}
	return problems, nil
}

// bestJoined returns the fastest way to share the card and its cycles, or nil and +Inf.
func bestJoined(problems []*problem) (best []member, cycles float64) {
	cycles = math.Inf(1)
	for _, shape := range problems[0].shapes() {
		members, slowest := share(problems, shape), 0.0
		for _, m := range members {
			slowest = max(slowest, m.cycles(m.config))
		}
		if members != nil && slowest < cycles {
			best, cycles = members, slowest
		}
	}
	return best, cycles
}

// share divides the SMs so that the GEMMs finish in the fewest waves. It
// returns nil if the shape does not suit one of them.
func share(problems []*problem, shape config) []member {
	most, columns := 0, 0
	for _, p := range problems {
		if !p.holdsEpilogue(shape) {
			return nil
		}
		most, columns = max(most, p.workTiles(shape)), columns+p.N
	}
	blocks := func(p *problem, waves int) int {
		return codegen.CeilDiv(p.workTiles(shape), waves) * shape.cluster()
	}
	waves := 1 + sort.Search(most, func(i int) bool {
		total := 0
		for _, p := range problems {
			total += blocks(p, i+1)
		}
		return total <= problems[0].gpu.SMs
	})
	if waves > most {
		return nil
	}
	var members []member
	firstBlock := 0
	for _, whole := range problems {
		p := *whole
		p.gpu.SMs, p.firstBlock, p.jointScale = blocks(whole, waves), firstBlock, float64(columns)/float64(p.N)
		c, ok := p.fit(shape)
		if !ok {
			return nil
		}
		members, firstBlock = append(members, member{&p, c}), firstBlock+p.gpu.SMs
	}
	return members
}
