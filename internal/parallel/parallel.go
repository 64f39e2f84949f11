// Package parallel spreads the work of references and test data over all cores.
package parallel

import (
	"runtime"
	"sync"
)

// For calls do with each number below n, and waits for them all.
func For(n int, do func(i int)) {
	var wg sync.WaitGroup
	workers := min(n, runtime.GOMAXPROCS(0))
	for w := range workers {
		wg.Go(func() {
			for i := w; i < n; i += workers {
				do(i)
			}
		})
	}
	wg.Wait()
}
