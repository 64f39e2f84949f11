package attention

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/testkit/kerneltest"
	"github.com/fusegraph/fusegraph/graph"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// A constant that no estimate reads could not be fitted.
func TestEveryForwardConstantMovesAnEstimate(t *testing.T) {
	steps := []*plan.Attention{
		shape(t, "A1").Step(graph.BF16), shape(t, "A3").FP8(graph.BF16, plan.DefaultPromote),
		shape(t, "everything").Step(graph.BF16), inTF32(shape(t, "A3")),
	}
	estimates := func(gpu arch.Arch) (all []float64) {
		for _, a := range steps {
			for _, choice := range tilings(a, kerneltest.H100) {
				all = append(all, choice.cycles(a, gpu))
			}
		}
		return all
	}
	before := estimates(kerneltest.H100)
	for field := range reflect.TypeFor[arch.AttentionCost]().Fields() {
		if field.Tag.Get("fit") == "-" || strings.HasPrefix(field.Name, "Grad") {
			continue
		}
		gpu := kerneltest.H100
		constant := reflect.ValueOf(&gpu.Attention).Elem().FieldByIndex(field.Index)
		constant.SetFloat(constant.Float() / 4)
		if slices.Equal(estimates(gpu), before) {
			t.Errorf("%s changes no estimate", field.Name)
		}
	}
}

// setmaxnreg takes multiples of 8, whose sum is what the block started with.
func TestRegisterSharesFillTheBlock(t *testing.T) {
	for consumers, want := range map[int][2]int{2: {24, 240}, 3: {32, 160}} {
		if producer, consumer := (tiling{consumers: consumers}).registerShares(); [2]int{producer, consumer} != want {
			t.Errorf("%d consumers: got %d and %d registers, want %v", consumers, producer, consumer, want)
		}
	}
}
