// Package devices turns the names that users give into a device and a target.
package devices

import (
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync"

	"github.com/fusegraph/fusegraph/backend/cuda"
	"github.com/fusegraph/fusegraph/internal/cpu"
	"github.com/fusegraph/fusegraph/internal/dist/ranks"
	"github.com/fusegraph/fusegraph/internal/plan"
	"github.com/fusegraph/fusegraph/internal/target"
)

// Choice is where a graph is planned for.
type Choice struct {
	Device target.Device // nil if it is only planned
	World  *ranks.World  // nil unless it runs on a mesh
	Target plan.Target
	Name   string // "cpu" or "cuda:N"
	Note   string // why it is not the device that a user might expect
}

// Choose opens "auto", "cpu", "cuda" or "cuda:N". Given an architecture, it opens nothing and plans for that.
func Choose(name, arch string) (c Choice, err error) {
	kind, ordinal, err := parse(name)
	switch {
	case err != nil:
		return c, err
	case arch != "" && kind == "cpu":
		return c, fmt.Errorf("the target %q plans for a GPU, but the device is the CPU", arch)
	case arch != "":
		c.Name, c.Note = fmt.Sprint("cuda:", ordinal), "planned for "+arch
		c.Target, err = cuda.Target(arch)
		return c, err
	case kind == "cpu":
		c.Device = cpu.Open()
	default:
		if c.Device, err = cuda.Open(ordinal); err != nil && kind != "auto" {
			return c, fmt.Errorf("device %q: %w", name, err)
		} else if err != nil {
			c.Device, c.Note = cpu.Open(), whyNoGPU(err)
		}
	}
	c.Name, c.Target = c.Device.Name(), c.Device.Target()
	slog.Debug("fusegraph: chose a device", "asked", name, "device", c.Name, "note", c.Note)
	return c, nil
}

var warned sync.Once

// whyNoGPU also warns, once, if there is a card that goes unused.
func whyNoGPU(cause error) string {
	if cuda.Count() == 0 {
		return "no GPU: " + cause.Error()
	}
	warned.Do(func() { slog.Warn("fusegraph: the GPU cannot be used, so graphs run on the CPU", "cause", cause) })
	return "the GPU cannot be used: " + cause.Error()
}

func parse(name string) (kind string, ordinal int, err error) {
	if name == "auto" || name == "cpu" || name == "cuda" {
		return name, 0, nil
	}
	if digits, ok := strings.CutPrefix(name, "cuda:"); ok {
		if n, err := strconv.ParseUint(digits, 10, 16); err == nil {
			return "cuda", int(n), nil
		}
	}
	return "", 0, fmt.Errorf(`unknown device %q: want "auto", "cpu", "cuda" or "cuda:N"`, name)
}
