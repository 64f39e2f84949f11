package parallel

import (
	"runtime"
	"time"
)

// waiting holds the helpers that no thread has taken up yet.
var waiting = make(chan func(), 256)

// Go starts a helper. A thread that another crew has just let go takes it up at once, where
// a new goroutine would wait until Go had woken, one after another, all the threads before its own.
func Go(helper func()) {
	select {
	case waiting <- helper:
		go takeUp()
	default:
		go helper()
	}
}

func takeUp() {
	for ran := runNext(); ran; {
		ran = linger()
	}
}

func runNext() bool {
	select {
	case helper := <-waiting:
		helper()
		return true
	default:
		return false
	}
}

// linger runs another helper, if one comes soon. A crew's first jobs are often too small to need all threads.
func linger() bool {
	for start := time.Now(); time.Since(start) < Patience/4; runtime.Gosched() {
		for range 4096 {
			if len(waiting) > 0 && runNext() {
				return true
			}
		}
	}
	return false
}
