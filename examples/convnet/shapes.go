package main

import (
	"math"
	"math/rand/v2"
)

const side = 20

// outlines gives, for each class, the distance of a point from that shape's outline at unit size.
var outlines = []func(x, y float64) float64{
	func(x, y float64) float64 { return math.Abs(math.Hypot(x, y) - 1) },                               // ring
	func(x, y float64) float64 { return math.Abs(max(math.Abs(x), math.Abs(y)) - 1) },                  // square
	func(x, y float64) float64 { return max(min(math.Abs(x), math.Abs(y)), math.Hypot(x, y)-1) },       // plus
	func(x, y float64) float64 { return max(math.Abs(math.Abs(x)-math.Abs(y)), math.Hypot(x, y)-1.2) }, // cross
}

// draw fills images with noisy shapes of random size and place, and labels with their one-hot classes.
func draw(r *rand.Rand, images, labels []float64) {
	clear(labels)
	for n := range len(labels) / len(outlines) {
		class, size := r.IntN(len(outlines)), 4+3*r.Float64()
		cx, cy := size+(side-1-2*size)*r.Float64(), size+(side-1-2*size)*r.Float64()
		labels[n*len(outlines)+class] = 1
		for i := range side * side {
			distance := size * outlines[class]((float64(i%side)-cx)/size, (float64(i/side)-cy)/size)
			images[n*side*side+i] = max(0, 1-distance) + 0.2*r.NormFloat64()
		}
	}
}
