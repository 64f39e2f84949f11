package machine

import (
	"fmt"
	"log"

	"github.com/fusegraph/fusegraph/internal/frontend"
)

// Log is what Gorgonia's WithLogger, WithWatchlist and WithValueFmt ask for.
type Log struct {
	Logger  *log.Logger // nil for none
	Format  string
	Watched func(*frontend.Source) []frontend.Ask
}

// logRun follows a run, outside its claim, since a handle that is printed may wait for that.
func (m *Machine) logRun() {
	l := m.config.Log
	if l.Logger == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.logged != m.current {
		m.logged = m.current
		l.Logger.Printf("Plan on %s:\n%v", m.config.DeviceName, m.current.Plan)
	}
	l.Logger.Printf("Run %d", m.config.Random.Run-1)
	for _, a := range m.watched {
		what := "Value"
		if a.Gradient {
			what = "Gradient"
		}
		l.Logger.Printf("%s of %s:\n%s", what, frontend.Name(a.Node), fmt.Sprintf(l.Format, a.Bound()))
	}
}
