package ranks

import (
	"github.com/fusegraph/fusegraph/internal/layout/mesh"
	"github.com/fusegraph/fusegraph/internal/target"
)

// Placement is a device taken apart. World and Mesh are nil unless it is a Device.
type Placement struct {
	Hardware target.Device
	World    *World
	Mesh     mesh.Mesh
	Spec     mesh.Spec
	// Whole is the same for all the specs of one mesh.
	Whole target.Device
}

// PlacementOf takes any device apart.
func PlacementOf(device target.Device) Placement {
	d, ok := device.(Device)
	if !ok {
		return Placement{Hardware: device, Whole: device}
	}
	return Placement{d.grid.device, d.grid.World, d.grid.mesh, d.spec, Device{grid: d.grid}}
}
