package fusegraph

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/fusegraph/fusegraph/backend/cpu"
	"github.com/fusegraph/fusegraph/backend/cuda"
)

// openDevice sets the device and the target, and turns deviceName into the device's own name.
func (c *config) openDevice() (err error) {
	kind, ordinal, err := parseDevice(c.deviceName)
	switch {
	case err != nil:
		return err
	case c.target != "" && kind == "cpu":
		return fmt.Errorf("WithTarget(%q) plans for a GPU, but the device is the CPU", c.target)
	case c.target != "":
		c.deviceName, c.deviceNote = fmt.Sprint("cuda:", ordinal), "planned for "+c.target
		c.Target, err = cuda.Target(c.target)
		return err
	case kind == "cpu":
		c.Device = cpu.Open()
	default:
		if c.Device, err = cuda.Open(ordinal); err != nil && kind != "auto" {
			return fmt.Errorf("device %q: %w", c.deviceName, err)
		} else if err != nil {
			c.Device, c.deviceNote = cpu.Open(), "no GPU: "+err.Error()
		}
	}
	c.deviceName, c.Target = c.Device.Name(), c.Device.Target()
	return nil
}

func parseDevice(name string) (kind string, ordinal int, err error) {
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
