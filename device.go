package fusegraph

import "github.com/fusegraph/fusegraph/internal/runtime/devices"

// openDevice sets the device and the target, and turns deviceName into the device's own name.
func (c *config) openDevice(to call) (err error) {
	var chosen devices.Choice
	if c.Mesh == nil {
		chosen, err = devices.Choose(c.deviceName, c.target)
	} else {
		chosen, err = devices.ChooseOnMesh(c.deviceName, c.target, c.Mesh, to == callMachine)
	}
	c.Device, c.World, c.Target, c.deviceName, c.deviceNote = chosen.Device, chosen.World, chosen.Target, chosen.Name, chosen.Note
	return err
}
