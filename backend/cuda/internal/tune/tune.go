// Package tune picks among the candidates for a GEMM or an attention by timing
// them on the card, and keeps the results in a file for later processes.
package tune

import (
	"context"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/internal/base/diskcache"
	"github.com/fusegraph/fusegraph/internal/plan"
)

// margin is how much faster than the default a choice must be. Less is noise.
const margin = 0.01

// Reporter takes lines of progress, or of trouble.
type Reporter func(format string, args ...any)

// logged reports to the default logger.
func logged(level slog.Level) Reporter {
	return func(format string, args ...any) {
		slog.Log(context.Background(), level, "fusegraph: "+fmt.Sprintf(format, args...))
	}
}

// Progress reports to w. If that is nil, it is nil too, which means no tuning, unless FUSEGRAPH_TUNE is 1.
func Progress(w io.Writer) Reporter {
	switch {
	case w != nil:
		return log.New(w, "", 0).Printf
	case os.Getenv("FUSEGRAPH_TUNE") == "1":
		return logged(slog.LevelInfo)
	}
	return nil
}

// Tuner holds the results of a tuning file, and measures those that are missing.
type Tuner struct {
	mu    sync.Mutex
	store *store
}

// Open reads a tuning file. With the path "", results last only for the process.
func Open(path string) *Tuner { return &Tuner{store: openStore(path, logged(slog.LevelWarn))} }

// Shared returns the tuner of the file in the user's cache.
var Shared = sync.OnceValue(func() *Tuner {
	if dir, err := diskcache.Root(); err == nil && dir != "" {
		return Open(filepath.Join(dir, fileName))
	}
	return Open("")
})

// Stored returns the choice that was fastest for such work on a card of that model, or else the default and false.
func (t *Tuner) Stored(model string, gpu arch.Arch, w plan.Work, choices []kernels.Choice) (kernels.Choice, bool) {
	key, ok := keyOn(model, gpu, w)
	candidates := tunable(choices)
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := t.find(key, candidates); ok && i >= 0 {
		return candidates[i], true
	}
	return choices[0], false
}

// stages is the depth of a pipeline in a variant's name. What fits depends on the size and on the release.
var stages = regexp.MustCompile(`-stages\d+`)

// find returns the index of the stored choice, or else of the same at another depth, or -1.
// It may miss one, which need not suit every size in its bucket.
func (t *Tuner) find(key string, choices []kernels.Choice) int {
	stored, ok := t.store.results[key]
	if !ok {
		return -1
	}
	if i := slices.IndexFunc(choices, func(c kernels.Choice) bool { return c.Variant == stored.Choice }); i >= 0 {
		return i
	}
	tiling := stages.ReplaceAllString(stored.Choice, "")
	return slices.IndexFunc(choices, func(c kernels.Choice) bool { return stages.ReplaceAllString(c.Variant, "") == tiling })
}

// tunable lists the choices that have a name to be stored under. There are none if the default lacks one.
func tunable(choices []kernels.Choice) []kernels.Choice {
	if choices[0].Variant == "" {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(choices), func(c kernels.Choice) bool { return c.Variant == "" })
}

// worthTiming lists the choices that the tuner times.
func worthTiming(choices []kernels.Choice) []kernels.Choice {
	return slices.DeleteFunc(tunable(choices), func(c kernels.Choice) bool { return c.Untimed })
}

// Tune finds and stores the fastest way to run w, unless that is known already.
func (t *Tuner) Tune(card *launch.Card, w plan.Work, report Reporter) error {
	key, ok := keyOn(card.Name, card.Arch, w)
	if !ok {
		return nil
	}
	choices, err := kernels.Choices(w, card.Arch)
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	known := t.find(key, tunable(choices)) >= 0
	if choices = worthTiming(choices); known || len(choices) < 2 {
		return nil
	}
	report("tuning %s", key)
	times, err := Time(card, w, choices, report)
	if err != nil {
		return fmt.Errorf("tuning (run without it to go on): %w", err)
	}
	best := fastest(times)
	report("  chose %s", choices[best].Variant)
	t.store.put(key, result{choices[best].Variant, micros(times[best])})
	return nil
}

// fastest returns the index of the least time, if that beats the first by the margin. Times of 0 do not count.
func fastest(times []time.Duration) int {
	first := max(0, slices.IndexFunc(times, func(t time.Duration) bool { return t > 0 }))
	best := first
	for i, t := range times {
		if t > 0 && t < times[best] && float64(t) < (1-margin)*float64(times[first]) {
			best = i
		}
	}
	return best
}

func micros(t time.Duration) float64 { return float64(t) / float64(time.Microsecond) }
