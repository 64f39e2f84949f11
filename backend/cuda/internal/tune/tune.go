// Package tune picks among the ways to run a product or an attention by timing
// them on the card, and keeps the results in a file for later processes.
package tune

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/arch"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernel"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/attention/decode"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/kernels/gemm"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/blas"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/launch"
	"github.com/fusegraph/fusegraph/internal/base/diskcache"
	"github.com/fusegraph/fusegraph/internal/plan"
)

const (
	libraryName = "cublaslt"
	// margin is how much faster than the default a choice must be. Less is noise.
	margin = 0.01
)

// Choice is a way to run some work: a call of cuBLASLt, or else the recipe.
type Choice struct {
	kernel.Variant
	Call *blas.Call
}

// reporter takes lines of progress, or of trouble.
type reporter func(format string, args ...any)

// logged reports to the default logger.
func logged(level slog.Level) reporter {
	return func(format string, args ...any) {
		slog.Log(context.Background(), level, "fusegraph: "+fmt.Sprintf(format, args...))
	}
}

// tuner applies stored results, and measures those that are missing.
type tuner struct {
	sync.Mutex
	store *store
}

var shared = sync.OnceValue(func() *tuner {
	path := ""
	if dir, err := diskcache.Root(); err == nil && dir != "" {
		path = filepath.Join(dir, fileName)
	}
	return &tuner{store: openStore(path, logged(slog.LevelWarn))}
})

// Choose returns the tuned way to run w, or nil if there is none. Under
// FUSEGRAPH_TUNE=1 it first tunes work that has no result yet. Like Tune, it must
// be called from within card.Do.
func Choose(card *launch.Card, w plan.Work) (*Choice, error) {
	if os.Getenv("FUSEGRAPH_TUNE") == "1" {
		return shared().choose(card, w, logged(slog.LevelInfo))
	}
	return shared().choose(card, w, nil)
}

// Tune finds the fastest way to run w, unless that is known already.
func Tune(card *launch.Card, w plan.Work, progress io.Writer) error {
	_, err := shared().choose(card, w, log.New(progress, "", 0).Printf)
	return err
}

// choose measures only if it has a reporter.
func (t *tuner) choose(card *launch.Card, w plan.Work, report reporter) (*Choice, error) {
	t.Lock()
	defer t.Unlock()
	key, ok := keyOf(w)
	if !ok {
		return nil, nil
	}
	key = fmt.Sprintf("%s, %d SMs: %s", card.Name, card.Arch.SMs, key)
	stored, known := t.store.results[key]
	if !known && report == nil {
		return nil, nil
	}
	all := choices(w, card.Arch)
	// The stored choice may not suit every size in its bucket.
	if i := slices.IndexFunc(all, func(c Choice) bool { return c.Name == stored.Choice }); i >= 0 {
		return &all[i], nil
	}
	if report == nil || len(all) < 2 {
		return nil, nil
	}
	report("tuning %s", key)
	best, took, err := race(card, w, all, report)
	if err != nil {
		return nil, fmt.Errorf("tuning (run without it to go on): %w", err)
	}
	report("  chose %s", best.Name)
	t.store.put(key, result{best.Name, float64(took) / float64(time.Microsecond)})
	return best, nil
}

// choices lists the ways to run w, starting with the one that is used untuned.
func choices(w plan.Work, gpu arch.Arch) []Choice {
	var all []Choice
	add := func(variants []kernel.Variant) {
		for _, v := range variants {
			all = append(all, Choice{Variant: v})
		}
	}
	switch w := w.(type) {
	case *plan.Attention:
		if !decode.Suits(w, gpu) {
			add(attention.Variants(w, gpu))
		}
	case *plan.GEMM:
		add(gemm.Variants(w, gpu))
		if call, ok := blas.Describe(w); ok {
			place := 0
			if gemm.Preferred(w, gpu) {
				place = 1
			}
			all = slices.Insert(all, place, Choice{kernel.Variant{Name: libraryName}, &call})
		}
	}
	return all
}

// race returns the fastest choice whose results agree with the first one's.
func race(card *launch.Card, w plan.Work, all []Choice, report reporter) (best *Choice, took time.Duration, err error) {
	var recipes []kernel.Recipe
	for _, c := range all {
		recipes = append(recipes, c.Recipe)
	}
	launch.Precompile(card.Arch, recipes...)
	tr, err := newTrack(card, w)
	if err != nil {
		return nil, 0, err
	}
	defer func() { err = errors.Join(err, tr.close()) }()

	var runners []*runner
	for i := range all {
		r, err := tr.enter(&all[i])
		var wrong *wrongError
		switch {
		case errors.As(err, &wrong) || errors.Is(err, blas.ErrNoAlgorithm):
			report("  %s is rejected: %v", all[i].Name, err)
		case err != nil:
			return nil, 0, fmt.Errorf("%s: %w", all[i].Name, err)
		default:
			runners = append(runners, r)
		}
	}
	if err := tr.time(runners); err != nil {
		return nil, 0, err
	}
	winner := runners[0]
	for _, r := range runners {
		report("  %10.1f µs  %s", float64(r.median())/float64(time.Microsecond), r.Name)
		if r.median() < winner.median() && float64(r.median()) < (1-margin)*float64(runners[0].median()) {
			winner = r
		}
	}
	return winner.Choice, winner.median(), nil
}
