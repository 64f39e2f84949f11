package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph"
	document "github.com/fusegraph/fusegraph/internal/report"
)

func documentOf(r *fusegraph.Report) (*document.Document, error) {
	var encoded bytes.Buffer
	d := &document.Document{}
	return d, errors.Join(r.WriteJSON(&encoded), json.Unmarshal(encoded.Bytes(), d))
}

// writeProfile writes a machine's profile into a folder, as a page and as a text table that ends with the note.
func writeProfile(machine *fusegraph.Machine, m measurement, folder, note string) error {
	profile, err := machine.Profile()
	if err != nil {
		return err
	}
	var page bytes.Buffer
	d, err := documentOf(profile)
	if err := errors.Join(err, profile.WriteHTML(&page), os.MkdirAll(folder, 0o750)); err != nil {
		return err
	}
	text := stepTable(d) + fmt.Sprintf("\n%s %s: %s µs, %d launches, %d MiB planned, %d MiB more in use on the device.\n",
		m.Case, m.Mode, micros(m), d.Launches, d.PeakBytes>>20, m.PeakBytes>>20) + note
	path := filepath.Join(folder, fmt.Sprintf("%s-%s-%s", m.Case, m.Mode, m.By))
	return errors.Join(os.WriteFile(path+".html", page.Bytes(), 0o600), os.WriteFile(path+".txt", []byte(text), 0o600))
}

// stepGroup is the steps that run the same kernels on as much data.
type stepGroup struct {
	first         document.Step
	count         int
	micros, least float64 // least is what the card's ceilings allow
}

func groupSteps(steps []document.Step) []*stepGroup {
	var groups []*stepGroup
	byKey := map[string]*stepGroup{}
	for _, s := range steps {
		if s.Timing == nil {
			continue
		}
		key := fmt.Sprint(s.Name, s.Family, s.Variant, s.Kernels, s.Timing.Bytes, s.Timing.Operations)
		if byKey[key] == nil {
			byKey[key] = &stepGroup{first: s}
			groups = append(groups, byKey[key])
		}
		g := byKey[key]
		g.count, g.micros, g.least = g.count+1, g.micros+s.Timing.Micros, g.least+s.Timing.Share*s.Timing.Micros
	}
	slices.SortStableFunc(groups, func(a, b *stepGroup) int { return cmp.Compare(b.micros, a.micros) })
	return groups
}

// stepTable lists the groups of steps, the longest first.
func stepTable(d *document.Document) string {
	var b strings.Builder
	fmt.Fprintf(&b, "%9s %5s %8s %8s %-14s %8s  %s\n", "total µs", "count", "each µs", "launches", "of ceiling", "MB each", "step [kernel] the first one's work")
	for _, g := range groupSteps(d.Steps) {
		s := g.first
		work := strings.Join(strings.Fields(s.Work), " ")
		fmt.Fprintf(&b, "%9.1f %5d %8.1f %8d %3.0f%% %-9s %8.1f  %s [%s] %.220s\n", g.micros, g.count, g.micros/float64(g.count), g.count*s.Launches,
			100*g.least/cmp.Or(g.micros, 1), s.Timing.Bound, s.Timing.Bytes/1e6, s.Name, strings.TrimSpace(s.Family+" "+s.Variant), work)
	}
	fmt.Fprintf(&b, "%9.1f in all, one step at a time. %s\n", d.Run.Micros, d.Run.Card)
	return b.String()
}
