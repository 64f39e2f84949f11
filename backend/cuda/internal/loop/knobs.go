package loop

var (
	maxBands         = 4
	measuringThreads = 2048
	halve            = true
	backwards        = true
	forceWidth       = 0
	patchHeight      = 8
	patchLanes       = 4
	patchWarps       = 4
	patchThreads     = 256
	usePatches       = true
)
