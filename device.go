package fusegraph

import "github.com/fusegraph/fusegraph/internal/devices"

// openDevice sets the device and the target, and turns deviceName into the device's own name.
func (c *config) openDevice() error {
	chosen, err := devices.Choose(c.deviceName, c.target)
	c.Device, c.Target, c.deviceName, c.deviceNote = chosen.Device, chosen.Target, chosen.Name, chosen.Note
	return err
}
